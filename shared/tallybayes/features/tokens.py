"""From a text to its tokens, and from a column of texts to their keys.

The stored format covers these rules.
"""

import html
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import Any, Self

import numpy as np
import regex

from tallybayes import limits
from tallybayes.counts.keys import BASE, Keys, SpanKeys, key_of, owners, stable_sort
from tallybayes.counts.running import Items
from tallybayes.data.columns import Ints, Mask, ranges
from tallybayes.data.schema import ARRAYS, Field, RawColumn, Rejections
from tallybayes.errors import InputError
from tallybayes.spec import Spec
from tallybayes.values import fold, normalize, to_text

Text = str | tuple[str, ...]  # a clean value: a text, or ready tokens

GRAM = "|"  # marks a token as a run of characters
_GRAM_LENGTH = 4
_GRAM_CHARS = 500  # only so much of a text gives grams: further on, its words say enough

_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
# U+30FC and U+FF70, the long-vowel marks, belong to both kana and so to neither script.
_UNSPACED = r"[[\p{L}\p{Nl}]&&[\u30fc\uff70" + "".join(rf"\p{{{s}}}" for s in _SCRIPTS) + "]]"
_SPACED = rf"[[\p{{L}}\p{{N}}_]--{_UNSPACED}]"
_JOINED = rf"[\u200c\u200d]{_SPACED}"

# ASCII is named first only because it is far quicker to test.
_WORD = rf"(?:[a-z0-9]|{_SPACED})(?:[a-z0-9]++|{_SPACED}|\p{{M}}|{_JOINED})*+"
_UNSPACED_RUN = rf"(?:{_UNSPACED}\p{{M}}*+)++"

_RUN = regex.compile(rf"({_WORD})|({_UNSPACED_RUN})", regex.V1)
_EMOJI = r"\p{Regional_Indicator}{2}|\p{Extended_Pictographic}"  # a flag is two letters
_RUN_OR_EMOJI = regex.compile(rf"({_EMOJI}|{_WORD})|({_UNSPACED_RUN})", regex.V1)
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}+")
_CHARACTER = regex.compile(r"\P{M}\p{M}*")
# Over UTF-8 bytes: each ASCII character that parts words becomes a space.
_SEPARATORS = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256)))
# Only a text that closes a common element, or breaks a line, is HTML: `List<int>` is not.
_HTML = re.compile(r"</(?:html|body|div|p|a|span|font|td|table|li|b|h[1-6])\s*>|<br\s*/?>", re.I)
# What is never closed runs to the end of the text, so that no part is searched twice.
_MARKUP = re.compile(
    r"<(?:style\b.*?(?:</style\s*>|\Z)|script\b.*?(?:</script\s*>|\Z)|!--.*?(?:-->|\Z)"
    r"|a\s(?>[^<>]*?href\s*=[^:<>]{0,12}://([\w.-]+))[^<>]*+>"  # a link leaves its host
    r"|[/!?]?[a-z][\w:-]*+(?:[\s/][^<>]*+)?>)",
    re.I | re.S,
)
# JavaScript cuts a string between the halves of an emoji. Such a half arrives as itself in JSON,
# and as three escaped bytes otherwise. U+DC80 to U+DCFF alone stand for bytes that are not UTF-8.
_HALF_EMOJI = re.compile(
    "[\ud800-\udfff](?:(?<=\udced)[\udca0-\udcbf][\udc80-\udcbf]|(?<![\udc80-\udcff]))"
)


@dataclass(frozen=True)
class Tokenizer:
    """Case-folded words and their n-grams; unspaced scripts give characters and their pairs."""

    ngrams: int = 1
    normalized: bool = False  # text that looks the same is the same, and an emoji is a word
    grams: bool = False  # runs of characters are tokens too
    once: bool = False  # a token counts once, however often a text has it

    def tokens(self, text: Text) -> list[str]:
        words, tokens, start = self.split(text)
        tokens = [*_with_ngrams(words.split(), self.ngrams), *tokens]
        if max(map(len, tokens), default=0) > limits.VALUE_CHARS:
            tokens = [token for token in tokens if len(token) <= limits.VALUE_CHARS]
        tokens += grams(start) if start else ()
        return list(dict.fromkeys(tokens)) if self.once else tokens

    def split(self, text: Text) -> tuple[str, Sequence[str], str]:
        """The words that give n-grams, joined by spaces; other tokens; and what gives grams."""
        if not isinstance(text, str):
            return "", text, ""
        parted = text.encode(errors="surrogatepass").translate(_SEPARATORS)
        if text.isascii():
            words, is_spaced = b" ".join(parted.lower().split()).decode(), True
        else:
            words, is_spaced = self._join(parted.decode(errors="surrogatepass").split())
        start = words[:_GRAM_CHARS] if self.grams else ""
        return (words, (), start) if is_spaced else ("", self._unspaced_tokens(text), start)

    def _join(self, pieces: list[str]) -> tuple[str, bool]:
        """The spaced words, and whether there is no unspaced script beside them."""
        words, is_spaced = list[str](), True
        # The rules for Unicode are slow, so only the pieces that need them go through them.
        for is_ascii, group in groupby(pieces, str.isascii):
            text = " ".join(group)
            found = [text.lower()] if is_ascii else [word for word, _ in self._runs(text)]
            words += found
            is_spaced = is_spaced and all(found)
        return " ".join(filter(None, words)), is_spaced

    def _unspaced_tokens(self, text: str) -> list[str]:
        """All but the grams, of a text that has an unspaced script."""
        tokens, words = list[str](), list[str]()
        for word, unspaced in self._runs(text):
            if word:
                words.append(word)
                continue
            characters = _CHARACTER.findall(unspaced)
            tokens += _with_ngrams(words, self.ngrams) + characters
            tokens += map("".join, pairwise(characters))
            words = []
        return tokens + _with_ngrams(words, self.ngrams)

    def _runs(self, text: str) -> list[tuple[str, str]]:
        if self.normalized:
            return _RUN_OR_EMOJI.findall(_as_it_looks(text))
        return _RUN.findall(fold(text))


def without_markup(text: str) -> str:
    """What a reader of that HTML would see, and where its links lead. Other text stays as it is."""
    if "<" not in text or not _HTML.search(text):
        return text
    return html.unescape(" ".join(filter(None, _MARKUP.split(text)))) or " "


def tokenise(text: str, ngrams: int = 1, normalized: bool = False) -> list[str]:
    return Tokenizer(ngrams, normalized).tokens(text)


class _KeyedTokens:
    """What `Tokenizer.tokens` gives for many texts, as keys. No string is made for a token."""

    def __init__(self, tokenizer: Tokenizer, parts: Sequence[Any]) -> None:
        words, others, starts = zip(*parts, strict=True) if parts else ((), (), ())
        # Tokens are spans of one string, which holds all the words and then the other tokens.
        spaced = " ".join(["", *filter(None, words), ""])
        listed = list(chain.from_iterable(others))
        self._text, self._hidden = "".join([spaced, *listed]), GRAM if tokenizer.grams else ""
        keys = SpanKeys(self._text)

        spaces = (keys.points[: len(spaced)] == ord(" ")).nonzero()[0]
        lengths = _lengths(words)
        rows = _rows(np.diff(spaces.searchsorted((lengths + (lengths > 0)).cumsum()), prepend=0))
        ends = len(spaced) + (lengths := _lengths(listed)).cumsum()
        spans = [
            (spaces[:-1] + 1, spaces[1:], rows),
            (ends - lengths, ends, _rows(_lengths(others))),
        ]
        for n in range(1, tokenizer.ngrams):
            at = (rows[n:] == rows[:-n]).nonzero()[0]
            spans.append((spaces.take(at) + 1, spaces[n + 1 :].take(at), rows.take(at)))
        self._starts, self._ends, rows = map(np.concatenate, zip(*spans, strict=True))
        self._readable = len(spaces) - 1 + len(listed)  # so many spans come first
        if not (fits := self._ends - self._starts <= limits.VALUE_CHARS).all():
            self._starts, self._ends, rows = self._starts[fits], self._ends[fits], rows[fits]
            self._readable = int(fits[: self._readable].sum())

        gram_keys, gram_rows = _gram_keys(starts)
        self.items, self._examples = _grouped(
            np.concatenate([keys.of(self._starts, self._ends), gram_keys]),
            np.concatenate([rows, gram_rows]),
            tokenizer.once,
        )

    def spellings(self, known: Container[int]) -> dict[int, str]:
        """The words and ready tokens, but for those that are known."""
        at = (self._examples < self._readable).nonzero()[0]
        at = at[~np.fromiter(map(known.__contains__, self.items.keys.take(at).tolist()), bool)]
        spans, text = self._examples.take(at), self._text
        columns = self.items.keys.take(at), self._starts.take(spans), self._ends.take(spans)
        found = zip(*(column.tolist() for column in columns), strict=True)
        return {key: text[start:end] for key, start, end in found if text[start] != self._hidden}


def _gram_keys(texts: Sequence[str]) -> tuple[Keys, Ints]:
    """The keys of what `grams` gives for each of those texts, and their rows."""
    lengths = _lengths(texts) + 2
    sizes = np.maximum(lengths - _GRAM_LENGTH + 1, 0)
    windows = SpanKeys(f" {'  '.join(texts)} ").windows(_GRAM_LENGTH)
    keys = windows.take(ranges(lengths.cumsum() - lengths, sizes))
    keys *= np.uint64(BASE)
    keys += np.uint64(key_of(GRAM))
    return keys, _rows(sizes)


def _grouped(keys: Keys, rows: Ints, once: bool) -> tuple[Items, Ints]:
    """The tokens as items, and for each distinct key the position of a token that has it."""
    order, keys = stable_sort(keys)
    rows = rows.take(order)
    new_key = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=new_key[1:-1])
    if ((rows[1:] < rows[:-1]) & ~new_key[1:-1]).any():  # a ready token is another text's word
        again = stable_sort(new_key[:-1].cumsum() * (rows.max() + 1) + rows)[0]
        order, rows = order.take(again), rows.take(again)
    new_item = new_key.copy()
    new_item[1:-1] |= rows[1:] != rows[:-1]
    starts = new_item.nonzero()[0]
    bounds = new_key.take(starts).nonzero()[0]
    times = np.ones(len(starts) - 1, np.intp) if once else np.diff(starts)
    examples = starts.take(bounds[:-1])
    items = Items(keys.take(examples), bounds, owners(bounds), rows.take(starts[:-1]), times)
    return items, order.take(examples)


@dataclass(frozen=True, eq=False)
class Texts:
    """A column of texts. They are cut into tokens once, when those are first needed."""

    values: list[Any]
    tokenizer: Tokenizer

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return replace(parts[0], values=[value for part in parts for value in part.values])

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Ints) -> Self:
        return replace(self, values=list(map(self.values.__getitem__, rows.tolist())))

    def to_list(self) -> list[Any]:
        return self.values

    @cached_property
    def present(self) -> Mask:
        return np.array([value is not None for value in self.values], bool)

    @property
    def sizes(self) -> Ints:
        """By row: about how many characters it has."""
        return np.array([size_of(value or "") for value in self.values], np.intp)

    @property
    def items(self) -> Items:
        return self._keyed.items

    def spellings(self, known: Container[int]) -> dict[int, str]:
        return self._keyed.spellings(known)

    @cached_property
    def _keyed(self) -> _KeyedTokens:
        return _KeyedTokens(self.tokenizer, [self._split(value or ()) for value in self.values])

    def _split(self, value: Any) -> tuple[str, Sequence[str], str]:
        return self.tokenizer.split(value)


def size_of(text: Text) -> int:
    return len(text) if isinstance(text, str) else len(text) + sum(map(len, text))


class TextField(Field[Text, Texts]):
    def __init__(self, name: str, spec: Spec, tokenizer: Tokenizer, strip_markup: bool) -> None:
        super().__init__(name, spec)
        self.tokenizer, self._strip_markup = tokenizer, strip_markup

    def of(self, values: Iterable[Text | None]) -> Texts:
        return Texts(list(values), self.tokenizer)

    def column(self, raw: RawColumn, rejected: Rejections) -> Texts:
        texts = self._each_distinct(raw, rejected)
        sizes = texts.spread([size_of(text or "") for text in texts.values], 0)
        check_size(self, int(sizes.sum()))
        return self.of(texts.to_list())

    def _convert(self, raw: object) -> Text | None:
        if type(raw) is str and raw.isascii():
            text = raw.strip()
        elif isinstance(raw, ARRAYS):
            return tuple(filter(None, map(to_text, raw[: limits.TEXT_CHARS]))) or None
        else:
            if self.tokenizer.normalized and isinstance(raw, str | bytes):
                raw = raw.decode(errors="surrogateescape") if isinstance(raw, bytes) else raw
                raw = _HALF_EMOJI.sub(" ", raw)
            text = to_text(raw, limit=2**62).strip()
        if (
            len(self._missing) > 1
            and fold(text[: 2 * limits.VALUE_CHARS], self._case_sensitive) in self._missing
        ):
            return None
        return (without_markup(text) if self._strip_markup else text)[: limits.TEXT_CHARS] or None


def check_size(field: Field[Any, Any], characters: int) -> None:
    """A packed column can name one long value a great many times."""
    if characters > field.limits.characters:
        reason = f"over the limit of {field.limits.characters:,} characters at once"
        raise InputError(f"{field.name}: {reason}", "limit")


def grams(words: str) -> list[str]:
    """`"card"` gives `"| car"`, `"|card"` and `"|ard "`."""
    padded = f" {words} "
    return [GRAM + padded[at : at + _GRAM_LENGTH] for at in range(len(padded) - _GRAM_LENGTH + 1)]


def _lengths(items: Sequence[Any]) -> Ints:
    return np.fromiter(map(len, items), np.intp, len(items))


def _rows(sizes: Ints) -> Ints:
    return np.arange(len(sizes)).repeat(sizes)


def _as_it_looks(text: str) -> str:
    folded = normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
    # In Turkish, I is the capital of ı and İ that of i. Without knowing the language, all are i.
    return normalize("NFKC", folded.replace("i\u0307", "i").replace("ı", "i"))


def _with_ngrams(words: list[str], longest: int) -> list[str]:
    if longest == 1:
        return words
    if longest == 2:
        return [*words, *map(" ".join, pairwise(words))]
    return words + [
        " ".join(words[start : start + n])
        for n in range(2, longest + 1)
        for start in range(len(words) - n + 1)
    ]
