"""Errors, sorted by who must act: the sender, the operator, or time."""

from typing import Literal

Kind = Literal["malformed", "value", "label", "limit", "unknown_id", "lost", "internal"]


class TallybayesError(Exception):
    """The base of every error that tallybayes raises on purpose."""


class InputError(TallybayesError, ValueError):
    """A row or an entry cannot be used. Whoever sent it must fix it."""

    def __init__(self, reason: str, kind: Kind = "value") -> None:
        super().__init__(reason)
        self.kind: Kind = kind


class SpecError(TallybayesError, ValueError):
    """A spec is invalid, or clashes with the stored one."""


class SetupError(TallybayesError):
    """The URL, the credentials, the server or a stored format is wrong. Waiting will not help."""


class NoSuchModel(TallybayesError, LookupError):
    """The model has not been created."""


class Unavailable(TallybayesError, ConnectionError):
    """Redis cannot serve just now. `in_doubt` is true if the command may have run all the same."""

    def __init__(self, reason: str, *, in_doubt: bool = False) -> None:
        super().__init__(reason)
        self.in_doubt = in_doubt


class Timeout(TallybayesError, TimeoutError):
    """No worker did the job in time."""


class BacklogFull(Timeout):
    """A request was not sent, because earlier ones timed out and too many of them still wait."""


class PublishError(TallybayesError):
    """A bulk send stopped: the first `sent` rows arrived, and the next `in_doubt` may have."""

    def __init__(self, cause: str, sent: int = 0, in_doubt: int = 0) -> None:
        fate = f"the next {in_doubt:,} may have, " if in_doubt else ""
        super().__init__(f"{cause}; the first {sent:,} rows arrived, {fate}and the rest did not")
        self.sent = sent
        self.in_doubt = in_doubt
