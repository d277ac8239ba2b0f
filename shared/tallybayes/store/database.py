"""Where models live: a Redis deployment with a key prefix, and one model's keys in it."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import Any, NamedTuple, Self

from tallybayes import limits
from tallybayes.errors import NoSuchModel, SetupError, SpecError, TallybayesError
from tallybayes.snapshot.parts import PARTS
from tallybayes.spec import FORMAT, Spec, check_format
from tallybayes.store.connection import Address, Argument, Command, Link, Node, Script, Transport
from tallybayes.values import quote
from tallybayes.wire.entries import pairs

PREFIX = "tallybayes"
GROUPS = {"events": "trainers", "requests": "predictors"}

# The trace of rejections. A producer's ACL covers this name, and no reply's token has a slash.
REJECTIONS = "reply:/rejections"
# Every key of a model but its replies. docs/storage.md says what each holds.
ALL_KEYS = (
    *("events", "requests", "predictions", "dead", REJECTIONS, "unknown_fields", *PARTS, "meta"),
    *("changes", "workers", "tries", "paused", "hold", "review", "reserved", "erased_rows"),
    *("children", "alone"),
)

_NEARLY_FULL = 0.9  # of maxmemory
_load_script = cache(Script)


class Database:
    """One server, a Sentinel's primary or a cluster. Its models share its connections."""

    def __init__(
        self,
        url: str,
        prefix: str = PREFIX,
        *,
        transport: Callable[[Address], Transport] = Transport,
        patience_s: float = 5.0,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", prefix):
            advice = "use 1 to 64 letters, digits or _.:-"
            raise SetupError(f"{quote(prefix)} is no key prefix: {advice}")
        self.prefix, self.address = prefix, Address(url)
        self.transport = transport(self.address)
        self._patience_s = patience_s

    def link(self, key: str | Node) -> Link:
        return Link(self.address, self.transport, key, self._patience_s)

    def gather(
        self, pipelines: Sequence[tuple[Link, Sequence[Command]]], overdue_s: float | None = None
    ) -> list[list[Any] | TallybayesError]:
        """Run many models' commands, in one round trip for each server. Each fails alone."""
        results: list[Any] = [None] * len(pipelines)
        by_node: dict[Node, list[int]] = {}
        try:
            for at, (link, _) in enumerate(pipelines):
                by_node.setdefault(link.node, []).append(at)
        except TallybayesError as error:
            return [error] * len(pipelines)
        for node, places in by_node.items():
            commands = [command for at in places for command in pipelines[at][1]]
            try:
                replies = iter(self.transport.exchange(node, commands, overdue_s))
            except TallybayesError as error:
                for at in places:
                    results[at] = error
                continue
            for at in places:
                link, sent = pipelines[at]
                try:
                    results[at] = link.resolve(sent, list(islice(replies, len(sent))))
                except TallybayesError as error:
                    results[at] = error
        return results

    def close(self) -> None:
        self.transport.close()


def checked(result: list[Any] | TallybayesError) -> list[Any]:
    """One of `gather`'s results, raised if it is an error."""
    if isinstance(result, TallybayesError):
        raise result
    return result


class Store:
    """One model's keys, and the link to the server that holds them."""

    def __init__(self, database: Database, model: str) -> None:
        self.database = database
        self.model = check_model(model)
        self._stem = f"{database.prefix}:{{{model}}}:"
        self.link = database.link(self._stem)

    @classmethod
    def open(cls, url: str, model: str, prefix: str = PREFIX) -> Self:
        """A store that shares its connections with no other."""
        return cls(Database(url, prefix), model)

    def key(self, name: str) -> str:
        return self._stem + name

    def keys(self, *names: str) -> list[str]:
        return [self._stem + name for name in names]

    def call(self, command: str, key: str, *arguments: Argument) -> Any:
        """Run a command on the model's key of that name."""
        return self.link.call(command, self._stem + key, *arguments)

    def scan(self, key: str, count: int = 5000) -> Iterator[dict[str, str]]:
        """A hash of texts that is not being written, by the page, with each field once."""
        seen = set[str]()
        while len(seen) < self.call("HLEN", key):  # a scan that meets a failover may skip some
            for page in self.link.scan(("HSCAN", self._stem + key), "COUNT", count):
                fresh = {field: text for field, text in as_texts(page).items() if field not in seen}
                seen.update(fresh)
                yield fresh

    def script(
        self, name: str, /, *lists: Sequence[Argument], keys: Iterable[str] = (), **options: object
    ) -> Command:
        """A call of that script, with those keys and then the ones that its header names."""
        script = _load_script(name)
        return script(self.keys(*dict.fromkeys([*keys, *script.keys])), *lists, **options)

    def run_script(self, name: str, /, *lists: Sequence[Argument], **options: Any) -> Any:
        return self.link.run(self.script(name, *lists, **options))

    def reply_key(self, token: bytes) -> str:
        return f"{self._stem}reply:{token.decode()}"

    def absent(self) -> NoSuchModel:
        return NoSuchModel(
            f"there is no model {self.model} on {self.link.address}; "
            f"make it with `tallybayes create {self.model} --spec FILE`"
        )


def as_texts(flat: list[bytes]) -> dict[str, str]:
    """A raw HGETALL reply as a dict."""
    return dict(pairs(map(bytes.decode, flat)))


def is_model_name(name: str) -> bool:
    return bool(re.fullmatch(limits.MODEL_NAME, name))


def check_model(model: str) -> str:
    if not is_model_name(model):
        raise SetupError(
            f"{quote(model)} is no model name: use 1 to 64 letters, digits, dots, dashes "
            "or underscores, starting with a letter or a digit"
        )
    return model


class Meta(NamedTuple):
    """A model's `meta` hash."""

    spec: Spec
    revision: str  # changes with the spec
    head: str  # names the newest change
    position: int  # of that change in the log
    format: int

    @staticmethod
    def command(store: Store) -> Command:
        return "HMGET", store.key("meta"), "format", "spec", "revision", "head", "offset"

    @classmethod
    def of(cls, store: Store, reply: list[Any]) -> "Meta":
        (version, spec, revision, head, offset), model = reply, f"the model {store.model}"
        if version is None:
            raise store.absent()
        check_format(int(version) if version.isdigit() else version, model)
        try:
            spec = _parse_spec(spec)
            return cls(spec, revision.decode(), head.decode(), int(offset), int(version))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise SpecError(f"the spec of {model} cannot be read: {error}") from None


def read_meta(store: Store) -> Meta:
    return Meta.of(store, store.link.run(Meta.command(store)))


@lru_cache(2048)  # every scrape reads every model's
def _parse_spec(stored: bytes) -> Spec:
    return Spec.from_stored(json.loads(stored))


def new_token() -> str:
    """Random, not counted: after a failover a number could name two different changes."""
    return secrets.token_hex(8)


def spec_options(spec: Spec) -> dict[str, object]:
    """What a script needs to store a spec."""
    return {"format": FORMAT, "spec": json.dumps(spec.stored()), "token": new_token()}


# Whether a server is fit to hold a model. Uses INFO alone, as managed services forbid CONFIG.


def read_info(link: Link, *sections: str) -> dict[str, str]:
    """Empty where the server will not say."""
    try:
        lines = link.call("INFO", *sections).decode(errors="replace").splitlines()
    except SetupError:
        link.call("TIME")  # fails if the cause was a wrong password
        return {}
    return dict(line.split(":", 1) for line in lines if ":" in line)


def is_nearly_full(info: Mapping[str, str]) -> bool:
    return 0 < _NEARLY_FULL * int(info.get("maxmemory", 0)) < int(info.get("used_memory", 0))


def check_server(info: Mapping[str, str], address: object, allow_eviction: bool) -> list[str]:
    """Raise if the server could lose counters unseen. Returns warnings."""
    where = f"Redis at {address}"
    if not info:
        return [f"{where} does not answer INFO, so its version and settings were not checked"]
    version = info.get("redis_version", "7")
    if int(version.partition(".")[0]) < 7:
        raise SetupError(f"{where} is version {version}; tallybayes needs 7.0 or later")
    warnings = []
    policy = info.get("maxmemory_policy", "")
    if policy.startswith("allkeys"):
        problem = f"{where} has maxmemory-policy {policy}, which can drop counters and events"
        if not allow_eviction:
            raise SetupError(f"{problem}; set it to noeviction, or pass --allow-eviction")
        warnings.append(problem)
    if policy.startswith("volatile"):
        warnings.append(
            f"{where} has maxmemory-policy {policy}: when it is full it can drop replies that "
            "nobody has read yet, and make an import fail; noeviction is safer"
        )
    if info.get("aof_enabled") == "0":
        warnings.append(
            f"{where} has AOF persistence off (appendonly no): "
            "a crash loses all that was learned since its last snapshot, if it takes any"
        )
    return warnings
