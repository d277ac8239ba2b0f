"""One model's place in Redis: its keys, and the link to the server that holds them."""

import re

from tallybayes.errors import NoSuchModel, SetupError
from tallybayes.store.address import Address
from tallybayes.store.link import Link
from tallybayes.values import quote

PREFIX = "tallybayes"
GROUPS = {"events": "trainers", "requests": "predictors"}

# Every key but the replies. docs/internals.md says what each holds.
STREAMS = ("events", "requests", "predictions", "dead")
STATE = (
    *("classes", "names", "counts", "moments", "memory"),
    *("stats", "window", "served_window", "learned", "served", "id_times"),
)
ALL = (*STREAMS, *STATE, "meta", "changes", "workers", "tries")


class Store:
    def __init__(self, url: str, model: str, prefix: str = PREFIX) -> None:
        self.model = check_model(model)
        self._stem = f"{check_prefix(prefix)}:{{{model}}}:"
        self.link = Link(Address(url), self._stem)

    def key(self, name: str) -> str:
        return self._stem + name

    def keys(self, *names: str) -> list[str]:
        return [self._stem + name for name in names]

    def reply_key(self, token: bytes) -> str:
        return f"{self._stem}reply:{token.decode()}"

    def absent(self) -> NoSuchModel:
        return NoSuchModel(
            f"there is no model {self.model} on {self.link.address}; "
            f"make it with `tallybayes create {self.model} --spec FILE`"
        )


def check_model(model: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", model):
        raise SetupError(
            f"{quote(model)} is no model name: use 1 to 64 letters, digits, dots, dashes "
            "or underscores, starting with a letter or a digit"
        )
    return model


def check_prefix(prefix: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", prefix):
        raise SetupError(f"{quote(prefix)} is no key prefix: use 1 to 64 letters, digits or _.:-")
    return prefix
