"""`rs.score`, against the model run on each sequence or window alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_files import FIXTURES
from test_real_time import peak_bytes
from zoo import assert_same_bits, build, normal, shared

import rnnstream as rs
from rnnstream.scoring import sequences, windows
from rnnstream.scoring.choice import scorer_for

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
pytest.importorskip("narwhals")
COLUMNS = ["a", "b", "c"]
CAUSAL = build("stack", 3, 5).model
LAST = rs.Sequential(rs.Dense.random(3, 9, act="tanh"), rs.GRU.random(9, 21), rs.LSTM.random(21, 7), rs.Last())


def table_of(lengths, seed=0):
    """With its rows shuffled."""
    rng = np.random.default_rng(seed)
    ids, times = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    table = pd.DataFrame(rng.standard_normal((len(ids), 3), "f"), columns=COLUMNS)
    return table.assign(id=[f"unit {k}" for k in ids], t=3 * times - 7).sample(frac=1, random_state=seed)


def one_by_one(table, score_sequence):
    table, results = table.reset_index(drop=True), {}
    for _, rows in table.sort_values("t").groupby("id"):
        results |= dict(zip(rows.index, score_sequence(rows[COLUMNS].to_numpy(), rows), strict=True))
    return np.array([results[row] for row in table.index])


def sliding(run, window):
    def score_sequence(x, rows):
        blank = np.full_like(run(np.zeros((window, 3), "f"), rows), np.nan)
        return [run(x[t + 1 - window : t + 1], rows) if t + 1 >= window else blank for t in range(len(x))]

    return score_sequence


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("name", ["stack", "bidirectional_stack"])
def test_each_id_is_a_sequence_in_order_of_time(name, convert, monkeypatch):
    monkeypatch.setattr(sequences, "MOST_NUMBERS", 800)
    model, table = build(name, 3, 5).model, table_of([1, 240, 7, 33, 34, 2, *range(20, 130)])
    y = rs.score(model, convert(table), COLUMNS, by="id", time="t", threads=2)
    assert_same_bits(y, one_by_one(table, lambda x, _: model.run(x).y))


@pytest.mark.parametrize("lengths", [[40, 3, 9, 250, 8, 31], [9, 2, 9, 9, 10] * 6, [5]], ids=["long", "sparse", "none"])
@pytest.mark.parametrize("name", ["hoisted", "last", "bidirectional_last", "stack"])
def test_a_window_slides_within_each_id(name, lengths, monkeypatch):
    monkeypatch.setattr(windows, "MOST_FRAMES", 1)
    model, table = LAST if name == "hoisted" else build(name, 3, 5).model, table_of(lengths)
    last = (lambda x, _: model.run(x).y[-1]) if name == "stack" else (lambda x, _: model.run(x).y)
    assert_same_bits(rs.score(model, table, COLUMNS, by="id", time="t", window=9), one_by_one(table, sliding(last, 9)))


def test_a_last_step_model_needs_its_window():
    table = table_of([12, 5])
    with pytest.raises(ValueError, match="Pass window="):
        rs.score(LAST, table, COLUMNS, by="id")
    stated = rs.score(LAST.with_metadata({"window": 4}), table, COLUMNS, by="id", time="t")
    assert_array_equal(stated, rs.score(LAST, table, COLUMNS, by="id", time="t", window=4))
    whole = one_by_one(table, lambda x, rows: sliding(lambda x, _: LAST.run(x).y, len(x))(x, rows))
    assert_same_bits(rs.score(LAST, table, COLUMNS, by="id", time="t", window="all"), whole)
    carried = one_by_one(table, lambda x, _: LAST.stream(carry=True).process(x))
    assert_same_bits(rs.score(LAST, table, COLUMNS, by="id", time="t", carry=True), carried)


@pytest.mark.parametrize("kind", ["convolution", "attention", "static", "both"])
def test_windows_of_pytorch_modules(kind):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.lstm = nn.Conv1d(3, 3, 3, stride=2, padding=1), nn.LSTM(3, 4, batch_first=True)
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x, static):
            y = self.lstm(self.conv(x.transpose(1, 2)).transpose(1, 2) if kind == "convolution" else x)[0]
            y = self.attention(y, y, y)[0] if kind == "attention" else y
            return (y.mean(1) * static, y) if kind == "both" else y[:, -1] * static

    module, table = Module().eval(), table_of([30, 6, 11, 25])
    table["size"] = table["id"].str[-1].astype(float) + 1
    model = rs.from_torch(module, (torch.zeros(2, 7, 3), torch.zeros(2, 1)), time_axis={"x": 1})

    def run(x, rows):
        y = module(torch.tensor(x)[None], torch.tensor([[rows["size"].iloc[0]]], dtype=torch.float32))
        return (torch.cat([y[0], y[1][:, -1]], 1) if kind == "both" else y)[0].detach().numpy()

    y = rs.score(model, table, {"x": COLUMNS, "static": "size"}, by="id", time="t", window=4)
    assert_allclose(np.hstack([*y.values()]) if kind == "both" else y, one_by_one(table, sliding(run, 4)), atol=1e-5)
    with pytest.raises(ValueError, match="'static' holds for a whole sequence, but changes"):
        rs.score(model, table, {"x": COLUMNS, "static": "t"}, by="id", time="t", window=7)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize(("column", "gap"), [("b", np.nan), ("c", np.inf), ("id", None), ("t", None), ("a", 1e300)])
def test_a_missing_value_is_named_or_its_row_skipped(column, gap, convert):
    table = table_of([20, 9]).reset_index(drop=True).astype({"t": "Int64", "a": float})
    table.loc[11, column] = gap
    with pytest.raises(ValueError, match=f"Row 11 .*'{column}' is missing"):
        rs.score(CAUSAL, convert(table), COLUMNS, by="id", time="t")
    y = rs.score(LAST, convert(table), COLUMNS, by="id", time="t", window=3, missing="skip")
    assert np.isnan(y[11]).all()
    assert_same_bits(np.delete(y, 11, 0), rs.score(LAST, table.drop(11), COLUMNS, by="id", time="t", window=3))


@pytest.mark.once
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_every_kind_of_id_and_time(convert):
    table = table_of([13, 15, 4])
    expected, days = rs.score(CAUSAL, table, COLUMNS, by="id", time="t"), pd.to_timedelta(table["t"], "D")
    moments, number = pd.Timestamp("2024-10-25") + days, table["id"].str[-1].astype(int)
    zoned = moments.dt.tz_localize("Europe/Berlin")
    for time in (moments, zoned, moments.dt.date, days, table["t"] + 2**62, table["t"] / 7, *(
        column.astype(str) for column in (table["t"], zoned)
    )):  # fmt: skip
        assert_array_equal(rs.score(CAUSAL, convert(table.assign(t=time)), COLUMNS, by="id", time="t"), expected)
    clock = (pd.Timestamp("2024-01-01 12:00") + days / 1440).dt.time
    months = [f"{2000 + t}-03" for t in table["t"]]
    for time in moments.astype("datetime64[s]"), clock, months:
        assert_array_equal(rs.score(CAUSAL, convert(table.assign(t=time)), COLUMNS, by="id", time="t"), expected)
    for ids in (number + 2**62, table["id"].astype("category"), number / 2):
        assert_array_equal(rs.score(CAUSAL, convert(table.assign(id=ids)), COLUMNS, by="id", time="t"), expected)
    pair = convert(table.assign(id=number > 0, other=number % 2))
    assert_array_equal(rs.score(CAUSAL, pair, COLUMNS, by=["id", "other"], time="t"), expected)
    assert rs.score(CAUSAL, convert(table[:0]), COLUMNS, by="id", time="t").shape == (0, expected.shape[1])


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": ["a", "b", "z"]}, "no column \\['z'\\]"),
        ({"columns": ["a", "b"]}, "takes 3 columns, got 2"),
        ({"columns": ["a", "b", "id"]}, "'id' must hold numbers"),
        ({"time": "id"}, "Row 0 .*neither a number nor a time"),
        ({"missing": "drop"}, "missing must be one of"),
        ({"window": 0}, "window must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rs.score(CAUSAL, table_of([4]), **{"columns": COLUMNS} | arguments)


@pytest.mark.once
def test_memory_does_not_grow_with_the_window():
    model, table = rs.Sequential(rs.GRU.random(3, 2), rs.Last()), pd.DataFrame(normal(100_000, 3), columns=COLUMNS)
    assert peak_bytes(lambda: rs.score(model, table, COLUMNS, window=100))[0] < 4 * table.memory_usage().sum()


def test_the_turbofan_model_has_its_published_error():
    pytest.importorskip("h5py")
    model = rs.load(shared("models", "turbofan", "regression_model.h5"))
    table = pd.read_csv(shared("models", "turbofan", "engines.csv"))
    table["y"] = rs.score(model, table, table.columns[2:-1], by="engine", time="cycle")
    last = table.groupby("engine").tail(1).dropna()
    assert (len(last), round(abs(last["y"] - last["remaining"]).mean(), 2)) == (34, 10.93)


@pytest.mark.parametrize("name", ["graph", "layers"])
def test_a_state_of_format_version_1_continues(name):
    model, data = rs.load(FIXTURES / f"v1-{name}.safetensors"), (FIXTURES / f"v1-{name}.state").read_bytes()
    scorer, state = scorer_for(model), rs.State.from_bytes(data)
    x = abs(normal(4, scorer.width)).round()
    y = scorer.run(x, np.array([4]), memory=scorer.restored(data))
    expected = model.stream(state=state).process(x.reshape(4, *next(iter(model.inputs.values()))))
    assert_same_bits(y, expected.reshape(4, -1))
