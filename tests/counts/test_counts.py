"""`Counts` against a plain dict."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tallybayes.counts.table import Counts

VALUES, CLASSES = ["u", "v", "w"], ["a", "b", "c", "d"]
AMOUNTS = st.dictionaries(st.sampled_from(VALUES), st.integers(-3, 3) | st.just(2**40))


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(CLASSES), AMOUNTS), max_size=30))
def test_any_writes_leave_what_a_dict_would_hold(writes):
    counts, expected = Counts(), Counter()
    for adding, label, amounts in writes:
        (counts.add if adding else counts.set)(label, amounts)
        for value, n in amounts.items():
            expected[value, label] = max(n + adding * expected[value, label], 0)
        for classes in (CLASSES, CLASSES[1:]):
            block = [[*(expected[value, c] for value in VALUES), 0] for c in classes]
            assert counts.block(VALUES, classes).tolist() == block
            assert counts.totals(classes).tolist() == list(map(sum, block))
    expected = +expected
    assert {(value, label): n for value, label, n in counts} == expected
    assert all(counts.get(v, c) == expected[v, c] for v in VALUES for c in CLASSES)
    assert (len(counts), counts.distinct) == (len(expected), len({v for v, _ in expected}))
    assert sum(counts.value_totals.values()) == expected.total()


CELLS = st.tuples(st.sampled_from(VALUES), st.sampled_from(CLASSES))


@given(st.lists(st.tuples(st.booleans(), st.dictionaries(CELLS, st.integers(-3, 3), min_size=1))))
def test_writing_many_cells_at_once_is_writing_each(writes):
    at_once, singly = Counts(), Counts()
    for adding, cells in writes:
        at_once.write_many(*zip(*cells, strict=True), list(cells.values()), adding)
        for (value, label), n in cells.items():
            (singly.add if adding else singly.set)(label, {value: n})
        assert sorted(at_once) == sorted(singly)
        assert (len(at_once), at_once.distinct) == (len(singly), singly.distinct)
        assert at_once.class_totals == singly.class_totals
        assert all(at_once.get(*cell) == singly.get(*cell) for cell in cells)


def test_a_scratch_copy_leaves_the_original_alone():
    counts = Counts()
    counts.set("a", {"u": 1})
    other = counts.scratch()
    other.add("a", {"u": 2})
    other.add("b", {"u": 1, "v": 5})
    assert other.block(["u", "v"], ["a", "b"]).tolist() == [[3, 0, 0], [1, 5, 0]]
    assert (list(counts), counts.class_totals, counts.distinct) == ([("u", "a", 1)], {"a": 1}, 1)
