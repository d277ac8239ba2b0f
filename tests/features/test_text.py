"""The weighted model, and the token rules for real messages."""

import json
import math
import operator
import random
import string
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.rig import as_spec, assert_same_counters, clean_run, spelt
from tallybayes import InputError, Model
from tallybayes.counts.keys import key_of
from tallybayes.counts.running import Timeline
from tallybayes.features.tokens import Texts, Tokenizer, tokenise, without_markup

WEIGHTED = {"kind": "text", "model": "weighted"}
NORMALIZED = [
    WEIGHTED,
    *(
        {"kind": "text", "model": m, "normalize": True}
        for m in ("multinomial", "bernoulli", "complement")
    ),
]
TICKETS = [
    ("my card was charged twice", "billing"),
    ("please refund my invoice", "billing"),
    ("my app crashes at start", "support"),
    ("please help, the app is frozen", "support"),
    ("my parcel is late", "shipping"),
]


def words_and_grams(text, ngrams):
    return Tokenizer(ngrams, normalized=True, grams=True, once=True).tokens(text)


def trained(feature, rows, **settings):
    model = Model(as_spec({"features": {"text": feature}, **settings}))
    model.learn_many(rows)
    return model


def test_the_tokens_are_words_pairs_and_grams_each_once():
    grams = ["| go ", "|go g", "|o go"]
    assert words_and_grams("Go, go!", 2) == ["go", "go go", *grams]
    assert sum(t[0] == "|" for t in words_and_grams(" ".join(map(str, range(9000))), 2)) < 500


@given(st.text(st.characters(max_codepoint=127)))
def test_the_rules_agree_on_ascii(text):
    assert tokenise(text + " é", 2, normalized=True) == tokenise(text + " é", 2)
    assert words_and_grams(text + "\u200b", 2) == words_and_grams(text, 2)


PIECES = st.sampled_from(
    ["go", "Go go", " ", "é", "免费", "👍", "x" * 495, "y" * 1001, "a b", "\0"]
)
TEXTS = st.text() | st.text("aB_ 1.\x1c\t") | st.lists(PIECES).map(" ".join)


@given(
    st.lists(st.none() | TEXTS | st.lists(st.sampled_from(["go", "go go", "|x", "b"])).map(tuple)),
    st.builds(Tokenizer, st.integers(1, 3), st.booleans(), st.booleans(), st.booleans()),
)
def test_a_column_has_the_keys_of_each_texts_tokens(texts, tokenizer):
    items = (column := Texts(texts, tokenizer)).items
    keys = items.keys.repeat(np.diff(items.bounds)).tolist()
    found = list(zip(keys, items.rows.tolist(), items.times.tolist(), strict=True))
    each = Counter(
        (key_of(t), row) for row, x in enumerate(texts) for t in tokenizer.tokens(x or ())
    )
    assert found == sorted((*item, n) for item, n in each.items())
    assert all(key_of(word) == key for key, word in column.spellings(()).items())


def test_a_text_past_the_limit_is_cut():
    model = trained(WEIGHTED, [("first" + " filler" * 20_000 + " last", "long"), ("hi", "short")])
    assert [model.predict([word]).status for word in ("first", "last")] == ["ok", "inconclusive"]


def test_a_long_bernoulli_text_on_many_classes_needs_little_memory():
    rows = [(" ".join(f"w{20 * n + m}" for m in range(20)), f"C{n}") for n in range(700)]
    model, text = (
        trained({"kind": "text", "model": "bernoulli"}, rows),
        " ".join(t for t, _ in rows),
    )
    tracemalloc.start()
    assert len(model.predict_many([[text]])) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 14_000 * 700  # a byte for each token and class


def documented_term(rows, text, strict=False, damp=lambda n: n):
    counts = {label: Counter() for _, label in rows}
    for learned, label in rows:
        counts[label].update(words_and_grams(learned, 2))
    counts = {c: Counter({t: damp(n) for t, n in bag.items()}) for c, bag in counts.items()}
    totals, vocabulary = {c: n.total() for c, n in counts.items()}, set().union(*counts.values())
    weights, alpha = {}, 0.5 / math.sqrt(len(counts))
    for token in vocabulary.intersection(words_and_grams(text, 2)):
        p = [counts[c][token] / totals[c] + 0.3 / sum(totals.values()) for c in counts]
        entropy = -sum(x / sum(p) * math.log(x / sum(p)) for x in p)
        w, mean = 1 - entropy / math.log(len(p)), sum(p) / len(p) / (0.3 / sum(totals.values()))
        weights[token] = (w * mean / (mean + 20)) ** 3 if strict else w
    return {
        c: sum(
            w * math.log((counts[c][token] + alpha) / (totals[c] + alpha * len(vocabulary)))
            for token, w in weights.items()
        )
        / math.sqrt(max(sum(weights.values()), 1))
        for c in counts
    }


def test_the_score_without_damping_is_the_documented_formula():
    answer = trained(WEIGHTED | {"damping": False}, TICKETS).predict(["my app was"], explain=True)
    expected = documented_term(TICKETS, "my app was")
    assert answer.explanation["features"]["text"] == pytest.approx(expected)


def damp(n):
    return n if n <= 30 else 30 * (1 + math.log(n / 30))


def test_the_score_with_damping_is_the_documented_formula():
    rows, text = TICKETS + TICKETS[:1] * 60, "my app was charged"
    model = clean_run({"features": {"text": WEIGHTED}}, rows)
    terms, _ = model.features["text"].score_one(text, model.classes)
    for found, strict in zip(terms, [False, True], strict=True):
        expected = documented_term(rows, text, strict, damp)
        assert dict(zip(model.classes, found, strict=True)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("more_classes", [0, 6])
def test_a_row_of_a_batch_meets_the_documented_formula(more_classes):
    """Few classes are scored densely and many sparsely, and only small counts are tabulated."""
    rows = TICKETS + [(f"my app {n}", f"team {n}") for n in range(more_classes)]
    rows += TICKETS[:1] * 4200 + TICKETS[2:3] * 50
    model, text = clean_run({"features": {"text": WEIGHTED}}, rows[:4000]), "my app was charged"
    texts, labels = zip(*rows[4000:], (text, "billing"), strict=True)
    timeline = Timeline(model.classes, np.array([*map(model.classes.index, labels)]))
    feature = model.features["text"]
    terms = feature.score(feature.column_of(texts), timeline).terms[:, :, -1]
    for found, strict in zip(terms, [False, True], strict=True):
        expected = documented_term(rows, text, strict, damp)
        assert dict(zip(model.classes, found, strict=True)) == pytest.approx(expected, rel=1e-5)


def prose(chance, label, words=8):
    """Common words, and two that tell the class."""
    picks = [chance.randrange(300) for _ in range(words)]
    picks += [f"{label}{chance.randrange(20)}" for _ in range(2)]
    return " ".join("".join(random.Random(n).choices(string.ascii_lowercase, k=6)) for n in picks)


def held_out_accuracy(feature, rows, wrap=lambda text: text):
    chance = random.Random(1)
    labels = [chance.choice(["ant", "bee", "cow"]) for _ in range(200)]
    answers = trained(feature, rows).predict_many([[wrap(prose(chance, y))] for y in labels])
    return sum(map(operator.eq, answers, labels)) / len(labels)


def test_a_flood_of_one_notice_does_not_drown_its_class():
    chance = random.Random(0)
    rows = [(prose(chance, y), y) for y in ["ant", "bee", "cow"] * 80]
    rows += [(" ".join(f"notice{n}" for n in range(30)), "ant")] * 1500
    chance.shuffle(rows)
    assert held_out_accuracy(WEIGHTED, rows) > 0.97
    assert held_out_accuracy(WEIGHTED | {"damping": False}, rows) < 0.9


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("<style>p { color: red }</style><P class='x'>Hello&nbsp;you</P>", "hello you"),
        ("<div>a<!-- <b>no</b> --><script>x < y</script>b</div>", "a b"),
        ('see <a\nHREF="https://shop.example/x?y=1">this</a>', "see shop example this"),
        ("one<br>two<style>never closed", "one two"),
        ("List<int> a<b, Ann <ann@example.com>", "list int a b ann ann example com"),
        ("<p>from <ann@example.com> if a < b</p>", "from ann example com if a b"),
    ],
)
def test_markup_is_not_counted(written, seen):
    model = clean_run({"features": {"text": WEIGHTED}}, [(written, "A")])
    assert_same_counters(model, clean_run(model.spec, [(seen, "A")]))


@pytest.mark.parametrize("piece", ["<a href=://", "<style", "<!--", "<a ", "<b", "&#"])
def test_broken_markup_of_any_length_is_read(piece):
    """A pattern that searched any part twice would take hours."""
    assert without_markup("<br>" + piece * 300_000)


def test_a_mail_with_no_visible_word_is_still_learned():
    assert clean_run({"features": {"text": WEIGHTED}}, [("<p><img src=x></p>", "A")]).events == 1


def test_explanations_and_inspect_show_whole_words():
    answer = trained(WEIGHTED, TICKETS).predict(["my refunding"], explain=True)
    tokens = answer.explanation["tokens"]["text"]
    assert (answer.label, list(tokens)) == ("billing", ["refunding", "my"])
    assert max(tokens["refunding"], key=tokens["refunding"].get) == "billing"
    found = clean_run({"features": {"text": WEIGHTED}}, TICKETS).describe(1000)["features"]["text"]
    shown = {item["value"] for item in found["values"] + found["telling"]}
    assert shown == {token for text, _ in TICKETS for token in tokenise(text)}


def test_it_is_pruned():
    model = clean_run({"features": {"text": WEIGHTED | {"max_values": 50}}}, TICKETS)
    assert 0 < len({value for _, value, _ in spelt(model.dump())}) <= 50


@pytest.mark.parametrize("feature", NORMALIZED, ids=lambda feature: feature["model"])
class TestRealMessages:
    def test_emoji_are_words(self, feature):
        model = trained(feature, [("👍", "good"), ("👎", "bad"), ("🇩🇪", "de"), ("🇪🇸", "es")])
        answers = [model.predict([text]) for text in ("ok 👎", "👍🏽👍️", "hola🇪🇸")]
        assert [(a.status, a.label) for a in answers] == [("ok", c) for c in ("bad", "good", "es")]

    @pytest.mark.parametrize("text", ["İndirim", "KAZANDINIZ"])
    def test_turkish_capitals_fold(self, feature, text):
        model = trained(feature, [("indirim kazandınız", "spam"), ("toplantı", "ham")])
        assert (model.predict([text]).status, model.predict([text]).label) == ("ok", "spam")

    @pytest.mark.parametrize("text", ["pri\u200bze", "pri\u00adze", "ＰＲＩＺＥ", "𝐏𝐫𝐢𝐳𝐞"])
    def test_a_word_cannot_hide(self, feature, text):
        model = trained(feature, [("prize", "spam"), ("meeting", "ham")])
        assert model.predict([text]) == model.predict(["prize"])
        assert model.predict([text]).label == "spam"

    def test_half_an_emoji_costs_no_words(self, feature, real_rig):
        rig, cut = real_rig({"features": {"text": feature}}), "charged again \ud83d"
        rig.add("events", _json=json.dumps({"text": cut, "y": "A"}))
        rig.add("events", text=cut.encode(errors="surrogatepass"), y="A")
        rig.client.learn({"text": cut}, "A")
        rig.add("events", text="café".encode("latin-1"), y="A")
        rig.drain()
        rig.assert_holds([("charged again", "A")] * 3)
        assert [letter.reason for letter in rig.letters] == ["text: the value is not UTF-8"]


def test_a_spec_without_normalize_keeps_its_tokens():
    model = trained(
        {"kind": "text", "model": "multinomial", "normalize": False},
        [("prize 👍", "spam"), ("meeting", "ham")],
    )
    assert {model.predict([t]).status for t in ("👍", "pri\u200bze", "ＰＲＩＺＥ")} == {
        "inconclusive"
    }
    with pytest.raises(InputError, match="not UTF-8"):
        model.learn_one(["cut \ud83d"], "ham")
