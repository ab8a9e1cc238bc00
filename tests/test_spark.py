"""On real local Spark, over loopback."""

import json
import os
import shutil
import sys
import time
from datetime import date, datetime, timedelta

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from zoo import build, normal

import rnnstream as rs

sql = pytest.importorskip("pyspark.sql")
on_spark = pytest.importorskip("rnnstream.integrations.spark")
pytestmark = [
    pytest.mark.once,
    pytest.mark.xdist_group("spark"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not shutil.which("java"), reason="needs Java 17"),
]
MODEL = build("stack", 3, 5).model


@pytest.fixture(scope="module", params=["classic", "connect"])
def spark(request, tmp_path_factory):
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": 2, "spark.driver.host": "127.0.0.1"}
    settings |= {
        "spark.sql.execution.arrow.maxRecordsPerBatch": 4,
        "spark.sql.warehouse.dir": tmp_path_factory.mktemp("warehouse"),
    }
    # Batches without data would keep a query with an expiry from ever finishing.
    settings["spark.sql.streaming.noDataMicroBatches.enabled"] = "false"
    # It has summer time, which a timestamp without a zone must not feel.
    settings["spark.sql.session.timeZone"] = "Europe/Berlin"
    builder = sql.SparkSession.Builder().config(map=settings)
    if request.param == "connect":
        pytest.importorskip("grpc_status")
        builder = builder.config("spark.connect.grpc.binding.address", "127.0.0.1").remote("local[2]")
    session = (builder if request.param == "connect" else builder.master("local[2]")).getOrCreate()
    yield session
    session.stop()


@pytest.mark.parametrize("name", ["stack", "bidirectional_last"])
def test_scoring_equals_each_sequence_alone(spark, name):
    model, sequences = (
        build(name, 3, 5).model,
        [normal(length, 3, seed=length) for length in (5, 0, 40, 1, 7, 7, 2, 19, 3)],
    )
    df = spark.createDataFrame(
        [*((k, x.tolist()) for k, x in enumerate(sequences)), (99, None)], "id int, x array<array<float>>"
    )
    *rows, null = on_spark.score(df, model, "x").orderBy("id").collect()
    assert null.output is None
    for row, x in zip(rows, sequences, strict=True):
        assert_array_equal(np.ravel(row.output), model.run(x).y.ravel())


def test_scoring_tokens_and_bad_frames(spark):
    model, df = (
        rs.Sequential(rs.Embedding.random(5, 2), rs.GRU.random(2, 3)),
        spark.createDataFrame([([1, 4, 0],)], "x array<int>"),
    )
    assert_array_equal(on_spark.score(df, model, "x").first().output, model.run([1, 4, 0]).y)
    with pytest.raises(Exception, match="Each frame in 'x' must have 3 numbers"):
        on_spark.score(df, MODEL, "x").collect()
    with pytest.raises(ValueError, match="no column"):
        on_spark.score(df, MODEL, "y")


class Feed:
    """A query that reads each file as one micro-batch, and restarts from its checkpoint at each `run`."""

    def __init__(self, spark, folder, model=MODEL, time="timestamp", **options):
        self.model, self.schema = model, f"key string, time {time}, x array<float>"
        self.spark, self.folder, self.options, self.files = spark, folder, options, 0
        (folder / "in").mkdir(parents=True)

    def run(self, *batches):
        for batch in batches:
            self.files += 1
            path = self.folder / "in" / f"{self.files}.json"
            path.write_text("\n".join(json.dumps({"key": key, "time": t, "x": x}) for key, t, x in batch))
            os.utime(path, (1e9 + self.files,) * 2)
        reader = self.spark.readStream.schema(self.schema).option("maxFilesPerTrigger", 1)
        result = on_spark.stream_by_key(
            reader.json(str(self.folder / "in")), self.model, "key", "time", "x", **self.options
        )
        query = result.writeStream.option("checkpointLocation", str(self.folder / "checkpoint")).start(
            str(self.folder / "out")
        )
        try:
            query.processAllAvailable()
        finally:
            query.stop()
        return self.spark.read.parquet(str(self.folder / "out")).orderBy("key", "time").collect()


def test_a_restart_gives_the_output_of_an_unbroken_run(spark, tmp_path):
    x = {key: normal(9, 3, seed=seed) for seed, key in enumerate("ab")}
    batches = [
        [(key, 10 * t, x[key][t].tolist()) for t in steps for key in x] for steps in ([2, 0, 1], [5, 4, 3], [7, 8, 6])
    ]
    batches[2] += [
        ("a", 15, [1, 1, 1]),
        ("b", 71, [1, None, 1]),
        ("b", 72, [1]),
        ("b", 73, None),
        ("b", None, [1, 1, 1]),
    ]
    unbroken, restarted = Feed(spark, tmp_path / "unbroken").run(*batches), Feed(spark, tmp_path / "restarted")
    restarted.run(batches[0])
    assert restarted.run(*batches[1:]) == unbroken
    assert [(row.key, row.status) for row in unbroken if row.output is None] == [("a", "late")] + [("b", "invalid")] * 4
    for key in x:
        rows = [row for row in unbroken if row.key == key and row.output]
        assert [row.status for row in rows] == ["first"] + ["next"] * 8
        assert_array_equal([row.output for row in rows], MODEL.run(x[key]).y)


def test_a_window_slides_also_across_a_restart(spark, tmp_path):
    model, x = build("bidirectional_last", 3, 5).model.with_metadata({"window": 4}), normal(7, 3)
    expected = [model.run(x[t - 3 : t + 1]).y for t in range(3, 7)]
    feed, rows = Feed(spark, tmp_path, model), [("a", t, x[t].tolist()) for t in range(7)]
    feed.run(rows[:2])
    df = spark.createDataFrame([(x.tolist(),)], "x array<array<float>>")
    for y in [row.output for row in feed.run(rows[2:5], rows[5:])], on_spark.score(df, model, "x", window=4).first()[1]:
        assert np.isnan(y[:3]).all()
        assert_array_equal(y[3:], expected)


def test_an_idle_key_expires_also_across_a_restart(spark, tmp_path):
    feed, frame = Feed(spark, tmp_path, expiry=timedelta(milliseconds=50)), [1.0, 2.0, 3.0]
    feed.run([("a", 1, frame), ("c", 1, frame)])
    time.sleep(0.1)
    rows = feed.run([("b", 2, frame), ("c", 2, frame)], [("a", 3, frame)])
    assert [row.status for row in rows] == ["first"] * 5
    assert_allclose([row.output for row in rows], [MODEL.stream().step(frame)] * 5)


@pytest.mark.parametrize(
    ("kind", "times"),
    [
        ("timestamp_ntz", [datetime(1969, 12, 31, 23, 59, 59, 1), datetime(2026, 3, 29, 2, 30, 0, 999999)]),
        ("date", [date(1969, 12, 31), date(2026, 3, 29)]),
        ("long", [-1, 2**62 + 1]),
    ],
)
def test_kinds_of_time_and_a_token_out_of_range(spark, tmp_path, kind, times):
    model = rs.Sequential(rs.Embedding.random(5, 2), rs.GRU.random(2, 3))
    early, late = (t if kind == "long" else t.isoformat() for t in times)
    batch = [("a", late, [4]), ("a", early, [1]), ("b", early, [5]), ("b", late, [2]), ("c", late, [0.5])]
    rows = Feed(spark, tmp_path, model, kind).run(batch)
    assert [row.time for row in rows] == [*times, *times, times[1]]
    assert [row.status for row in rows] == ["first", "next", "invalid", "first", "invalid"]
    assert_array_equal([row.output for row in rows if row.output], [*model.run([1, 4]).y, *model.run([2]).y])
