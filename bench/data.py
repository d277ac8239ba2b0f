"""Benchmark data: read from a path, or generated in the shape of the public sets."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tallybayes import Spec


@dataclass(frozen=True)
class Data:
    name: str
    frame: pd.DataFrame  # the label is last
    path: Path | None = None

    @property
    def label(self) -> str:
        return self.frame.columns[-1]

    @cached_property
    def features(self) -> pd.DataFrame:
        return self.frame.iloc[:, :-1]

    @cached_property
    def numeric(self) -> list[str]:
        return list(self.features.select_dtypes("number"))

    @cached_property
    def categorical(self) -> list[str]:
        return [name for name in self.features if name not in self.numeric]

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return self.frame.to_dict("records")

    def pairs(self, columns: list[str] | None = None) -> list[tuple[dict[str, Any], str]]:
        features = self.features if columns is None else self.frame[columns]
        return list(zip(features.to_dict("records"), self.frame[self.label], strict=True))

    def shuffled(self) -> "Data":
        return replace(self, frame=self.frame.sample(frac=1, random_state=0, ignore_index=True))

    def last_feature(self) -> "Data":
        return replace(self, frame=self.frame.iloc[:, -2:])

    def last_fifth(self) -> tuple["Data", "Data"]:
        """The rest, and the last fifth of the rows."""
        cut = len(self.frame) * 4 // 5
        return replace(self, frame=self.frame[:cut]), replace(self, frame=self.frame[cut:])

    def spec(self, words: Any = "categorical", **settings: Any) -> Spec:
        kinds = {name: "gaussian" if name in self.numeric else words for name in self.features}
        return Spec.of({"label": self.label, "features": kinds, **settings})

    def text_spec(self, **settings: Any) -> Spec:
        return self.spec({"kind": "text", "model": "multinomial", "alpha": 0.1}, **settings)


def read(path: Path, shuffle: bool = False) -> Data:
    frame = pd.read_csv(path, keep_default_na=False)
    frame = frame.astype({frame.columns[-1]: str})
    name = path.name.partition(".")[0]
    if shuffle:
        return Data(f"{name}, shuffled", frame.sample(frac=1, random_state=0, ignore_index=True))
    return Data(name, frame, path)


def census(rows: int = 48_842, copies: int = 1, classes: int = 2) -> Data:
    """Eight categorical and six numeric columns, `copies` times over."""
    random, columns = np.random.default_rng(0), {}
    y = random.integers(classes, size=rows)
    for n, values in enumerate([9, 16, 7, 15, 6, 5, 2, 42] * copies):
        codes = (random.geometric(0.3, rows) + y * random.integers(2, size=rows)) % values
        columns[f"category{n}"] = [f"value-{code}" for code in codes]
    for n, spread in enumerate([14, 100_000, 3, 700, 40, 12] * copies):
        columns[f"number{n}"] = (random.normal(3 + y / 3, 1) * spread).astype(int)
    return Data("generated table", pd.DataFrame({**columns, "label": [f"class {c}" for c in y]}))


def messages(
    rows: int = 5574, vocabulary: int = 9000, classes: int = 2, skew: float = 1, length: int = 16
) -> Data:
    """Short texts, with word frequencies that follow Zipf's law."""
    random = np.random.default_rng(0)
    weights = 1 / np.arange(1, vocabulary + 1) ** skew
    words = random.choice(vocabulary, (rows, length), p=weights / weights.sum())
    y = random.integers(classes, size=rows)
    words[:, :3] += 100 * y[:, None]  # each class has common words of its own
    texts = [" ".join(f"w{word}" for word in row) for row in words.tolist()]
    return Data("generated text", pd.DataFrame({"text": texts, "label": [f"class {c}" for c in y]}))


def drifting(rows: int = 10_000) -> Data:
    """A plane that parts two classes, and turns."""
    random = np.random.default_rng(0)
    x, angle = random.normal(size=(rows, 5)), np.linspace(0, 2 * np.pi, rows)
    side = x[:, 0] * np.cos(angle) + x[:, 1] * np.sin(angle) + random.normal(0, 0.2, rows)
    frame = pd.DataFrame(x.round(4), columns=list("abcde"))
    return Data("generated drift", frame.assign(label=np.where(side > 0, "up", "down")))
