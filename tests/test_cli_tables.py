"""`rnnstream run` on tables with ids, times and gaps."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_cli import MODEL, ROWS, X, table
from zoo import shared

import rnnstream as rs

pytestmark = pytest.mark.once
LAST = rs.Sequential(rs.LSTM.random(2, 5), rs.Last(), rs.Dense.random(5, 2)).with_metadata({"window": 4})
IDS = ["007" if row % 3 else "=1+1" for row in range(30)]
LINES = [f"{IDS[row]},2024-01-{row + 1:02},{ROWS[row]},-{row}.50" for row in range(30)]
FLAGS = "--by", "unit", "--time", "day", "--columns", "a:b"


def write(lines, name="x.csv"):
    Path(name).write_text("\n".join(["Unit,Day,a,b,+note", *lines]))
    return name


def results(text):
    return np.array([row[-2:] for row in csv.reader(io.StringIO(text))][1:], "f")


def expected(model):
    y = np.full((30, 2), np.nan, "f")
    for row in range(30):
        x = X[: row + 1][np.array(IDS[: row + 1]) == IDS[row]]
        y[row] = model.run(x).y[-1] if model is MODEL else model.run(x[-4:]).y if len(x) >= 4 else np.nan
    return y


def test_keys_come_out_as_they_were_typed_in_the_inputs_order(cli):
    out = cli("run", "m", write(LINES[::-1]), *FLAGS, "--keep", "5")
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["Unit", "Day", "'+note", "y_0", "y_1"]
    assert [row[:3] for row in rows[1:3]] == [["007", "2024-01-29", "-28.50"], ["'=1+1", "2024-01-28", "-27.50"]]
    assert_array_equal(results(out)[::-1], expected(MODEL))
    assert cli("run", "m", "x.csv", *FLAGS[:4], "--keep", "+note") == out


@pytest.mark.parametrize("model", [MODEL, LAST], ids=["stream", "window"])
def test_todays_file_continues_yesterdays(cli, model):
    model.save("m")
    parts = [results(cli("run", "m", write(LINES[a:b]), *FLAGS, "--state", "s")) for a, b in ((0, 1), (1, 3), (3, 30))]
    assert_array_equal(np.concatenate(parts), expected(model))
    assert "line 2: its time is not after" in cli("run", "m", "x.csv", *FLAGS, "--state", "s", fails=True)
    assert "another window" in cli("run", "m", "x.csv", *FLAGS, "--state", "s", "--window", 3, fails=True)
    assert "with the columns ['a', 'b']" in cli("run", "m", "x.csv", *FLAGS[:5], "b,a", "--state", "s", fails=True)
    assert "holds a number, where" in cli("run", "m", "x.csv", *FLAGS[:3], "5", *FLAGS[4:], "--state", "s", fails=True)
    assert "--by" in cli("run", "m", "x.csv", *FLAGS[4:], "--state", "s", fails=True)


def test_a_stated_window_slides_by_default_in_any_file(cli):
    LAST.save("m")
    np.save("x.npy", x := np.resize(X, (40_000, 2)))
    y = table(cli("run", "m", "x.npy"))
    assert np.isnan(y[:3]).all()
    assert_array_equal(y[3:], LAST.run(np.stack([x[t : len(x) - 3 + t] for t in range(4)])).y)
    assert_array_equal(table(cli("run", "m", "x.npy", "--carry")), LAST.stream(carry=True).process(x))
    assert "window:    4" in cli("inspect", "m")
    rs.Sequential(rs.GRU.random(2, 2), rs.Last()).save("m")
    assert "Pass --window" in cli("run", "m", write(LINES), *FLAGS, fails=True)


def test_parquet_in_and_out(cli):
    pa_csv, parquet = pytest.importorskip("pyarrow.csv"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(source := pa_csv.read_csv(write(LINES[::-1])), "x.parquet")
    assert cli("run", "m", "x.parquet", *FLAGS) == cli("run", "m", "x.csv", *FLAGS)
    cli("run", "m", "x.parquet", *FLAGS, "-o", "y.parquet")
    y = parquet.read_table("y.parquet")
    assert y.select(["Unit", "Day"]) == source.select(["Unit", "Day"])
    assert_array_equal(y["y_1"], expected(MODEL)[::-1, 1])


@pytest.mark.parametrize(
    ("before", "gap", "flags"),
    [("", "NA,NA", []), ("", ",", []), ("a,b\n", "nan,1", []), ("", "10:00,,", ["--columns", "2,3"])],
)
def test_a_gap_keeps_its_row_and_spoils_no_other(cli, before, gap, flags):
    rows = [f"10:01,{row}" for row in ROWS] if flags else ROWS
    Path("x.csv").write_text(before + "\n".join([gap, *rows[:9], gap, *rows[9:]]))
    assert f"line {1 + bool(before)}: " in cli("run", "m", "x.csv", *flags, "--state", "s", fails=True)
    y = table(cli("run", "m", "x.csv", *flags, "--missing", "skip", "--state", "s"))
    assert np.isnan(y[[0, 10]]).all()
    assert_array_equal(np.delete(y, [0, 10], 0), MODEL.run(X).y)
    assert rs.State.from_bytes(Path("s").read_bytes()) == MODEL.run(X).state
    assert np.isnan(table(cli("run", "m", "x.csv", *flags, "--missing", "pass"))).all()


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("temp\n21,5\n", "temp,temp", "line 2: it has 2 values, under a header of 1"),
        ("temp\n21,5\n22,5\n", "1,1", "line 2: it has 2 values, under a header of 1"),
        ("a,b,c\n1,2,3\n1,,2,3\n4,5,6\n", "a,b", "line 3: it has 4 values"),
        ("a,b,c\n1,2,3,4\n1,2,3\n", "a,b", "line 2: it has 4 values"),
        ('a,b,c\n1,2,x\n3,4,"y\n5,6,z\n', "a,b", "line 3: a quote is not closed"),
        ("time,101,102\n10:00,1,2\n", "2,3", "line 1: it may be a header. If so pass --skip 1"),
        ("t0,101,102\n1,5,6\n", "2,3", "line 1: it may be a header"),
        ("a,b\n#DIV/0!,#DIV/0!\n2,3\n", "1,2", "line 2: column 1 holds '#DIV/0!'"),
        ("a,b,c\n1,2,3\n", "a,d", "no column 'd'"),
        ("a,b,c\n1,2,3\n", "b:a", "runs backwards"),
        ("a,a,b\n1,2,3\n", "a,b", "several columns named 'a'"),
    ],
)
def test_what_would_be_misread_is_an_error(cli, text, columns, message):
    Path("x.csv").write_text(text)
    assert message in cli("run", "m", "x.csv", "--columns", columns, fails=True)


def test_given_inputs_come_from_columns_or_numbers_and_replace_the_saved_ones(cli):
    rs.from_function(lambda x, h, k: (h + x * k, {"h": h + x * k}), (1,), state={"h": [0.0]}, given={"k": (1,)}).save(
        "m"
    )
    Path("x.csv").write_text("id,size,x\na,2,1\nb,5,1\na,2,3\n")
    assert cli("run", "m", "x.csv", "--by", "id", "--given", "k=size") == "id,y\na,2\nb,5\na,8\n"
    assert "line 3: the input 'k' holds" in cli("run", "m", "x.csv", "--keep", "id", "--given", "k=size", fails=True)
    outputs = [cli("run", "m", "x.csv", "--columns", "x", "--given", f"k={k}", "--state", "s") for k in (1, 10)]
    assert outputs == ["1\n2\n5\n", "15\n25\n55\n"]


def test_parquet_from_pandas_with_nanoseconds(cli):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(t=pd.to_datetime(np.arange(30), unit="ns"))
    frame.iloc[order := np.random.default_rng(0).permutation(30)].to_parquet("x.parquet")
    assert_array_equal(results(cli("run", "m", "x.parquet", "--time", "t")), MODEL.run(X).y[order])


def test_a_header_of_numbers_and_an_ambiguous_date(cli):
    Path("x.csv").write_text("time,101,102\n" + "\n".join(f"01/02/2024,{row}" for row in ROWS))
    assert_array_equal(table(cli("run", "m", "x.csv", "--columns", "101,102", "--skip", 1)), MODEL.run(X).y)
    assert "line 2: 'time' holds '01/02/2024'" in cli("run", "m", "x.csv", "--time", "time", fails=True)


def test_the_turbofan_model_has_its_published_error(cli):
    pytest.importorskip("h5py")
    files = (shared("models", "turbofan", name) for name in ("regression_model.h5", "engines.csv"))
    out = cli("run", *files, "--by", "engine", "--time", "cycle", "--columns", "setting1:s21", "--keep", "remaining")
    lasts = {row[0]: row[2] - row[3] for row in np.loadtxt(io.StringIO(out), delimiter=",", skiprows=1)}
    assert round(np.nanmean(np.abs(list(lasts.values()))), 2) == 10.93
