"""Log lines on stderr, plain or JSON. They never hold a row's values."""

import json
import logging
import traceback
from datetime import UTC, datetime

log = logging.getLogger("tallybayes")


def configure(log_format: str) -> None:
    class Lines(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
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
