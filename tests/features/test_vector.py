"""The vector kind, and novelty."""

import base64
import json

import numpy as np
import pytest

from support.rig import as_spec, assert_same_counters, clean_run
from tallybayes import Model, SpecError
from tallybayes.features.vector import quantise, regions


def spec_of(dimensions, **settings):
    return as_spec({"features": {"v": {"kind": "vector", "dimensions": dimensions}}, **settings})


def clusters(count, labels, seed=0):
    """Rows around one of ten fixed centres, each with the label at its position."""
    random, centres = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(10, 64))
    picks = random.integers(len(labels), size=count)
    vectors = centres[picks] + random.normal(0, 0.6, (count, 64))
    return [{"v": v, "y": labels[at]} for v, at in zip(vectors.tolist(), picks, strict=True)]


def test_the_regions_never_change():
    """They are the names of stored counters."""
    assert regions(quantise(np.sin(np.arange(384.0))))[:3] == ["|0:270", "|1:111", "|2:461"]


def test_a_class_need_not_be_one_cluster():
    model, asked = Model(spec_of(64)), clusters(100, "AB", seed=1)
    rows = clusters(100, "AB")
    # Each class also holds the opposite of its vectors, so both means are zero.
    model.learn_many(rows + [row | {"v": [-x for x in row["v"]]} for row in rows])
    assert model.predict_many(asked) == [row["y"] for row in asked]


def test_every_way_to_write_a_vector(real_rig):
    rig, vector = real_rig(spec_of(3)), [1, 0.5, 0.25]
    packed = np.array(vector, "<f4").tobytes()
    for written in (json.dumps(vector), "[1,0.5,0.25]", packed, base64.b64encode(packed)):
        rig.add("events", v=written, y="A")
    rig.send([vector, "A"], {"v": [4, 2, 1], "y": "A"})
    rig.client.learn({"v": np.array(vector, np.float32)}, "A")
    rig.client.learn_many({"v": np.array([vector] * 40), "y": ["A"] * 40})
    rig.drain()
    rig.assert_holds([(vector, "A")] * 47)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([1, 2], "the vector has 2 numbers, not 3"),
        ([1, 2, float("nan")], "the vector holds NaN"),
        ([1, 2, None], "the vector holds NaN, null"),
        ([0, 0, 0], "the vector is all zeros"),
        ([1, 2, "3"], "a vector must hold numbers"),
        ([1, 2, True], "a vector must hold numbers"),
        ([1, 2, 10**400], "a vector must hold numbers"),
        ([[1], [2], [3]], "a vector must hold numbers"),
        (np.ones(4, "<f4").tobytes(), "the packed vector has 16 bytes"),
        (np.array([1, 2, np.inf], "<f4").tobytes(), "the vector holds NaN, null or infinity"),
        ("three numbers", "a vector must be an array"),
        ({"a": 1}, "an object stands where"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_vector_is_rejected_with_the_reason(value, reason):
    assert Model(spec_of(3)).predict({"v": value}).error.startswith(f"v: {reason}")


@pytest.mark.parametrize("adaptive", [False, True])
def test_corrections_and_forgets_are_exact(rig, adaptive):
    rig, rows = rig(spec_of(64, id_field="id", adaptive=adaptive)), clusters(12, "ABC")
    rig.learn([row | {"id": at} for at, row in enumerate(rows[:6])])
    earlier = rig.stored
    rig.ask({"v": rows[6]["v"], "id": 6})
    rig.learn([row | {"id": at, "y": "Z"} for at, row in enumerate(rows) if at > 6])
    rig.learn([{"id": at, "y": row["y"]} for at, row in enumerate(rows)])
    rig.assert_holds(rows)
    for at in range(6, 12):
        rig.client.forget(str(at))
    rig.drain()
    assert_same_counters(rig.stored, earlier)


@pytest.mark.parametrize("settings", [{}, {"adaptive": True}, {"min_events": 1}])
def test_a_class_that_was_held_out_is_novel(settings):
    model = Model(spec_of(64, max_novelty=0.4, **settings))
    assert model.predict(clusters(1, "A")[0]).novelty is None
    model.learn_many(clusters(100, "ABC"))
    for row in clusters(30, "ABCDE", seed=1):
        answer, held_out = model.predict(row), row["y"] in "DE"
        assert (answer.novelty > 0.4, answer.status == "inconclusive") == (held_out, held_out)


def test_a_reply_has_the_novelty_of_the_cosine(real_rig):
    rig = real_rig(spec_of(2, max_novelty=0.1))
    rig.learn([[[1, 0], "A"], [[0, 1], "B"]])
    asked = [{"v": [5, 0]}, {"v": [4, 3]}, {"v": None}, {"v": [1]}]
    expected = [("ok", 0), ("inconclusive", 0.2), ("inconclusive", None), ("error", None)]
    with rig.running() as client:
        for answers in (map(client.predict, asked), client.predict_many(asked * 10)[:4]):
            found = [(a.status, a.novelty and round(a.novelty, 4)) for a in answers]
            assert found == expected
    assert "novelty" not in rig.ask({"v": None})
    assert "novelty" in rig.ask({"v": [1, 1]})


def test_inspect_counts_the_vectors():
    found = clean_run(spec_of(2), [([1, 0], "A"), ([1, 1], "A"), ([0, 1], "B")]).describe(5)
    assert found["features"]["v"]["vectors"] == [2, 1]


def test_max_novelty_needs_a_vector():
    with pytest.raises(SpecError, match="max_novelty needs a vector"):
        as_spec({"features": {"x": "text"}, "max_novelty": 0.5})
