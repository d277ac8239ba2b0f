"""Text to tokens. The stored format's version covers these rules."""

from itertools import pairwise

import regex

from tallybayes import limits
from tallybayes.values import fold, normalize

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
_ASCII_WORDS = bytes(
    ord(c.lower()) if c.isascii() and (c.isalnum() or c == "_") else 32
    for c in map(chr, range(256))
)


def tokenise(text: str, ngrams: int = 1, normalized: bool = False) -> list[str]:
    """Case-folded words and their n-grams; unspaced scripts give characters and their pairs.

    Under the `normalized` rules, text that looks the same is the same, and an emoji is a word.
    """
    if text.isascii():
        tokens = _with_ngrams(ascii_words(text), ngrams)
    else:
        runs = _RUN_OR_EMOJI.findall(_as_it_looks(text)) if normalized else _RUN.findall(fold(text))
        tokens = _from_runs(runs, ngrams)
    return _within_limit(tokens, text)


def words_and_grams(text: str, ngrams: int) -> list[str]:
    """The distinct normalized tokens, and the character grams of the words joined by spaces."""
    if text.isascii():
        words = ascii_words(text)
        tokens = _with_ngrams(words, ngrams)
    else:
        runs = _RUN_OR_EMOJI.findall(_as_it_looks(text))
        words, tokens = [word for word, _ in runs if word], _from_runs(runs, ngrams)
    return list(dict.fromkeys(_within_limit(tokens, text) + grams(" ".join(words)[:_GRAM_CHARS])))


def grams(words: str) -> list[str]:
    """`"card"` gives `"| car"`, `"|card"` and `"|ard "`."""
    padded = f" {words} "
    return [GRAM + padded[at : at + _GRAM_LENGTH] for at in range(len(padded) - _GRAM_LENGTH + 1)]


def ascii_words(text: str) -> list[str]:
    return text.encode().translate(_ASCII_WORDS).decode().split()


def _as_it_looks(text: str) -> str:
    folded = normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
    # In Turkish, I is the capital of ı and İ that of i. Without knowing the language, all are i.
    return normalize("NFKC", folded.replace("i\u0307", "i").replace("ı", "i"))


def _within_limit(tokens: list[str], text: str) -> list[str]:
    growth = 1 if text.isascii() else 36  # at most, by normalising and by spaces between words
    if len(text) * growth > limits.VALUE_CHARS:
        return [token for token in tokens if len(token) <= limits.VALUE_CHARS]
    return tokens


def _from_runs(runs: list[tuple[str, str]], ngrams: int) -> list[str]:
    tokens: list[str] = []
    words: list[str] = []
    for word, unspaced in runs:
        if word:
            words.append(word)
            continue
        characters = _CHARACTER.findall(unspaced)
        tokens += _with_ngrams(words, ngrams) + characters + [*map("".join, pairwise(characters))]
        words = []
    return tokens + _with_ngrams(words, ngrams)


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
