"""What trainers and predictors share: a turn, and finding the row that makes a batch raise.

A handler never waits. When it cannot go on it rests, and the scheduler comes back to it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import TypeVar

from tallybayes.data.schema import NO_LIMITS, Field, InvalidRow
from tallybayes.encoders import ENCODERS, EncoderLoading
from tallybayes.errors import InputError, SetupError, TallybayesError
from tallybayes.learning.parent import ChildSchema
from tallybayes.rows.records import Layout
from tallybayes.spec import LABEL_ALIAS
from tallybayes.store.streams import Backlog
from tallybayes.wire.entries import Entry, Message
from tallybayes_worker.runtime.faults import OUTAGES, log, where_raised
from tallybayes_worker.runtime.handle import CURRENT, LOADING, ModelHandle, ModelState
from tallybayes_worker.runtime.parents import ParentLoading

Work = TypeVar("Work")
Prepare = Callable[[list[Message]], Work]  # for those messages, or the first few; writes nothing

_NOT_THE_INPUT = (*OUTAGES, SetupError)
_MOST_CULPRITS = 20  # rows; past this the whole entry is blamed
_CONTROL_ROWS = 20


class Handler(ModelHandle, ABC):
    """One role's work on one model. A count of what is done is of entries, or of due events."""

    shares_worker = False  # with other models, even if they are idle
    others_wait = False  # for this turn to end
    most_rows: float = math.inf  # in a batch
    _schema_for: object = None
    _on_trial: bytes | None = None  # an entry
    _blamed_in_a_row = 0  # entries

    @abstractmethod
    def handle(self) -> int:
        """Do some work, usually by `next_batch`. The replica is current."""

    @abstractmethod
    def carry_out(self, messages: list[Message]) -> int:
        """Deal with the first of those messages, and drop them from the buffer."""

    def due_at(self) -> float:
        """When it has work that no entry asks for."""
        return math.inf

    def has_work(self, now: float) -> bool:
        must_load = self.state in LOADING or (self.selection.is_one_model and not self.replica)
        return must_load or not self.is_caught_up or self.due_at() <= now

    def may_idle(self, now: float) -> bool:
        is_quiet = now >= max(self.used_at, self.changed_at) + self.tuning.idle_after_s
        is_wanted = self.outbox or self.paused or self.due_at() < math.inf
        return is_quiet and not (is_wanted or self.has_work(now))

    def next_turn_at(self, now: float) -> float:
        """Unless an entry comes first."""
        if self.has_work(now):
            return self.resume_at
        poll_at = now + self.tuning.following_block_s if self.is_following(now) else math.inf
        return min(self.due_at(), poll_at)

    def is_drained(self) -> bool:
        if self.paused or self.is_gone:
            return True
        try:
            return not (self.has_work(self.now()) or Backlog.read(self.store, self.stream).oldest)
        except TallybayesError:
            return False

    def rest(self, seconds: float) -> None:
        """Take no turn for that long. Maintenance visits go on."""
        self.resume_at = self.now() + seconds

    def take_turn(self, others_wait: bool) -> int:
        self.others_wait, done = others_wait, 0
        if self._on_trial:
            self._end_trial()
        if self.state in LOADING or (not self.replica and self.has_work(self.now())):
            self.load()
            if self.state is ModelState.LIVE and self.selection.is_one_model and not self.paused:
                log.info("%s is ready", self)
        try:
            if self.state in CURRENT:
                self.adopt_spec()
                done = self.handle()
        except ParentLoading:
            pass
        except EncoderLoading:
            self.rest(self.tuning.encoder_poll_s)
        else:
            if self.outage or self.paused:
                self.succeed(done > 0 or not self.has_work(self.now()))
        return done

    def adopt_spec(self) -> None:
        assert self.replica
        spec = self.replica.classifier.spec
        parent, version = self.parents.of(self.store, spec) if spec.parent else (None, None)
        if self._schema_for != (wanted := (self.replica.revision, version)):
            self.end_slices()  # those that are done may have other classes
            learns, embed = self.stream == "events", partial(ENCODERS.embed, wait=False)
            limits = NO_LIMITS if learns else Field.limits  # a trainer cuts its batch instead
            self.schema = ChildSchema(spec, parent, labelled=learns, limits=limits, embed=embed)
            self.layout = Layout(spec, embed)
            self.buffer.configure(spec, requests=not learns)
            self._schema_for = wanted

    def next_batch(self, most_entries: int) -> int:
        buffer = self.buffer
        if buffer.entries[0][0] in buffer.suspects:
            return self._try_alone(buffer.entries[0])
        return self.carry_out(buffer.batch(most_entries, self.most_rows))

    # An entry that kills workers.

    def _try_alone(self, entry: Entry) -> int:
        """Its tries are counted in Redis, where they outlive us."""
        self._on_trial, most = entry[0], self.tuning.tries_alone
        if self.consumer.note_try(entry[0]) <= most:
            message = self.buffer.decoder.decode(entry)
        else:
            message = Message(entry[0], entry[1] or [])
            message.fail(InputError(f"{most} workers died on this entry", "internal"))
            self.buffer.decoder.address(message)
        done = self.carry_out([message])
        self._end_trial()
        return done

    def _end_trial(self) -> None:
        """The worker has survived, so whatever happened does not count against the entry."""
        assert self._on_trial
        self.store.link.run(self.consumer.clear_tries(self._on_trial))
        self._on_trial = None

    # An entry that raises.

    def isolate(self, prepare: Prepare[Work], messages: list[Message]) -> Work:
        """The work for as many of the first messages as can be prepared together.

        When the very first raises, only the rows that are to blame are failed. If ordinary rows
        raise too, or memory is short, the error is passed on, and so pauses the model.
        """
        while True:
            try:
                work = prepare(messages)
            except _NOT_THE_INPUT:
                raise
            except Exception as error:
                if len(messages) == 1:
                    self._blame(messages[0], error, partial(_fails, prepare))
                    return prepare(messages)
                messages = messages[: len(messages) // 2]
            else:
                self._blamed_in_a_row = 0
                return work

    def _blame(self, message: Message, error: Exception, fails: Callable[[Message], bool]) -> None:
        if isinstance(error, InputError):
            message.fail(error)
            return
        if self._blamed_in_a_row >= self.tuning.most_poisonous or any(map(fails, self._controls())):
            raise error
        reason = InputError(f"tallybayes failed on this: {where_raised(error)}", "internal")
        rows = [message.rows[at] for at in range(len(message.rows))]
        found = _culprits(lambda part: fails(replace(message, rows=part)), rows)
        culprits = set(islice(found, _MOST_CULPRITS + 1))
        spared = [InvalidRow(r, reason) if at in culprits else r for at, r in enumerate(rows)]
        if len(culprits) <= _MOST_CULPRITS and not fails(replace(message, rows=spared)):
            if not culprits:  # it failed once, and no longer does
                return
            message.rows = spared
        elif isinstance(error, MemoryError):
            raise error
        else:
            message.fail(reason)
        self._blamed_in_a_row += 1
        log.error("entry %s raised %s; please report it", message.id.decode(), where_raised(error))

    def _controls(self) -> list[Message]:
        """Made-up entries that nothing should fail on: one row, and a batch of them."""
        label = next(iter(self.classifier.classes), "1")
        names = islice(cycle(self.classifier.spec.enabled), _CONTROL_ROWS)
        rows = [{name: "1", LABEL_ALIAS: label} for name in names]
        return [Message(b"0-1", [], rows[:1]), Message(b"0-1", [], rows, shape="array")]


def _fails(prepare: Prepare[object], message: Message) -> bool:
    try:
        prepare([message])
    except _NOT_THE_INPUT:
        raise
    except Exception:
        return True
    return False


def _culprits(fail: Callable[[list[object]], bool], rows: list[object]) -> Iterator[int]:
    """The positions of the rows that fail alone, found by bisection."""
    if not rows or not fail(rows):
        return
    if middle := len(rows) // 2:
        yield from _culprits(fail, rows[:middle])
        yield from (middle + at for at in _culprits(fail, rows[middle:]))
    else:
        yield 0
