"""Coping with faults: backing off in an outage, and finding the row that makes a batch raise."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Generic, TypeVar

from tallybayes.data.schema import InvalidRow
from tallybayes.errors import InputError, NoSuchModel, SetupError, Unavailable
from tallybayes.learning.classifier import Classifier
from tallybayes.spec import LABEL_ALIAS
from tallybayes.wire.entries import Message
from tallybayes_worker.runtime.logs import log, where_raised
from tallybayes_worker.runtime.settings import Clock, Tuning

Work = TypeVar("Work")

OUTAGES = (Unavailable, NoSuchModel)

_NOT_THE_INPUT = (*OUTAGES, SetupError)
_MOST_CULPRITS = 20  # rows; past this the whole entry is blamed
_CONTROL_ROWS = 20


def backoff_s(failures: int, first_s: float, longest_s: float) -> float:
    """Delays double up to a cap. They are jittered, so that workers do not move in step."""
    return min(first_s * 2.0 ** min(failures, 30), longest_s) * random.uniform(0.5, 1)


@dataclass
class Backoff:
    first_s: float = Tuning.first_backoff_s
    longest_s: float = Tuning.longest_backoff_s
    failures: int = 0

    def delay(self) -> float:
        self.failures += 1
        return backoff_s(self.failures - 1, self.first_s, self.longest_s)

    def reset(self) -> None:
        self.failures = 0


class OutageLog:
    """When Redis goes away, a thousand models wait for it. That is logged once."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._causes: dict[str, tuple[type, str]] = {}  # by who is waiting
        self._since: dict[tuple[type, str], float] = {}

    def waiting(self, who: str, outage: Exception) -> None:
        cause = type(outage), who if isinstance(outage, NoSuchModel) else ""
        if self._causes.get(who, cause) != cause:
            self.forget(who)
        self._causes[who] = cause
        if cause not in self._since:
            self._since[cause] = self._clock.now()
            log.warning("%s is waiting: %s", who, outage)

    def resumed(self, who: str) -> None:
        if (since := self.forget(who)) is not None:
            log.info("%s goes on after %.1f s", who, self._clock.now() - since)

    def forget(self, who: str) -> float | None:
        """If they were the last to wait for that cause, returns when it began."""
        cause = self._causes.pop(who, None)
        return self._since.pop(cause) if cause and cause not in self._causes.values() else None


def ordinary_messages(classifier: Classifier) -> list[Message]:
    """Made-up entries that nothing should fail on: one row, and a batch of them."""
    label = next(iter(classifier.classes), "1")
    names = islice(cycle(classifier.spec.enabled), _CONTROL_ROWS)
    rows = [{name: "1", LABEL_ALIAS: label} for name in names]
    return [Message(b"0-1", [], rows[:1]), Message(b"0-1", [], rows, shape="array")]


class Isolation(Generic[Work]):
    """When working out a batch raises, finds the entry, then the rows, and blames only those.

    If ordinary rows fail too, or memory is short, no entry is to blame. The error is then raised,
    and the scheduler pauses the model.
    """

    _prepare: Callable[[list[Message]], Work]

    def __init__(self, controls: Callable[[], list[Message]], most_in_a_row: int) -> None:
        self._controls = controls
        self._most_in_a_row = most_in_a_row
        self._in_a_row = 0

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
        if self._in_a_row >= self._most_in_a_row or any(map(self._fails, self._controls())):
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
