"""The parents of a role's models: one replica of each, however many children it has.

A parent is only read, so its keys may lie in another slot and a read-only ACL will do.
"""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from tallybayes.errors import SpecError, TallybayesError, Unavailable
from tallybayes.learning.parent import Parent, check_parent
from tallybayes.spec import Spec
from tallybayes.store.database import Store
from tallybayes.store.replica import Freshness, Replica
from tallybayes.store.streams import parent_problem
from tallybayes_worker.runtime.faults import describe, log
from tallybayes_worker.runtime.settings import Tuning

_NOTE_S = 60  # for which `status` shows that a worker could not read the parent


class ParentLoading(Exception):
    """The child's turn must wait for it."""


@dataclass
class ParentReplica:
    """While it is loaded again, or its server is away, the last replica stands in."""

    store: Store
    replica: Replica | None = None
    error: str = ""  # why it cannot be read, where `status` would not find that by itself
    look_at: float = 0.0
    loading: Iterator[None] | None = None

    def refresh(self, tuning: Tuning) -> None:
        """If it is due, follow the log or load, for one slice of time. It never fails a child."""
        if (now := tuning.clock()) < self.look_at:
            return
        try:
            self.loading = self.loading or self._update()
            if any(tuning.clock() > now + tuning.load_slice_s for _ in self.loading):
                return
            self.error, self.look_at = "", now + tuning.maintenance_s / 10
        except Exception as error:
            if (reason := describe(error)) != self.error:
                log.warning("the parent %s cannot be read: %s", self.store.model, reason)
            self.replica = self.replica if isinstance(error, Unavailable) else None
            self.error, self.look_at = reason, tuning.clock() + 2 * tuning.first_pause_s
        self.loading = None

    def _update(self) -> Iterator[None]:
        if parent_problem(self.store):
            self.replica = None
            return
        while self.replica:
            found = self.replica.follow(*self.store.link.pipeline(self.replica.poll()))
            if found is Freshness.CURRENT:
                return
            if found is Freshness.BROKEN:
                break
            yield
        replica = Replica(self.store)
        yield from replica.loading()
        self.replica = replica


@dataclass
class Parents:
    tuning: Tuning
    replicas: dict[str, ParentReplica] = field(default_factory=dict)
    _noted_at: dict[str, float] = field(default_factory=dict)  # by child

    def refresh(self) -> bool:
        """Keep up between the children's turns. Returns whether there is more to do at once."""
        for parent in self.replicas.values():
            parent.refresh(self.tuning)
        return any(parent.loading for parent in self.replicas.values())

    def of(self, child: Store, spec: Spec) -> tuple[Parent | None, object]:
        """The parent, unless the child must answer alone; and a value that changes with it.

        The parent is good until the next `refresh`: an idle child must not keep an old one alive.
        """
        assert spec.parent
        if not (parent := self.replicas.get(spec.parent)):
            parent = self.replicas[spec.parent] = ParentReplica(Store(child.database, spec.parent))
        parent.refresh(self.tuning)
        problem = parent.error
        if replica := parent.replica:
            try:
                check_parent(spec, replica.classifier.spec)
            except SpecError as error:  # it was replaced by an import
                problem = str(error)
            else:
                self._note(child, "")
                found = weakref.proxy(replica.classifier.as_parent)
                return found, (weakref.ref(replica), replica.revision, found.classes)
        elif parent.loading and not problem:
            raise ParentLoading
        self._note(child, problem)
        return None, None

    def _note(self, child: Store, problem: str) -> None:
        if problem and (now := self.tuning.clock()) >= self._noted_at.get(child.model, 0):
            self._noted_at[child.model] = now + _NOTE_S / 4
            with suppress(TallybayesError):
                child.call("SET", "alone", problem, "EX", _NOTE_S)
        elif not problem and self._noted_at.pop(child.model, 0):
            child.call("UNLINK", "alone")
