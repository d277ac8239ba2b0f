"""A run of entries decoded at once gives just what they give one by one."""

import json
from itertools import chain

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.data import MIXED, mixed_rows
from tallybayes.data.schema import Schema
from tallybayes.wire.dead_letters import DeadLetter
from tallybayes.wire.entries import UniformDecoder, raw_columns

SPEC = MIXED.but(id_field="id", features={**MIXED.features, "a.b": "categorical"})
NAMES = [*SPEC.features, "y", "Y", "_label", "id", "a", "other", "_op", "_columns", 'quo"te', "é"]

FORMS = {
    "json": lambda row: [b"_json", json.dumps(row).encode()],
    "msgpack": lambda row: [b"_msgpack", msgpack.packb(row, unicode_errors="surrogatepass")],
    "plain": lambda row: [
        str(item).encode(errors="surrogatepass") for item in chain.from_iterable(row.items())
    ],
}

single = (
    st.sampled_from([None, True, False, "", "NA", " Red ", "1.0", "forget", -0.0, 2**63, 1e200])
    | st.integers(-1000, 1000)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5)
)
odd = st.sampled_from([[], ["x"], {"b": "x"}, "\ud800", float("nan"), float("inf")])
odd_fields = st.sampled_from(
    [None, [b"_json", b"{}{}"], [b"_json", b"[]"], [b"_json", b'{"y":1e999}'], [b"y", b"A"] * 2]
)


@st.composite
def runs(draw):
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=6, unique=True))
    form = FORMS[draw(st.sampled_from(list(FORMS)))]
    row = st.fixed_dictionaries(dict.fromkeys(names, single))
    fields = list(map(form, draw(st.lists(row, min_size=1, max_size=4)) * 16))
    other = st.dictionaries(st.sampled_from(NAMES), single | odd, max_size=3).map(form)
    for stranger in draw(st.lists(other | odd_fields, max_size=1)):
        fields.insert(draw(st.integers(0, 2)), stranger)
    return [(b"1-%d" % at, entry) for at, entry in enumerate(fields)]


def outcome(messages, schema):
    batch, rejected = schema.clean(raw_columns(messages, schema))
    rows = zip(
        zip(*(column.to_list() for column in batch.features.values()), strict=True),
        batch.labels.to_list(),
        batch.ids.to_list(),
        [sorted(names or ()) for names in batch.unknown.to_list()],
        strict=True,
    )
    letters = [DeadLetter.of(messages[at], error, 0) for at, error in sorted(rejected.items())]
    forms = [(m.id, m.size, m.shape, m.msgpack, m.op, m.error) for m in messages]
    return [row for at, row in enumerate(rows) if at not in rejected], letters, forms


@settings(max_examples=300)
@given(runs(), runs(), st.booleans())
def test_both_ways_give_the_same_batch(earlier, entries, requests):
    decoder, schema = UniformDecoder(SPEC, requests), Schema(SPEC, labelled=not requests)
    decoder.decode_run(earlier)  # whose decoder is tried first
    if messages := decoder.decode_run(entries):
        one_by_one = list(map(decoder.decode, entries))
        assert outcome(messages, schema) == outcome(one_by_one, schema)
        mixed = [*one_by_one[:1], *messages[1:]]
        assert outcome(mixed, schema) == outcome(one_by_one, schema)


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_events_take_the_shorter_way(form):
    names = [*MIXED.features, "y", "sent_at"]
    rows = [{name: row.get(name, 1) for name in names} for row in mixed_rows(20)]
    if form != "plain":
        del rows[0][names[0]], rows[5][names[1]]
    entries = [(b"1-1", FORMS[form](row)) for row in rows]
    assert len(UniformDecoder(MIXED).decode_run(entries)) == 20


@pytest.mark.parametrize("form", ["json", "msgpack"])
def test_long_runs_whose_values_change_give_the_same_batch(form):
    decoder, schema = UniformDecoder(SPEC), Schema(SPEC, labelled=True)
    strangers = [None, True, 1, 1.5, "", "new", " Red "]
    for turn in range(4):
        rows = [{"a.b": f"v{turn}-{n % 3}", "id": f"i{n}", "y": "AB"[n % 2]} for n in range(1500)]
        rows += [{"a.b": value, "id": value, "y": value} for value in strangers]
        entries = [(b"1-%d" % at, FORMS[form](row)) for at, row in enumerate(rows)]
        one_by_one = list(map(decoder.decode, entries))
        assert outcome(decoder.decode_run(entries), schema) == outcome(one_by_one, schema)
