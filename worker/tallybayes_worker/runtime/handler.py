"""What trainers and predictors share: cutting a batch, and finding the row that makes it raise.

A handler never waits. When it cannot go on, its outcome says when to try again.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import ClassVar, Generic, NamedTuple, TypeVar

from tallybayes.data.schema import InvalidRow
from tallybayes.errors import InputError, SetupError
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.learning.parent import ChildSchema, Parent
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.store.streams import MaintenanceReport, Stream
from tallybayes.wire.entries import Entry, Message
from tallybayes_worker.runtime.faults import OUTAGES, log, where_raised
from tallybayes_worker.runtime.handle import ModelHandle

Work = TypeVar("Work")

_NOT_THE_INPUT = (*OUTAGES, SetupError)
_MOST_CULPRITS = 20  # rows; past this the whole entry is blamed
_CONTROL_ROWS = 20


class Outcome(NamedTuple):
    done: int = 0  # entries, or deferred events, that were dealt with
    retry_in: float = 0.0


_NOTHING = Outcome()


class Handler(ABC, Generic[Work]):
    """One role's work on one model. It is called only while the replica is current."""

    role: ClassVar[str]
    stream: ClassVar[Stream]
    batch_s: ClassVar[float] = math.inf  # how long a batch may take while other models wait
    schema: ChildSchema

    def __init__(self, model: ModelHandle) -> None:
        self.model = model
        self.isolation = Isolation[Work](model)
        self.shares_worker = False  # with other models, even if they are idle
        self._schema_for: object = None
        self._on_trial: bytes | None = None

    @abstractmethod
    def new_schema(self, spec: Spec, parent: Parent | None) -> ChildSchema: ...

    @abstractmethod
    def prepare(self, messages: list[Message]) -> Work:
        """Work out what to do with those messages, or with the first few. Writes nothing."""

    @abstractmethod
    def finish(self, work: Work) -> Outcome:
        """Carry it out."""

    def ready(self, entries: list[Entry]) -> int:
        """How many of those entries may be dealt with now."""
        return len(entries)

    def cut(self, messages: list[Message]) -> list[Message]:
        """The first of those messages, or a slice of the first, that make the next batch."""
        return messages

    def right_size(self, work: Work) -> float:
        """How many entries like those of that work are best taken at once."""
        return math.inf

    def on_visit(self, report: MaintenanceReport) -> None:
        """Hear what a maintenance visit found. The replica may not be loaded."""

    @property
    def due_at(self) -> float:
        """When `run_due` is wanted, even if no entry comes and the replica must be loaded first."""
        return math.inf

    def run_due(self) -> Outcome:
        """Work that no entry asks for."""
        return _NOTHING

    def share_worker(self, with_others: bool) -> None:
        model, self.shares_worker = self.model, with_others
        most = model.tuning.shared_batch if with_others else model.settings.batch
        model.buffer.max_batch = min(most, model.settings.batch)

    def handle(self, others_wait: bool) -> Outcome:
        """Do what is due, then a batch."""
        model, buffer = self.model, self.model.buffer
        self._adopt_spec()
        due = self.run_due()
        if not buffer.entries or not model.is_current:
            return due
        if not (count := self.ready(buffer.entries[: buffer.batch_size])):
            return Outcome(due.done, model.tuning.poll_s)
        self._adopt_spec()
        if buffer.entries[0][0] in buffer.suspects:
            return self._try_alone(buffer.entries[0])
        started = model.clock.now()
        outcome = self._carry_out(*buffer.batch(count))
        if others_wait and outcome.done and (taken := model.clock.now() - started) > self.batch_s:
            buffer.resize(min(outcome.done * self.batch_s / taken + 1, buffer.batch_size))
        return outcome

    def end_trial(self) -> None:
        """The worker has survived, so whatever happened does not count against the entry."""
        if self._on_trial:
            self.model.store.link.run(self.model.consumer.clear_tries(self._on_trial))
            self._on_trial = None

    def _adopt_spec(self) -> None:
        model, spec = self.model, self.model.classifier.spec
        assert model.replica
        parent, version = model.parents.of(model.store, spec) if spec.parent else (None, None)
        if self._schema_for != (wanted := (model.replica.revision, version)):
            model.end_slices()  # those that are done may have other classes
            self.schema = self.new_schema(spec, parent)
            self.model.buffer.configure(spec, requests=self.stream == "requests")
            self._schema_for = wanted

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
        buffer = self.model.buffer
        messages = self.cut(messages)
        work = self.isolation.prepare(messages, self.prepare)
        wanted = self.right_size(work)
        if wanted >= len(messages):  # a small batch is no reason to ask for less
            wanted = max(min(wanted, 8 * len(messages)), buffer.batch_size)
        buffer.resize(min(wanted, would_fit))
        outcome = self.finish(work)
        buffer.drop(outcome.done)
        return outcome


class Isolation(Generic[Work]):
    """When working out a batch raises, finds the entry, then the rows, and blames only those.

    If ordinary rows fail too, or memory is short, no entry is to blame. The error is then raised,
    and the scheduler pauses the model.
    """

    _prepare: Callable[[list[Message]], Work]

    def __init__(self, model: ModelHandle) -> None:
        self._model, self._in_a_row = model, 0

    def prepare(self, messages: list[Message], prepare: Callable[[list[Message]], Work]) -> Work:
        """The work for as many of the first messages as can be done together."""
        self._prepare = prepare
        while True:
            try:
                work = self._prepare(messages)
            except _NOT_THE_INPUT:
                raise
            except Exception as error:
                if len(messages) == 1:
                    self._blame(messages[0], error)
                    break
                messages = messages[: len(messages) // 2]
            else:
                self._in_a_row = 0
                return work
        return self._prepare(messages)

    def _blame(self, message: Message, error: Exception) -> None:
        if isinstance(error, InputError):
            message.fail(error)
            return
        is_ours = self._in_a_row >= self._model.tuning.most_poisonous
        if is_ours or any(map(self._fails, _ordinary_messages(self._model.classifier))):
            raise error
        reason = InputError(f"tallybayes failed on this: {where_raised(error)}", "internal")
        rows = [message.rows[row] for row in range(len(message.rows))]
        culprits = set(islice(self._culprits(message, rows, 0), _MOST_CULPRITS + 1))
        spared = [InvalidRow(r, reason) if at in culprits else r for at, r in enumerate(rows)]
        if len(culprits) <= _MOST_CULPRITS and not self._fails(replace(message, rows=spared)):
            if not culprits:  # it failed once, and no longer does
                return
            message.rows = spared
        elif isinstance(error, MemoryError):
            raise error
        else:
            message.fail(reason)
        self._in_a_row += 1
        log.error("entry %s raised %s; please report it", message.id.decode(), where_raised(error))

    def _culprits(self, message: Message, rows: list[object], start: int) -> Iterator[int]:
        if not rows or not self._fails(replace(message, rows=rows)):
            return
        if middle := len(rows) // 2:
            yield from self._culprits(message, rows[:middle], start)
            yield from self._culprits(message, rows[middle:], start + middle)
        else:
            yield start

    def _fails(self, message: Message) -> bool:
        try:
            self._prepare([message])
        except _NOT_THE_INPUT:
            raise
        except Exception:
            return True
        return False


def _ordinary_messages(classifier: OnlineClassifier) -> list[Message]:
    """Made-up entries that nothing should fail on: one row, and a batch of them."""
    label = next(iter(classifier.classes), "1")
    names = islice(cycle(classifier.spec.enabled), _CONTROL_ROWS)
    rows = [{name: "1", LABEL_ALIAS: label} for name in names]
    return [Message(b"0-1", [], rows[:1]), Message(b"0-1", [], rows, shape="array")]
