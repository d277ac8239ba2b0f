"""Tokens, bins and the in-process `Model`."""

import datetime
import unicodedata
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.data import PLAY, QUESTION, WEATHER
from support.rig import as_spec
from tallybayes import InputError, Model, SpecError
from tallybayes.features.numeric import fit_edges
from tallybayes.features.tokens import tokenise
from tallybayes.values import normalize, to_text
from tallybayes.wire import codec


@pytest.mark.parametrize(
    ("text", "ngrams", "tokens"),
    [
        ("I won't PAY $5!", 1, ["i", "won", "t", "pay", "5"]),
        ("a b c", 2, ["a", "b", "c", "a b", "b c"]),
        ("Straße cafe\u0301", 1, ["strasse", "café"]),
        ("हिन्दी भाषा", 1, ["हिन्दी", "भाषा"]),
        ("买iPhone手机", 1, ["买", "iphone", "手", "机", "手机"]),
        ("...", 1, []),
    ],
)
def test_tokens(text, ngrams, tokens):
    assert tokenise(text, ngrams) == tokens


@given(st.text(st.characters(max_codepoint=127)))
def test_the_ascii_shortcut_gives_the_same_tokens(text):
    assert [*tokenise(text), "é"] == tokenise(text + " é")


def test_an_array_is_taken_as_ready_tokens():
    model = Model(as_spec({"features": {"tags": "text"}}))
    model.learn_many([{"tags": ["New York"], "y": "A"}, {"tags": ["new", "york"], "y": "B"}])
    assert [model.predict_one({"tags": tags}) for tags in (["New York"], "New York")] == ["A", "B"]


@pytest.mark.parametrize("strategy", ["equal_width", "equal_frequency", "kmeans"])
@given(st.lists(st.integers(0, 5) | st.floats(-1e9, 1e9), min_size=1), st.integers(2, 12))
def test_no_bin_is_empty_or_repeated(strategy, sample, bins):
    edges = fit_edges(np.array(sample, float), strategy, bins)
    assert list(edges) == sorted(set(edges))
    assert len(edges) < bins
    assert set(np.searchsorted(edges, sample, side="right")) == set(range(len(edges) + 1))


def test_bin_strategies():
    assert fit_edges(np.arange(100.0), "equal_frequency", 4) == (24.5, 49.5, 74.5)
    assert fit_edges(np.array([1.0, 2, 3, 20, 21, 50]), "kmeans", 3) == (11.5, 35.5)
    assert fit_edges(np.array([7.0] * 9), "equal_width", 4) == ()


def test_bins_need_edges_or_a_sample():
    with pytest.raises(SpecError, match="no bin edges"):
        Model(as_spec({"features": {"x": "binned"}}))


FRAME = pd.DataFrame(WEATHER, columns=[*PLAY.features, "play"])


@pytest.mark.parametrize(
    "table",
    [
        WEATHER,
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.astype({"outlook": "category", "wind": object}),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
    ],
    ids=["tuples", "frame", "nullable", "categories", "columns", "rows"],
)
def test_every_form_of_table(table):
    model = Model(PLAY)
    model.learn_many(table)
    assert model.predict_proba_one(QUESTION)["No"] == pytest.approx(0.7088, abs=1e-6)


def test_a_bad_row_raises_and_nothing_is_learned():
    model = Model(PLAY)
    with pytest.raises(InputError, match="row 14: humidity: 'damp' is not a number"):
        model.learn_many([*WEATHER, ("Rain", 70, "damp", "Weak", "No")])
    assert (model.predict_one(QUESTION), model.predict_proba_one(QUESTION)) == (None, {})


def test_a_table_in_memory_has_no_limit_on_its_tokens():
    model, text = Model(as_spec({"features": {"text": "text"}})), "w " * 20_001
    model.learn_many([(text, "A")] * 100 + [("other", "B")])
    assert model.predict_many([(text,)] * 100) == ["A"] * 100


@pytest.mark.parametrize("row", [QUESTION, {"outlook": "Fog", "colour": 1}, {"humidity": "damp"}])
def test_a_model_predicts_as_a_client_does(real_rig, row):
    model, rig = Model(PLAY), real_rig(PLAY)
    model.learn_many(WEATHER)
    rig.learn(WEATHER)
    with rig.running() as client:
        assert model.predict(row, explain=True) == client.predict(row, explain=True)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Decimal("1.50"), "1.50"),
        (datetime.date(2024, 5, 6), "2024-05-06"),
        (datetime.datetime(2024, 5, 6), "2024-05-06T00:00:00"),
        (datetime.timedelta(minutes=5), "0:05:00"),
        (np.datetime64("2024-05-06"), "2024-05-06"),
        (np.datetime64("2024-05-06T07:08", "ns"), "2024-05-06T07:08:00"),
        (pd.Timestamp("2024-05-06 07:08"), "2024-05-06T07:08:00"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (np.float32(2), "2"),
        (np.datetime64("NaT", "ns"), ""),
        (pd.NA, ""),
        (pd.NaT, ""),
    ],
    ids=repr,
)
def test_a_model_and_a_client_read_a_value_alike(value, text):
    assert to_text(value) == to_text(codec.unpack(codec.pack(value))) == text
    model = Model(as_spec({"features": {"x": "categorical", "other": "categorical"}}))
    model.learn_many({"x": np.array([value]), "other": ["o"], "y": ["A"]})
    assert model.predict({"x": text}).ignored == []


MARKS = "\u0301\u0316\u0344\u0345\u034f\u0f73\u093e\uff9e\u3099"


@given(st.lists(st.text(MARKS, min_size=30, max_size=70) | st.text("aéか\u1f82 ", max_size=3)))
def test_long_runs_of_marks_normalise_as_short_ones_do(parts):
    for form in ("NFC", "NFKC"):
        assert normalize(form, "".join(parts)) == unicodedata.normalize(form, "".join(parts))


def test_a_million_marks_in_a_field_name_do_not_stall():
    """In quadratic time this would take a quarter of an hour."""
    model = Model(as_spec({"features": {"text": "text"}}))
    assert len(model.spec.fold("a" + "\u0301\u0316" * 500_000)) == 1_000_000
    model.learn_one({"text": "a" + "\u0301\u0316" * 49_990 + " word"}, "A")
    assert model.predict({"text": "word"}).ignored == []
