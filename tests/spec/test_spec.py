"""Reading and writing specs."""

import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.data import COLOR, MIXED
from support.rig import as_spec
from tallybayes import Spec, SpecError


@given(st.text(min_size=1).filter(lambda name: name.strip() and name.strip()[0] not in "_yY"))
def test_a_spec_survives_toml(name):
    spec = MIXED.but(prior={"A b": 1, "c": 2}, features={name: "text", **MIXED.features})
    assert Spec.of(tomllib.loads(spec.to_toml())) == spec


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"aplha": 1}, "did you mean alpha"),
        ({"alpha": -1}, "^alpha: must be at least 0, not -1$"),
        ({"features": {"x": "number"}}, "features.x: the kind must be"),
        ({"features": {"y": "text"}}, "used twice"),
        ({"features": {"_reply": "text"}}, "reserved"),
        ({"features": {"x": {"kind": "binned", "edges": [2, 1]}}}, "edges must rise"),
        (
            {"features": {"x": {"kind": "binned", "edges": [1], "names": ["a"]}}},
            "2 different names",
        ),
        (
            {"features": {f"f{n}": "text" for n in range(1001)}},
            "^features: may list at most 1,000$",
        ),
        ({"features": {}}, "^features: must list at least 1$"),
        ({"features": {"": "text"}}, "must not be empty"),
        ({"features": ["x"]}, "^features: must be a table, not"),
        ({"features": {"x": {"kind": "text", "ngram": 2}}}, "^features.x.ngram: .* ngrams"),
        ({"features": {"x": {"kind": "text", "ngrams": 1.5}}}, "must be a whole number, not 1.5"),
        ({"variance": "big"}, '^variance: must be "shrunk", "sample" or "population", not'),
        ({"adaptive": "maybe"}, "^adaptive: must be true or false, not 'maybe'$"),
        ({"missing": "NA"}, "^missing: must be an array"),
        ({"remember": [1]}, "^remember: must be a number"),
        ({"pairs": [["a"]]}, "^pairs: must be an array of pairs"),
        ({"pairs": [["color", "b"]]}, "'b', which is no feature"),
        (
            {"pairs": [["a", "b"]], "features": {"a": "filled", "b": "text"}},
            "'b', whose kind is not one of binned, categorical",
        ),
        ({"label": None}, "^label: must not be empty$"),
        ({"threshold": 0.1}, "go together"),
        ({"prior": "flat"}, "prior: must be"),
        ({"remember": "soon"}, "not a duration"),
    ],
)
def test_a_bad_spec_names_the_cause(fields, cause):
    with pytest.raises(SpecError, match=cause):
        as_spec(COLOR | fields)
