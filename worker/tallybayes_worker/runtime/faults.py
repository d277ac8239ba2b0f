"""A worker's log, whose lines never hold a row's values, and waiting out an outage."""

import json
import logging
import random
import time
import traceback
from dataclasses import dataclass
from datetime import UTC, datetime

from tallybayes.errors import NoSuchModel, TallybayesError, Unavailable
from tallybayes_worker.runtime.settings import Tuning

OUTAGES = (Unavailable, NoSuchModel)

log = logging.getLogger("tallybayes")


def configure_logs(log_format: str) -> None:
    class Lines(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = {"time": at, "level": record.levelname.lower(), "message": record.getMessage()}
            return json.dumps(line) if log_format == "json" else " ".join(line.values())

    handler = logging.StreamHandler()
    handler.setFormatter(Lines())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def where_raised(error: BaseException) -> str:
    """An exception's type and place. Its message is left out: it may quote a row."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = [f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames]
    return f"{type(error).__name__} at {' > '.join(places)}"


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, TallybayesError) else where_raised(error)


@dataclass
class Backoff:
    """Delays double up to a cap. They are jittered, so that workers do not move in step."""

    first_s: float = Tuning.first_backoff_s
    longest_s: float = Tuning.longest_backoff_s
    failures: int = 0

    def delay(self) -> float:
        doubled = self.first_s * 2.0 ** min(self.failures, 30)
        self.failures += 1
        return min(doubled, self.longest_s) * random.uniform(0.5, 1)

    def reset(self) -> None:
        self.failures = 0


class OutageLog:
    """When Redis goes away, a thousand models wait for it. That is logged once."""

    def __init__(self) -> None:
        self._causes: dict[str, tuple[type, str]] = {}  # by who is waiting
        self._since: dict[tuple[type, str], float] = {}

    def waiting(self, who: str, outage: Exception) -> None:
        cause = type(outage), who if isinstance(outage, NoSuchModel) else ""
        if self._causes.get(who, cause) != cause:
            self.forget(who)
        self._causes[who] = cause
        if cause not in self._since:
            self._since[cause] = time.monotonic()
            log.warning("%s is waiting: %s", who, outage)

    def resumed(self, who: str) -> None:
        if (since := self.forget(who)) is not None:
            log.info("%s goes on after %.1f s", who, time.monotonic() - since)

    def forget(self, who: str) -> float | None:
        """If they were the last to wait for that cause, returns when it began."""
        cause = self._causes.pop(who, None)
        return self._since.pop(cause) if cause and cause not in self._causes.values() else None
