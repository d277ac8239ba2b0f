"""`Counts` against a plain dict, and keys."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.rig import spelt
from tallybayes.counts import table
from tallybayes.counts.keys import key_of, keys_of, stable_sort
from tallybayes.counts.table import Counts
from tallybayes.counts.tally import Cells, Tally
from tallybayes.snapshot.checkpoint import as_parts, pack_delta, tallies, unpack_delta

VALUES, CLASSES = list("stuvwxyz"), ["a", "b", "c", "d"]
CELLS = st.tuples(st.sampled_from(VALUES), st.sampled_from(CLASSES))
AMOUNTS = st.sampled_from([-3, -2, -1, 1, 2, 3, 2**40])


def cells_of(amounts):
    values, labels = zip(*amounts, strict=True)
    spellings = {key_of(value): value for (value, _), n in amounts.items() if n > 0}
    counts = np.array([*amounts.values()])
    return Cells.summing(keys_of(values), np.arange(len(labels)), counts, labels, spellings)


@pytest.mark.parametrize("shortest_run", [1, 2048])
@given(st.lists(st.dictionaries(CELLS, AMOUNTS, min_size=1), max_size=30))
def test_any_writes_leave_what_a_dict_would_hold(shortest_run, writes):
    counts, expected = Counts(), Counter()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_SHORTEST_RUN", shortest_run)
        for amounts in writes:
            counts.add(cells_of(amounts))
            expected.update(amounts)
            expected = +expected
            for classes in (CLASSES, CLASSES[1:]):
                block = [[*(expected[value, c] for value in VALUES), 0] for c in classes]
                assert counts.block(VALUES, classes).tolist() == block
                assert counts.totals(classes).tolist() == list(map(sum, block))
                assert counts.of_value("s", classes) == [row[0] for row in block]
    found = spelt(Tally(counts={"t": counts.cells()}))
    assert {cell[1:]: n for cell, n in found.items()} == expected
    assert (len(counts), counts.distinct) == (len(expected), len({v for v, _ in expected}))
    assert sum(counts.value_totals().values()) == expected.total()
    assert {*counts.spellings.values()} == {value for value, _ in expected}


def test_a_scratch_copy_leaves_the_original_alone():
    counts = Counts()
    counts.add(cells_of({("u", "a"): 1}))
    other = counts.scratch()
    other.add(cells_of({("u", "a"): 2, ("u", "b"): 1, ("v", "b"): 5}))
    assert other.block(["u", "v"], ["a", "b"]).tolist() == [[3, 0, 0], [1, 5, 0]]
    assert counts.block(["u", "v"], ["a", "b"]).tolist() == [[1, 0, 0], [0, 0, 0]]
    assert (counts.class_totals, counts.distinct, len(counts.spellings)) == ({"a": 1}, 1, 1)


def test_keys_never_change():
    """They are the names of stored counters."""
    assert [key_of(value) for value in ("", "a", "refund", "免费")] == [
        0x0,
        0x15F643FB2E1FB70A,
        0x68DE25563DEADFEE,
        0xDBD09C313BD2EB50,
    ]


@given(st.lists(st.text(), max_size=60))
def test_many_keys_at_once_are_the_keys_of_each(values):
    assert keys_of(values * 30).tolist() == list(map(key_of, values)) * 30


def test_values_alike_have_different_keys():
    values = [f"{n}" for n in range(200_000)] + ["\0" * n for n in range(1000)]
    assert len(np.unique(keys_of(values))) == len(values)


@given(st.lists(st.sampled_from([0, 1, 2, 2**63, 2**63 + 1, 2**64 - 2, 2**64 - 1])))
def test_the_quick_order_is_the_stable_one(values):
    keys = np.array(values, np.uint64)
    assert stable_sort(keys)[0].tolist() == keys.argsort(kind="stable").tolist()


@given(st.dictionaries(CELLS, st.integers(1, 2**50), min_size=1), st.sampled_from([1, 200, 10**6]))
def test_a_tally_survives_packing_in_segments_of_any_size(amounts, most_bytes):
    tally = Tally({"a": 1}, {"a": "A"}, {"t": cells_of(amounts), "u": cells_of(amounts)})
    assert unpack_delta(pack_delta(tally, Tally())) == (tally, Tally())
    whole = Tally()
    for part in tallies(as_parts(tally, most_bytes)):
        whole += part
    assert (whole, spelt(whole)) == (tally, spelt(tally))
