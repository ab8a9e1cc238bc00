"""Threads, tail latency, idle cost and memory."""

import os
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from functools import partial

import numpy as np
import onnx

import rnnstream as rs
from benchmarks import models
from benchmarks.cases import Case
from benchmarks.layers import ROWS, Row, our_call
from benchmarks.peers import agreeing, onnxruntime_peer, quantised
from benchmarks.timing import header, number, race, ratio, row
from rnnstream.cli.bench import latencies

SILERO_FILE = "silero-vad/silero_vad_16k_op15.onnx"


def two_threads() -> None:
    header("Two threads against our one, microseconds", "Call", "One", "Two", "Ratio (goal)")
    jobs = {}
    for case in [spec.case(cell) for cell in ("LSTM", "GRU") for spec in ROWS if spec.interface == "run"]:
        jobs[f"{case.cell} `run` {case}"] = [
            partial(case.model.run, case.x, max_ts_length=case.lengths, threads=n) for n in (1, 2)
        ]
    for streams in (64, 256, 2048):
        jobs[f"Silero pool of {streams}"] = [models.silero_pool(streams, threads)[0] for threads in (1, 2)]
    for title, calls in jobs.items():
        one, two = race(dict(enumerate(calls))).values()
        row(title, number(one), number(two), ratio(one / two, 1.7))
    model, x = rs.LSTM.random(128, 128), np.ones((1000, 128), "f")

    def in_python_threads(count: int) -> None:
        def work() -> None:
            for _ in range(20 // count):
                model.stream().process(x)

        threads = [threading.Thread(target=work) for _ in range(count)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))

    one, two = race({n: partial(in_python_threads, n) for n in (1, 2)}).values()
    row("20 calls of `process` from Python threads", number(one), number(two), ratio(one / two, 1.7))


def one_long_sequence() -> None:
    header("One long sequence, microseconds", "Model", "ORT, two threads", "One", "Two", "Ratio to ORT", "To our one")
    nsnet = models.FOLDER / "nsnet2/nsnet2-20ms-baseline.onnx"
    x, frames = np.resize(models.speech_frames("nsnet2"), (1, 1000, 161)), models.speech_frames("silero-vad")
    frames = np.resize(frames, (2000, 576))
    for title, model, ours, proto, feeds in (
        ("NSNet2, 1,000 frames", rs.load(nsnet, time_axis=1), x, onnx.load(nsnet), x),
        ("Silero VAD, 2,000 frames", models.silero(), frames[:, None], models.silero_as_sequence(), frames),
    ):
        calls = agreeing({"ORT": onnxruntime_peer(proto, {"input": feeds}, 2)}, model.run(ours).y)
        # Its threads spin on after a call, so it takes no turns with ours.
        theirs = race(calls)["ORT"]
        del calls
        one, two = race({n: partial(model.run, ours, threads=n) for n in (1, 2)}).values()
        row(title, *map(number, (theirs, one, two)), ratio(theirs / two), ratio(one / two))


def tail_latency() -> None:
    header("Latency of one step, microseconds", "Model", "Runtime", "p50", "p99", "p99.9")
    case, model, frame = Case("LSTM", 1, 1, 128, 128), models.silero(), models.speech_frames("silero-vad")[40]
    silero_peer = onnxruntime_peer(
        onnx.load(models.FOLDER / SILERO_FILE), models.feeds_for(model, models.SILERO, {"input": frame})
    )
    for title, ours, theirs in (
        ("LSTM, 128 units", our_call("step", case, case.model)[0], onnxruntime_peer(*case.onnx_model()).call),
        ("Silero VAD", models.stepper(model, {"input": frame})[0], silero_peer.call),
    ):
        for name, samples in latencies({"rnnstream": ours, "ORT": theirs}, 1).items():
            row(title, name, *map(number, np.percentile(samples, [50, 99, 99.9])))


def against_int8() -> None:
    header(
        "int8 against ONNX Runtime's dynamic int8, microseconds",
        "LSTM",
        "ORT int8",
        "Error",
        "rnnstream",
        "Error",
        "Ratio",
    )
    for spec in (*(Row("step", (1, 1, n, n)) for n in (400, 512, 1024)), ROWS[9]):
        case = spec.case("LSTM")
        (proto, feeds), exact = case.onnx_model(), our_call(spec.interface, case, case.model)[1]
        (call, y), peer = (
            our_call(spec.interface, case, case.model.with_precision("int8")),
            onnxruntime_peer(quantised(proto), feeds),
        )
        theirs, ours = race({"theirs": peer.call, "ours": call}).values()
        errors = [f"{abs(result.reshape(exact.shape) - exact).max():.0e}" for result in (peer.first_output, y)]
        row(f"`{spec.interface}` {case}", number(theirs), errors[0], number(ours), errors[1], ratio(theirs / ours))


def paced() -> tuple[float, float]:
    """The share of a core, and the p99.9 latency, for 16 streams stepped every 10 ms."""
    pool, frames, times = rs.LSTM.random(128, 128).pool(), np.ones((16, 128), "f"), []
    handles = [pool.open() for _ in range(16)]
    started, used = time.perf_counter(), time.process_time()
    for _ in range(200):
        time.sleep(0.01)
        before = time.perf_counter()
        pool.step(handles, frames)
        times.append(1e6 * (time.perf_counter() - before))
    return (time.process_time() - used) / (time.perf_counter() - started), np.percentile(times, 99.9)


def resident_megabytes() -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def growth_from_short_lived_threads() -> float:
    model, frame = rs.LSTM.random(16, 16), np.ones(16, "f")

    def calls(threads: int) -> float:
        for _ in range(threads):
            thread = threading.Thread(target=lambda: list(map(model.stream().step, [frame] * 100)))
            thread.start()
            thread.join()
        return resident_megabytes()

    return -calls(10) + calls(10_000)


def bytes_beyond_state(open_stream: object, count: int) -> float:
    tracemalloc.start()
    kept = [open_stream() for _ in range(count)]
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / len(kept) - 2 * 128 * 4


def beside_a_busy_thread() -> float:
    step, frame, stop = rs.LSTM.random(1, 16).stream().step, np.ones(1, "f"), []

    def spin() -> None:
        while not stop:
            pass

    (thread := threading.Thread(target=spin)).start()
    median = np.median(latencies({"": lambda: step(frame)}, 0.3)[""])
    stop.append(True)
    thread.join()
    return median


def silence_over_noise() -> float:
    weights = rs.LSTM.random(1, 64).weights
    stream, noise = (
        rs.LSTM(weights["w_x"], weights["w_h"]).stream(),
        np.random.default_rng(0).standard_normal((10_000, 1), "f"),
    )
    impulse = np.eye(10_000, 1, dtype="f")
    times = race({"silence": partial(stream.process, impulse), "noise": partial(stream.process, noise)})
    return times["silence"] / times["noise"]


def first_output_seconds() -> dict[str, float]:
    frame = "import numpy as np; x = np.zeros((1, 576), 'f')"
    feeds = "{'input': x, 'state': np.zeros((2, 1, 128), 'f'), 'sr': np.array(16000)}"
    with tempfile.TemporaryDirectory() as folder:
        models.silero().save(saved := f"{folder}/vad.safetensors")
        scripts = {
            "ours": f"{frame}; import rnnstream as rs; rs.load({saved!r}).stream().step(x)",
            "ORT": f"{frame}; import onnxruntime as ort; "
            f"ort.InferenceSession({str(models.FOLDER / SILERO_FILE)!r}).run(None, {feeds})",
        }
        calls = {
            name: partial(subprocess.run, [sys.executable, "-c", script], check=True)
            for name, script in scripts.items()
        }
        return {name: microseconds / 1e6 for name, microseconds in race(calls).items()}


def main() -> None:
    two_threads()
    one_long_sequence()
    tail_latency()
    against_int8()
    header("Cost at rest, and memory", "Measure", "Result", "Goal")
    share, tail = paced()
    row(
        "Share of a core for 16 streams of a 128-unit LSTM, stepped every 10 ms",
        f"{share:.1%}; p99.9 {tail:.0f} µs",
        "under 10%",
    )
    row("Growth over a million calls from 10,000 threads", f"{growth_from_short_lived_threads():.1f} MB", "under 5 MB")
    model = rs.LSTM.random(128, 128)
    model.stream()
    row("Bytes of a stream beyond its state", number(bytes_beyond_state(model.stream, 10_000)), "under 1,000")
    row(
        "The same in a pool of 100,000, with its handle",
        number(bytes_beyond_state(model.pool().open, 100_000)),
        "under 64",
    )
    row("Median step beside a busy Python thread", f"{beside_a_busy_thread():.2f} µs", "under 1 ms")
    row("Time on decaying silence over time on noise", ratio(silence_over_noise()), "under 1.2x")
    seconds = first_output_seconds()
    row("From starting Python to Silero's first output", f"{seconds['ours']:.3f} s", f"ORT: {seconds['ORT']:.3f} s")
