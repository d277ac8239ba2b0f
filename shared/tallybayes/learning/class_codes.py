"""The number that stands for a class wherever a record has a fixed width.

Windows, adaptive mode's recent rows and its served scores all go through here. A class's code is
the CRC32 of its folded name. If another class has that already, it takes the next free number,
and a parameter cell records the exception, so that no code changes when more classes come.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tallybayes.data.columns import MISSING, Ints

CODES = "codes"  # the parameter cell
NO_CLASS = 0  # the code of the answer of a model that had no class

_CODE_SPACE = 2**32


class ClassCodes(Mapping[str, int]):
    """Codes by folded class name. `cell` is what the parameters hold under CODES.

    Of two classes that want one code, the first given gets it. `aliases` map former names to
    present ones: a record that was written under a former name is read as the present class.
    """

    def __init__(
        self, classes: Iterable[str], cell: str = "", aliases: Mapping[str, str] | None = None
    ) -> None:
        self._aliases = aliases or {}
        self._classes = dict.fromkeys(classes)
        self._exceptions: dict[str, int] = json.loads(cell or "{}")
        self._codes: dict[str, int] = {}
        taken = {NO_CLASS, *self._exceptions.values()}
        for label in {**self._aliases, **self._classes}:
            self._codes[label] = self._assign(label, taken)
        self.cell = json.dumps(self._exceptions) if self._exceptions else ""
        self.names = sorted(self._classes)
        self.by_position = np.array([*map(self._codes.get, self.names), NO_CLASS], np.intp)

        self.positions = {label: at for at, label in enumerate(self.names)}
        known = sorted(
            (code, self.positions.get(self._aliases.get(label, label), MISSING))
            for label, code in self._codes.items()
        )
        self._sorted, self._positions = np.array([*known, (_CODE_SPACE, MISSING)], np.intp).T.copy()

    def __getitem__(self, label: str) -> int:
        return self._codes[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def including(self, labels: Iterable[str], cell: str | None = None) -> "ClassCodes":
        """These codes, and more for the classes that are new. `cell` is a later value of it."""
        new = sorted({label for label in labels if label not in self._classes})
        if not new and not cell:
            return self
        return ClassCodes([*self._classes, *new], cell or self.cell, self._aliases)

    def find(self, codes: Ints) -> Ints:
        """Each code's position in `names`, or MISSING."""
        at = np.searchsorted(self._sorted, codes)
        return np.where(self._sorted.take(at) == codes, self._positions.take(at), MISSING)

    def _assign(self, label: str, taken: set[int]) -> int:
        if self._exceptions and (digest := _digest(label)) in self._exceptions:
            return self._exceptions[digest]
        code = usual = zlib.crc32(label.encode())
        while code in taken:
            code = (code + 1) % _CODE_SPACE
        if code != usual:
            self._exceptions[_digest(label)] = code
        taken.add(code)
        return code


def _digest(label: str) -> str:
    """The cell outlives a class that is forgotten, so it must not hold the name."""
    return hashlib.blake2b(label.encode(), digest_size=16).hexdigest()
