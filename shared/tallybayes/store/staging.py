"""Building parts of a model under other keys, and swapping them in at one stroke."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple, Self

from tallybayes.errors import SetupError, TallybayesError
from tallybayes.snapshot.old_formats import OLD_PARTS
from tallybayes.snapshot.parts import PARTS
from tallybayes.spec import Spec
from tallybayes.store.database import Store
from tallybayes.store.hold import interrupted
from tallybayes.store.meta import new_token, spec_options
from tallybayes.store.script import Command, Script

_INSTALL = Script("install", "groups", "paging", "deferred")
_WRITTEN_AT_ONCE = 5000
_EXPIRY_S = 600  # since the last write, so that the keys of a command that died do not stay


class Replaced(NamedTuple):
    """The live model that an install expects to find."""

    revision: str
    holder: str
    head: str | None = None  # given if the new state was worked out from the old


class Staging:
    """The parts named replace the live ones, even where nothing is written to them."""

    def __init__(self, store: Store, parts: Iterable[str]) -> None:
        self.store = store
        self._stem = f"staged:{new_token()}:"
        self._sizes = dict.fromkeys(parts, 0)  # as they must be, unless a key was evicted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(TallybayesError):
            self.store.link.call("UNLINK", *map(self._key, self._sizes))

    def write(self, parts: Mapping[str, Any]) -> None:
        for name, contents in parts.items():
            if isinstance(contents, bytes):
                self._sizes[name] = len(contents)
                self._run(("SET", self._key(name), contents))
                continue
            scored = PARTS[name].type == "zset"
            pairs = (pair[::-1] for pair in contents.items()) if scored else iter(contents.items())
            while page := list(chain.from_iterable(islice(pairs, _WRITTEN_AT_ONCE))):
                command = ("ZADD" if scored else "HSET", self._key(name), *page)
                self._sizes[name] += self._run(command)

    def rewrite(self, parts: Mapping[str, Any]) -> None:
        """Like `write`, in place of what those parts had."""
        self.store.link.call("UNLINK", *map(self._key, parts))
        self._sizes |= dict.fromkeys(parts, 0)
        self.write(parts)

    def read(self, name: str, fields: Sequence[str]) -> list[bytes | None]:
        return self.store.link.call("HMGET", self._key(name), *fields) if fields else []

    def remove(self, name: str, fields: Sequence[str]) -> None:
        if fields:
            self._sizes[name] -= self._run(("HDEL", self._key(name), *fields))

    def install(
        self,
        spec: Spec,
        replaced: Replaced | None,
        open_ids: Mapping[str, object] | None = None,
    ) -> bool:
        """False, with nothing changed, if more of `open_ids` must be staged first."""
        store, sources = self.store, {name: self._stem + name for name in self._sizes}
        expected = replaced._asdict() if replaced else dict.fromkeys(Replaced._fields)
        command = _INSTALL(
            store.keys("meta", "changes", "events", "requests", "hold", *PARTS, *OLD_PARTS)
            + store.keys(*sources.values()),
            staged=[
                {"part": name, "source": sources[name], "type": PARTS[name].type, "size": size}
                for name, size in self._sizes.items()
            ],
            open_ids=open_ids or False,
            **{name: value or False for name, value in expected.items()},
            **spec_options(spec),
        )
        verdict: bytes = store.link.run(command)
        if verdict == b"evicted":
            raise SetupError(
                f"Redis at {store.link.address} dropped part of the new copy before it was whole, "
                "so nothing was changed; give it more memory, and maxmemory-policy noeviction"
            )
        if verdict == b"changed":
            raise interrupted(store)
        return verdict == b"ok"

    def _key(self, name: str) -> str:
        return self.store.key(self._stem + name)

    def _run(self, command: Command) -> Any:
        keys = {command[1], *(self._key(name) for name, size in self._sizes.items() if size)}
        return self.store.link.pipeline([command, *(("EXPIRE", k, _EXPIRY_S) for k in keys)])[0]
