"""What the repairs share: the live model with its trainers held, and ways to count its rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from tallybayes.errors import SpecError
from tallybayes.spec import Spec
from tallybayes.spec.changes import label_rules
from tallybayes.store.commit import Commit
from tallybayes.store.database import Meta, Store, as_texts
from tallybayes.store.replica import Replica
from tallybayes.store.staging import PAGE_ROWS, Replaced, holding, interrupted
from tallybayes.values import count_events

T = TypeVar("T")
Progress = Callable[[int], object]  # is told of each further number of rows

_COMMIT_CELLS = 100_000


def no_progress(rows: int) -> None:
    pass


def read_events(store: Store) -> int:
    counts = as_texts(store.link.call("HGETALL", store.key("classes")))
    return count_events({label: int(n) for label, n in counts.items()})


def by_class(spec: Spec, labels: Mapping[str, int], shown: dict[str, str]) -> Counter[str]:
    """Rows by the classes that their stored labels count for. `shown` gathers each one's name."""
    classes, counted = Counter[str](), label_rules(spec).counted
    for label, rows in labels.items():
        if name := counted(label):
            classes[shown.setdefault(spec.fold(name), name)] += rows
    return classes


@dataclass
class ModelOnHold:
    store: Store
    replica: Replica
    holder: str

    @property
    def replaced(self) -> Replaced:
        return Replaced(self.replica.revision, self.holder, self.replica.head)

    def commit(self, change: Commit) -> None:
        change.holder = self.holder
        verdict = self.store.link.run(change.command(self.store, self.replica))
        if verdict == b"classes":
            raise SpecError("a class that would come back is over the limit (max_classes)")
        if verdict != b"ok":
            raise interrupted(self.store)
        if not self.replica.catch_up():
            self.replica = Replica.load(self.store)

    def commit_in_steps(self, items: list[T], build: Callable[[list[T]], Commit], step: int) -> int:
        """So that Redis is never held long. Takes and returns how many items to try at a time."""
        while some := items[:step]:
            cells = (change := build(some)).cells + 1
            if cells <= 1.5 * _COMMIT_CELLS or len(some) == 1:
                self.commit(change)
                items = items[len(some) :]
            step = max(min(len(some) * _COMMIT_CELLS // cells, 8 * step, PAGE_ROWS), 1)
        return step


@contextmanager
def on_hold(store: Store, planned_on: Meta) -> Iterator[ModelOnHold]:
    """The model is loaded first, so that learning pauses no longer than it must."""
    replica = Replica.load(store)
    with holding(store) as holder:
        if not replica.catch_up():
            replica = Replica.load(store)
        if replica.revision != planned_on.revision:
            raise interrupted(store)
        yield ModelOnHold(store, replica, holder)
