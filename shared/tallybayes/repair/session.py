"""What the repairs share: the live model, the hold on its trainers, and commits under that hold."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tallybayes.errors import SpecError
from tallybayes.rows.records import Layout
from tallybayes.store.catalog import migrate
from tallybayes.store.commit import Commit
from tallybayes.store.database import Store, as_texts
from tallybayes.store.replica import Replica
from tallybayes.store.staging import PAGE_ROWS, IndexReader, holding, interrupted
from tallybayes.values import count_events

T = TypeVar("T")
Progress = Callable[[int], object]  # is told of each further number of rows

_COMMIT_CELLS = 100_000


def no_progress(rows: int) -> None:
    pass


@contextmanager
def in_bulk() -> Iterator[None]:
    """Rows are many small objects, and collecting at the usual rate would take half the time."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def by_class(layout: Layout, labels: Mapping[str, int], shown: dict[str, str]) -> Counter[str]:
    """Rows by the classes that their stored labels count for. `shown` gathers each one's name."""
    classes = Counter[str]()
    for label, rows in labels.items():
        if name := layout.rules.counted(label):
            classes[shown.setdefault(layout.spec.fold(name), name)] += rows
    return classes


class Repair:
    """It is checked when it is made, and changes nothing until it is run."""

    def __init__(self, store: Store, page_rows: int = PAGE_ROWS) -> None:
        self.live = migrate(store)
        self._store, self._layout, self._page_rows = store, Layout(self.live.spec), page_rows

    def _reader(self, index: str, after_us: int = 0) -> IndexReader:
        return IndexReader(self._store, index, self._page_rows, after_us)

    def _read_events(self) -> int:
        counts = as_texts(self._store.call("HGETALL", "classes"))
        return count_events({label: int(n) for label, n in counts.items()})

    @contextmanager
    def _on_hold(self) -> Iterator[None]:
        """The model is loaded first, so that learning pauses no longer than it must."""
        self._replica = Replica.load(self._store)
        with holding(self._store) as self._holder:
            self._follow()
            if self._replica.revision != self.live.revision:
                raise interrupted(self._store)
            yield

    def _follow(self) -> None:
        if not self._replica.catch_up():
            self._replica = Replica.load(self._store)

    def _commit(self, change: Commit) -> None:
        change.holder = self._holder
        verdict = self._store.link.run(change.command(self._store, self._replica))
        if verdict == b"classes":
            raise SpecError("a class that would come back is over the limit (max_classes)")
        if verdict != b"ok":
            raise interrupted(self._store)
        self._follow()

    def _commit_in_steps(
        self, items: Sequence[T], build: Callable[[Sequence[T]], Commit], step: int = 1
    ) -> int:
        """So that Redis is never held long. Takes and returns how many items to try at a time."""
        done = 0
        while some := items[done : done + step]:
            cells = (change := build(some)).cells + 1
            if cells <= 1.5 * _COMMIT_CELLS or len(some) == 1:
                self._commit(change)
                done += len(some)
            step = max(min(len(some) * _COMMIT_CELLS // cells, 8 * step, PAGE_ROWS), 1)
        return step
