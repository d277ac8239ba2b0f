"""A text, or an array of ready tokens, to a bag of tokens."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tallybayes import limits
from tallybayes.data.columns import Bags
from tallybayes.data.parsers import ARRAYS, Field, RawColumn, Rejections
from tallybayes.errors import InputError
from tallybayes.features.tokens import ascii_words, tokenise, words_and_grams
from tallybayes.spec import Spec
from tallybayes.values import fold, to_text

# JavaScript cuts a string between the halves of an emoji. Such a half arrives as itself in JSON,
# and as three escaped bytes otherwise. U+DC80 to U+DCFF alone stand for bytes that are not UTF-8.
_HALF_EMOJI = re.compile("\udced[\udca0-\udcbf][\udc80-\udcbf]|[\ud800-\udc7f\udd00-\udfff]")
_TOKENS_PER_CHAR = 12  # at most, where one sign is normalized to six kana


class TextField(Field[list[str], Bags]):
    of = Bags.of

    def __init__(self, name: str, spec: Spec, ngrams: int, normalized: bool) -> None:
        super().__init__(name, spec)
        self._ngrams, self._normalized = ngrams, normalized

    def text(self, raw: object) -> str | None:
        """A single value as text, unless it counts as missing."""
        if self._normalized and isinstance(raw, str | bytes) and not raw.isascii():
            raw = raw.decode(errors="surrogateescape") if isinstance(raw, bytes) else raw
            raw = _HALF_EMOJI.sub(" ", raw)
        text = to_text(raw, limits.TEXT_CHARS).strip()
        if len(self._missing) > 1 and fold(text, self._case_sensitive) in self._missing:
            return None
        return text or None

    def _convert(self, raw: object) -> list[str] | None:
        if isinstance(raw, ARRAYS):
            return ready_tokens(raw) or None
        text = self.text(raw)
        return None if text is None else tokenise(text, self._ngrams, self._normalized)

    def flatten(self, value: list[str]) -> tuple[str, ...]:
        return tuple(sorted(value))

    def column(self, raw: RawColumn, rejected: Rejections) -> Bags:
        bags = self._short_texts(raw) if isinstance(raw, list) else None
        return bags or Bags.of(
            self._each_distinct(raw, rejected, TokenBudget(self).spend).to_list()
        )

    def _short_texts(self, raw: list[Any]) -> Bags | None:
        """Read a column in one step, if it gives single words and no value needs a closer look."""
        if self._ngrams > 1 or len(self._missing) > 1 or {*map(type, raw)} != {str}:
            return None
        lengths = list(map(len, raw))
        if max(lengths) > limits.VALUE_CHARS or sum(lengths) * _TOKENS_PER_CHAR > self.limits.items:
            return None
        with suppress(InputError):
            return Bags.of([(t.isascii() and ascii_words(t)) or self.value(t) for t in raw])
        return None


class WeightedTextField(TextField):
    """Each token counts once, however often the text has it."""

    def __init__(self, name: str, spec: Spec, ngrams: int) -> None:
        super().__init__(name, spec, max(ngrams, 2), normalized=True)

    def tokens(self, text: str) -> list[str]:
        return words_and_grams(text, self._ngrams)

    def _convert(self, raw: object) -> list[str] | None:
        if isinstance(raw, ARRAYS):
            return list(dict.fromkeys(ready_tokens(raw))) or None
        text = self.text(raw)
        return None if text is None else self.tokens(text)


class TokenBudget:
    """Gives up on a column as soon as its tokens pass the field's limit."""

    def __init__(self, field: Field[Any, Any]) -> None:
        self._name, self._limits = field.name, field.limits
        self._items = 0

    def spend(self, bag: Sequence[str], rows: int, beside: int = 0) -> None:
        # A packed column can name one long text a great many times.
        self._items += (len(bag) + beside) * rows
        if self._items > self._limits.items:
            reason = f"over the limit of {self._limits.items:,} tokens at once"
            raise InputError(f"{self._name}: {reason}", "limit")


def ready_tokens(array: Any) -> list[str]:
    if len(array) > limits.TEXT_CHARS:
        raise InputError(f"over the limit of {limits.TEXT_CHARS:,} tokens", "limit")
    return [token for token in map(to_text, array) if token]
