"""Whatever arrives gives rows or reasons, never a crash; and what is too large is refused."""

import json
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.data import COLOR, MIXED, T, mixed_rows
from support.rig import clean_run
from tallybayes.data.schema import Schema
from tallybayes.errors import InputError
from tallybayes.learning.classifier import Admission
from tallybayes.wire.dead_letters import DeadLetter
from tallybayes.wire.entries import Decoder, raw_columns

SPEC = MIXED.but(id_field="id", features={**MIXED.features, "a.b": "categorical"})
CLASSIFIER = clean_run(SPEC, mixed_rows(50))

WORDS = [
    *SPEC.features,
    "y",
    "id",
    "a",
    "b",
    "_columns",
    "values",
    "u8",
    "u16",
    "f64",
    "NA",
    "1e999",
]
names = st.sampled_from(WORDS) | st.text(st.characters(exclude_categories=[]), max_size=4)


def structures(scalars):
    return st.recursive(
        st.none() | st.booleans() | st.floats() | names | scalars,
        lambda inner: st.lists(inner, max_size=8) | st.dictionaries(names, inner, max_size=6),
        max_leaves=25,
    )


def pack(value):
    return msgpack.packb(value, unicode_errors="surrogatepass")


in_json = structures(st.integers() | st.just(10**400))
in_msgpack = structures(
    st.integers(-(2**63), 2**64 - 1) | st.binary(max_size=16) | st.just(msgpack.ExtType(1, b""))
)
frames = st.integers(0, 3).flatmap(
    lambda n: st.dictionaries(
        names,
        st.lists(in_msgpack, min_size=n, max_size=n)
        | st.fixed_dictionaries({"f64": st.binary(min_size=8 * n, max_size=8 * n)})
        | st.fixed_dictionaries(
            {"values": st.lists(in_msgpack, max_size=3), "u8": st.just(bytes(n))}
        ),
    )
)
field_names = st.sampled_from([*WORDS, "_json", "_msgpack", "_reply", "_op", "_explain"]).map(
    str.encode
)
entries = st.one_of(
    in_json.map(lambda value: [b"_json", json.dumps(value).encode()]),
    in_msgpack.map(lambda value: [b"_msgpack", pack(value)]),
    frames.map(lambda columns: [b"_msgpack", pack({"_columns": columns})]),
    st.lists(st.tuples(field_names | st.binary(), st.binary())).map(
        lambda pairs: [*sum(pairs, ())]
    ),
)


@pytest.mark.faults
@settings(max_examples=400)
@given(st.lists(entries, min_size=1, max_size=3), st.booleans())
def test_any_entry_gives_rows_or_reasons(entries, labelled):
    schema, decoder = Schema(SPEC, labelled=labelled), Decoder(SPEC)
    messages = [decoder.decode((b"1-0", fields)) for fields in entries]
    parsed = schema.clean(raw_columns(messages, schema))
    rows = [(m, at) for m in messages for at in range(len(m.rows))]
    assert len(parsed.batch) == len(rows)

    for place, (message, at) in enumerate(rows):
        if place in parsed.rejected:
            with pytest.raises(InputError):
                schema.parse_one(message.rows[at])
        else:
            clean = schema.parse_one(message.rows[at])
            for name, column in parsed.batch.features.items():
                value = clean.values.get(name)
                flat = None if value is None else schema.features[name].flatten(value)
                assert flat == column.to_list()[place]

    if labelled:
        usable = Admission(CLASSIFIER).screen(parsed)
        update = CLASSIFIER.test_then_tally(parsed.batch.where(usable))
        assert len(update.outcomes) + len(parsed.rejected) == len(rows)
    else:
        assert CLASSIFIER.predict(parsed.batch)[0].probabilities.sum() == pytest.approx(len(rows))
    letters = [DeadLetter.of(m, m.error) for m in messages if m.error]
    letters += [
        DeadLetter.of(rows[at][0], error, rows[at][1]) for at, error in parsed.rejected.items()
    ]
    assert all(letter.reason and "".join(letter.fields()).encode() for letter in letters)


OVER_LIMITS = {
    "bytes": ("b'_json', b' ' * (limits.ENTRY_BYTES + 1)", "bytes is over the limit"),
    "rows": ("b'_json', b'[' + b'{},' * 2_500_000 + b'{}]'", "rows in one entry is over the limit"),
    "maps": ("b'_msgpack', pack([[{}] * 1000] * 8000)", "arrays and objects"),
    "depth": ("b'_msgpack', b'\\x91' * 8_000_000", "nested too deeply"),
    "false length": (
        "b'_msgpack', b'\\xdd\\x00\\x70\\x00\\x00' * 500 + bytes(7_500_000)",
        "not valid",
    ),
    "repeated text": (
        "b'_msgpack', pack({'_columns': {'t': {'values': ['a ' * 49_000], 'u8': bytes(90_000)}}})",
        "characters at once",
    ),
}
UNDER_A_CAP = """
import resource
from msgpack import packb as pack
from tallybayes import InputError, Spec, limits
from tallybayes.data.schema import Schema
from tallybayes.wire.entries import Decoder, raw_columns

spec = Spec.of({{"label": "y", "features": {{"t": {{"kind": "text", "model": "multinomial"}}}}}})
entries = [{}]
resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20,) * 2)
for fields in entries:
    message = Decoder(spec).decode((b"1-0", fields))
    try:
        schema = Schema(spec, labelled=True)
        schema.clean(raw_columns([message], schema))
    except InputError as error:
        message.fail(error)
    print(message.error)
"""


@pytest.mark.faults
def test_input_over_a_limit_is_refused_under_a_memory_cap(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    script = UNDER_A_CAP.format(", ".join(f"[{fields}]" for fields, _ in OVER_LIMITS.values()))
    reasons = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    for (_, expected), reason in zip(OVER_LIMITS.values(), reasons, strict=True):
        assert expected in reason


def test_ticket_numbers_sent_as_labels_cannot_eat_the_memory(rig):
    rig = rig({**COLOR, "max_classes": 3})
    rig.learn(T, [["red", f"ticket {n}"] for n in range(50)], T)
    assert rig.status["classes"] == {"A": 6, "B": 2, "ticket 0": 1}
    assert len(rig.letters) == 49
    assert "max_classes" in rig.letters[0].reason


def test_dead_letters_are_capped_and_all_are_counted(real_rig):
    rig = real_rig(COLOR)
    rig.learn([["red", None]] * 10_050 + T)
    assert [rig.status[key] for key in ("events", "dead", "rejected")] == [4, 10_000, 10_050]


@pytest.mark.parametrize("token", ["", "a}b{c", "a b", "x" * 129])
def test_a_reply_token_names_only_its_own_key(rig, token):
    rig = rig(COLOR)
    entry = rig.add("requests", _reply=token, color="red")
    rig.drain(rig.predictor)
    ((_, (_, request, _, reply)),) = rig.call("XRANGE", "predictions", "-", "+")
    assert request == entry
    assert json.loads(reply)["error"].startswith("_reply: ")
