import pytest

from support.rig import as_spec
from tallybayes import SpecError
from tallybayes.spec.changes import differences, with_settings

FEATURES = {"a": {"kind": "text", "ngrams": 2}, "a.n": {"kind": "binned", "edges": [1]}}
SPEC = as_spec({"features": FEATURES, "alpha": 2})


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({}, []),
        ({"alpha": None, "features.gone": None}, ["alpha: 2.0 -> 1.0"]),
        ({"features.a.enabled": False}, ["features.a.enabled: True -> False"]),
        ({"features": {"a.n": {"enabled": False}}}, ["features.a.n.enabled: True -> False"]),
        ({"features.a.n.bins": 10}, []),
        (
            {"features.a.n.bins": 3},
            ["features.a.n.bins: 10 -> 3", "features.a.n.edges: (1.0,) -> None"],
        ),
        ({"features.a.n": "gaussian"}, ["features.a.n.kind: 'binned' -> 'gaussian'"]),
        ({"features.a.n": None}, ["features.a.n is removed"]),
        ({"features.b.c": "text"}, ["features.b.c is added"]),
        ({"features.b.ngrams": 2, "features.b.kind": "text"}, ["features.b is added"]),
    ],
)
def test_only_what_is_named_changes(settings, found):
    assert differences(SPEC, with_settings(SPEC, settings)) == found


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"features.a.ngram": None}, "did you mean ngrams"),
        ({"features.b.enabled": False}, "features.b: the kind must be"),
        ({"features": None}, "must be a table"),
        ({"label": None}, "is required"),
    ],
)
def test_a_mistake_is_named(settings, cause):
    with pytest.raises(SpecError, match=cause):
        with_settings(SPEC, settings)
