"""The parents of a role's models: one replica of each, however many children it has.

A parent is only read, so its keys may lie in another slot and a read-only ACL will do.
"""

import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress

from tallybayes.errors import SpecError, TallybayesError, Unavailable
from tallybayes.learning.parent import Parent, check_parent
from tallybayes.spec import Spec
from tallybayes.store.database import Database, Store
from tallybayes.store.replica import Freshness, Replica
from tallybayes.store.streams import parent_problem
from tallybayes_worker.runtime.faults import log, where_raised
from tallybayes_worker.runtime.settings import Clock, Tuning

_NOTE_S = 60  # for which `status` shows that a worker could not read the parent


class ParentLoading(Exception):
    """The child's turn must wait for it."""


class ParentReplica:
    """While it is loaded again, or its server is away, the last replica stands in."""

    def __init__(self, store: Store, tuning: Tuning, clock: Clock) -> None:
        self.replica: Replica | None = None
        self.error = ""  # why it cannot be read, where `status` would not find that by itself
        self.look_at = 0.0
        self._store, self._tuning, self._clock = store, tuning, clock
        self._loading: Iterator[None] | None = None

    @property
    def is_loading(self) -> bool:
        return self._loading is not None

    def refresh(self) -> None:
        """If it is due, follow the log or load, for one slice of time. It never fails a child."""
        tuning, now = self._tuning, self._clock.now()
        if now < self.look_at:
            return
        try:
            self._loading = self._loading or self._update()
            for _ in self._loading:
                if self._clock.now() > now + tuning.load_slice_s:
                    return
            self.error, self.look_at = "", now + tuning.maintenance_s / 10
        except Exception as error:
            reason = str(error) if isinstance(error, TallybayesError) else where_raised(error)
            if reason != self.error:
                log.warning("the parent %s cannot be read: %s", self._store.model, reason)
            self.replica = self.replica if isinstance(error, Unavailable) else None
            self.error, self.look_at = reason, self._clock.now() + 2 * tuning.first_pause_s
        self._loading = None

    def _update(self) -> Iterator[None]:
        if parent_problem(self._store):
            self.replica = None
            return
        while self.replica:
            found = self.replica.follow(*self._store.link.pipeline(self.replica.poll()))
            if found is Freshness.CURRENT:
                return
            if found is Freshness.BROKEN:
                break
            yield
        replica = Replica(self._store)
        yield from replica.loading()
        self.replica = replica


class Parents:
    def __init__(self, database: Database, tuning: Tuning, clock: Clock) -> None:
        self.replicas: dict[str, ParentReplica] = {}
        self._database, self._tuning, self._clock = database, tuning, clock
        self._noted_at: dict[str, float] = {}  # by child

    def refresh(self) -> bool:
        """Keep up between the children's turns. Returns whether there is more to do at once."""
        for parent in self.replicas.values():
            parent.refresh()
        return any(parent.is_loading for parent in self.replicas.values())

    def keep(self, names: Collection[str | None]) -> None:
        self.replicas = {name: p for name, p in self.replicas.items() if name in names}

    def of(self, child: Store, spec: Spec) -> tuple[Parent | None, object]:
        """The parent, unless the child must answer alone; and a value that changes with it.

        The parent is good until the next `refresh`: an idle child must not keep an old one alive.
        """
        assert spec.parent
        if not (parent := self.replicas.get(spec.parent)):
            store = Store(self._database, spec.parent)
            parent = self.replicas[spec.parent] = ParentReplica(store, self._tuning, self._clock)
        parent.refresh()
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
        elif parent.is_loading and not problem:
            raise ParentLoading
        self._note(child, problem)
        return None, None

    def _note(self, child: Store, problem: str) -> None:
        now, key = self._clock.now(), child.key("alone")
        if problem and now >= self._noted_at.get(child.model, 0):
            self._noted_at[child.model] = now + _NOTE_S / 4
            with suppress(TallybayesError):
                child.link.call("SET", key, problem, "EX", _NOTE_S)
        elif not problem and child.model in self._noted_at:
            del self._noted_at[child.model]
            child.link.call("UNLINK", key)
