"""What trainers and predictors share: cutting a batch, and setting a poisonous entry aside.

A handler never waits. When it cannot go on, its outcome says when to try again.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, Generic, NamedTuple, TypeVar

from tallybayes.data.schema import Schema
from tallybayes.errors import InputError
from tallybayes.spec import Spec
from tallybayes.store.streams import Stream
from tallybayes.wire.entries import Entry, Message
from tallybayes_worker.runtime.faults import Isolation, ordinary_messages
from tallybayes_worker.runtime.handle import ModelHandle

Work = TypeVar("Work")


class Outcome(NamedTuple):
    done: int = 0  # entries, or deferred events, that were dealt with
    retry_in: float = 0.0


class Handler(ABC, Generic[Work]):
    """One role's work on one model. It is called only while the replica is current."""

    role: ClassVar[str]
    stream: ClassVar[Stream]
    batch_s: ClassVar[float]  # how long a batch may take while other models wait for their turn
    schema: Schema

    def __init__(self, model: ModelHandle) -> None:
        self.model = model
        self.isolation = Isolation[Work](self._controls, model.tuning.most_poisonous)
        self._revision = ""
        self._on_trial: bytes | None = None

    @abstractmethod
    def new_schema(self, spec: Spec) -> Schema: ...

    @abstractmethod
    def prepare(self, messages: list[Message]) -> Work:
        """Work out what to do with those messages, or with the first few. Writes nothing."""

    @abstractmethod
    def finish(self, work: Work) -> Outcome:
        """Carry it out."""

    def ready(self, entries: list[Entry]) -> int:
        """How many of those entries may be dealt with now."""
        return len(entries)

    def right_size(self, work: Work) -> float:
        """How many entries like those of that work are best taken at once."""
        return math.inf

    @property
    def chores_at(self) -> float:
        """When `do_chores` is due, even if no entry comes and the replica must be loaded for it."""
        return math.inf

    def do_chores(self) -> Outcome:
        """Work that no entry asks for."""
        return Outcome()

    def handle(self, shared: bool) -> Outcome:
        """Do the chores, then a batch. `shared` says that other models are waiting too."""
        model, buffer = self.model, self.model.buffer
        self._adopt_spec()
        chores = self.do_chores()
        if not buffer.entries or not model.is_current:
            return chores
        if not (count := self.ready(buffer.entries[: model.batch_size])):
            return Outcome(chores.done, model.tuning.poll_s)
        self._adopt_spec()
        if buffer.entries[0][0] in buffer.suspects:
            return self._try_alone(buffer.entries[0])
        started = model.clock.now()
        outcome = self._carry_out(*buffer.batch(count))
        if shared and outcome.done and (taken := model.clock.now() - started) > self.batch_s:
            model.batch_size = min(int(outcome.done * self.batch_s / taken) + 1, model.batch_size)
        return outcome

    def end_trial(self) -> None:
        """The worker has survived, so whatever happened does not count against the entry."""
        if self._on_trial:
            self.model.store.link.run(self.model.consumer.clear_tries(self._on_trial))
            self._on_trial = None

    def _adopt_spec(self) -> None:
        assert self.model.replica
        if self._revision != self.model.replica.revision:
            spec = self.model.classifier.spec
            self.schema = self.new_schema(spec)
            self.model.buffer.configure(spec, requests=self.stream == "requests")
            self._revision = self.model.replica.revision

    def _try_alone(self, entry: Entry) -> Outcome:
        """It may be what kills workers. Its tries are counted in Redis, where they outlive us."""
        tuning, decoder = self.model.tuning, self.model.buffer.decoder
        self._on_trial = entry[0]
        if self.model.consumer.note_try(entry[0]) <= tuning.tries_alone:
            message = decoder.decode(entry)
        else:
            message = Message(entry[0], entry[1] or [])
            message.fail(InputError(f"{tuning.tries_alone} workers died on this entry", "internal"))
            decoder.address(message)
        outcome = self._carry_out([message], tuning.first_batch)
        self.end_trial()
        return outcome

    def _carry_out(self, messages: list[Message], would_fit: float) -> Outcome:
        model = self.model
        work = self.isolation.prepare(messages, self.prepare)
        wanted = self.right_size(work)
        if wanted >= len(messages):  # a small batch is no reason to ask for less
            wanted = max(min(wanted, 8 * len(messages)), model.batch_size)
        model.batch_size = max(int(min(wanted, would_fit, model.max_batch)), 1)
        outcome = self.finish(work)
        model.buffer.drop(outcome.done)
        return outcome

    def _controls(self) -> list[Message]:
        return ordinary_messages(self.model.classifier)
