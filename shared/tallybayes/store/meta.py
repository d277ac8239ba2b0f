"""A model's `meta` hash: its spec, its format, and the head of its log."""

import json
import secrets
from typing import NamedTuple

from tallybayes.spec import FORMAT, Spec, check_format
from tallybayes.store.database import Store


class Meta(NamedTuple):
    spec: Spec
    revision: str  # changes with the spec
    head: str  # names the newest change
    position: int  # of that change in the log
    format: int


def new_token() -> str:
    """Random, not counted: after a failover a number could name two different changes."""
    return secrets.token_hex(8)


def read_meta(store: Store) -> Meta:
    fields = ("format", "spec", "revision", "head", "offset")
    version, spec, *tokens = store.link.call("HMGET", store.key("meta"), *fields)
    if version is None:
        raise store.absent()
    check_format(int(version) if version.isdigit() else version, f"the model {store.model}")
    current, head, offset = (token.decode() for token in tokens)
    return Meta(Spec.from_stored(json.loads(spec)), current, head, int(offset), int(version))


def spec_options(spec: Spec) -> dict[str, object]:
    """What a script needs to store a spec."""
    return {"format": FORMAT, "spec": json.dumps(spec.stored()), "token": new_token()}
