"""Redis's error replies, sorted by who must act."""

import inspect
import re
import time
from bisect import bisect_right
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
import redis.asyncio
from redis import exceptions
from redis.asyncio.retry import Retry as AsyncRetry
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection, Connection, parse_url
from redis.crc import key_slot
from redis.retry import Retry

from tallybayes.errors import NoSuchModel, SetupError, TallybayesError, Unavailable

MOVING = frozenset({"MOVED", "ASK", "TRYAGAIN"})
_PASSING = MOVING | {
    *("BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF"),
    *("NOREPLICAS", "OOM", "READONLY", "UNBLOCKED"),
}

# redis-py cuts these codes off the message, and gives each a class. Subclasses come first.
_CLASSES: dict[type[Exception], str] = {
    exceptions.MovedError: "MOVED",
    exceptions.AskError: "ASK",
    exceptions.TryAgainError: "TRYAGAIN",
    exceptions.MasterDownError: "MASTERDOWN",
    exceptions.ClusterDownError: "CLUSTERDOWN",
    exceptions.BusyLoadingError: "LOADING",
    exceptions.NoPermissionError: "NOPERM",
    exceptions.NoScriptError: "NOSCRIPT",
    exceptions.OutOfMemoryError: "OOM",
    exceptions.ReadOnlyError: "READONLY",
}


def code_of(error: Exception) -> str:
    """The first word of the error as Redis sent it."""
    for kind, code in _CLASSES.items():
        if isinstance(error, kind):
            return code
    word = re.match(r"[A-Z]+\b", str(error))
    return word[0] if word else "ERR"


def is_passing(error: Exception) -> bool:
    return code_of(error) in _PASSING


def moved_to(error: Exception) -> tuple[str, int] | None:
    """The node that a MOVED error names, if it names its host."""
    host, _, port = str(error).split()[-1].rpartition(":")
    return (host, int(port)) if code_of(error) == "MOVED" and host else None


def translate(error: Exception, command: object, server: object, in_doubt: bool) -> TallybayesError:
    code = code_of(error)
    text = str(error) if str(error).startswith(code) else f"{code} {error}"
    # The second is what Redis 7.0 tells a blocked read whose stream is deleted.
    if code == "NOGROUP" or (code == "UNBLOCKED" and "no longer exists" in text):
        return NoSuchModel("the model's streams, or their consumer groups, do not exist")
    if code in _PASSING:
        return Unavailable(f"Redis at {server} says: {text}", in_doubt=in_doubt)
    return SetupError(f"Redis at {server} refused {command}: {text}")


# Reading a Redis URL, and finding the server behind it: alone, under Sentinel or in a cluster.


Node = tuple[str, int]

_SCHEME = re.compile(r"(rediss?)(?:\+(sentinel|cluster))?|unix")
_MALFORMED = (
    "the Redis URL is malformed: {}. The form is redis://[user:password@]host[:port][/db], "
    "with special characters in the password percent-encoded"
)
_SENTINEL_CHECK_S = 1.0  # a replaced primary goes on taking writes for a while, and loses them

# No CLIENT SETINFO, which a least-privilege user may not run. redis-py 7.2 renamed the option.
_ANONYMOUS = dict.fromkeys(
    ["driver_info"]
    if "driver_info" in inspect.signature(AbstractConnection).parameters
    else ["lib_name", "lib_version"]
)
_ASYNC_CLASSES: dict[type, Any] = {
    redis.Connection: redis.asyncio.Connection,
    redis.SSLConnection: redis.asyncio.SSLConnection,
    redis.UnixDomainSocketConnection: redis.asyncio.UnixDomainSocketConnection,
}


class Address:
    """Neither this nor its errors ever show the URL, which may hold a password."""

    def __init__(self, url: str) -> None:
        self.topology = self._service = ""
        self._seeds: list[Node] = []
        self._primary: tuple[Node, float] | None = None  # under Sentinel, and when it was found
        self._slots: list[tuple[int, int, Node]] = []  # of a cluster: first, last and primary
        try:
            self._options = self._read(url)
            self._options.pop("timeout", None)  # of redis-py's pools, which are not used
            self.max_connections: int | None = self._options.pop("max_connections", None)
            self.socket_timeout: float = self._options.setdefault("socket_timeout", 5.0)
            self._class = self._options.pop("connection_class", Connection)
            self._sentinel_login = {
                name: self._options.pop(f"sentinel_{name}", None)
                for name in ("username", "password")
            }
            self.connection(self._seeds[0])
        except (TypeError, redis.RedisError):
            raise SetupError(_MALFORMED.format("an option after the ? is unknown")) from None
        except ValueError:
            raise SetupError(_MALFORMED.format("a port or an option cannot be read")) from None

    def __str__(self) -> str:
        return self._name

    def connection(self, node: Node, **changes: Any) -> AbstractConnection:
        """An unopened connection. It never retries: a lost reply may belong to a write that ran."""
        options = self._options_for(node) | {"retry": Retry(NoBackoff(), 0)}
        connection: AbstractConnection = self._class(**options | changes)
        return connection

    def async_connection(self, node: Node) -> redis.asyncio.Connection:
        """The same for asyncio. Its user times each round trip, which is cheaper than each read."""
        options = self._options_for(node) | {"retry": AsyncRetry(NoBackoff(), 0)}
        try:
            connection: redis.asyncio.Connection = _ASYNC_CLASSES[self._class](
                **options | {"socket_timeout": None}
            )
        except TypeError as error:
            raise SetupError(f"an option of the Redis URL is not for asyncio: {error}") from None
        return connection

    def locate(self, key: str) -> Node:
        """The primary that holds that key. It is remembered until `forget` is called."""
        if self.topology == "sentinel":
            return self._sentinel_primary()
        if self.topology == "cluster":
            return self._holder(key, self._slots or self._read_slots())
        return self._seeds[0]

    def recall(self, key: str) -> Node | None:
        """What `locate` would say, unless it would have to ask a server."""
        if self.topology == "sentinel":
            known = self._primary
            return known[0] if known and time.monotonic() < known[1] + _SENTINEL_CHECK_S else None
        if self.topology == "cluster":
            return self._holder(key, slots) if (slots := self._slots) else None
        return self._seeds[0]

    def forget(self, ask_first: Node | None = None) -> None:
        """Look keys up afresh: a server has failed, or a slot has moved to `ask_first`."""
        self._primary, self._slots = None, []
        if ask_first and self.topology == "cluster":
            self._seeds = list(dict.fromkeys([ask_first, *self._seeds]))

    def primaries(self) -> list[Node]:
        if self.topology == "cluster":
            return sorted({node for _, _, node in self._slots or self._read_slots()})
        return [self.locate("")]

    def outage(self, error: Exception, in_doubt: bool) -> TallybayesError:
        """What to raise when a connection has failed."""
        self.forget()
        if lasting := self._lasting(error):
            return lasting
        cause = str(error).rstrip(".") or "it did not answer in time"
        return Unavailable(f"cannot reach Redis at {self}: {cause}", in_doubt=in_doubt)

    def _lasting(self, error: Exception) -> SetupError | None:
        """The cause, if that connection error is one that no wait will cure."""
        if isinstance(error.__cause__, redis.RedisError):
            error = error.__cause__  # redis-py 5 wraps those of an asyncio Unix socket's login
        if isinstance(error, redis.AuthenticationError):
            return SetupError(f"Redis at {self} refused the user name or password")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return SetupError(f"the TLS certificate of {self} is not trusted: {error}")
        if isinstance(error, redis.ResponseError) and not is_passing(error):
            return SetupError(f"Redis at {self} refused the connection: {error}")
        return None

    def _options_for(self, node: Node) -> dict[str, Any]:
        where = {} if "path" in self._options else {"host": node[0], "port": node[1]}
        return {**_ANONYMOUS, **self._options, **where, "protocol": 2, "decode_responses": False}

    def _holder(self, key: str, slots: list[tuple[int, int, Node]]) -> Node:
        slot = key_slot(key.encode())
        at = bisect_right(slots, slot, key=lambda served: served[0]) - 1
        if at < 0 or slots[at][1] < slot:
            self.forget()
            raise Unavailable(f"no node of the cluster at {self} serves slot {slot}")
        return slots[at][2]

    def _read(self, url: str) -> dict[str, Any]:
        parts = urlsplit(url.strip())
        scheme = _SCHEME.fullmatch(parts.scheme)
        if not scheme:
            raise SetupError(_MALFORMED.format("it must start redis://, rediss:// or unix://"))
        if parts.scheme == "unix":
            self._seeds, self._name = [(parts.path, 0)], parts.path
            return dict(parse_url(url))
        self.topology, database = scheme[2] or "", parts.path.strip("/")
        if self.topology == "sentinel":
            service, _, database = database.partition("/")
            self._service = unquote(service)
            if not service:
                raise SetupError(_MALFORMED.format("a Sentinel URL needs /NAME of the primary"))
        if parts.fragment or "@" in parts.path or not re.fullmatch(r"[0-9]*", database):
            raise SetupError(_MALFORMED.format("what follows the host is no database number"))
        login, at, hosts = parts.netloc.rpartition("@")
        for host in map(urlsplit, ["//" + host for host in hosts.split(",")]):
            if not host.hostname or (self._seeds and not self.topology):
                raise SetupError(_MALFORMED.format("it must name one host"))
            self._seeds.append((host.hostname, host.port or (26379 if self._service else 6379)))
        self._name = ",".join(f"{host}:{port}" for host, port in self._seeds)
        return dict(parse_url(f"{scheme[1]}://{login}{at}host/{database}?{parts.query}"))

    def _sentinel_primary(self) -> Node:
        if node := self.recall(""):
            return node
        if (known := self._primary) is None:
            node = self._ask_sentinel()
        else:
            node = known[0]
            with suppress(Unavailable):
                node = self._ask_sentinel()
        self._primary = node, time.monotonic()
        return node

    def _ask_sentinel(self) -> Node:
        command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
        host, port = self._ask(command, db=0, **self._sentinel_login)
        return host.decode(), int(port)

    def _read_slots(self) -> list[tuple[int, int, Node]]:
        slots = []
        for first, last, *holders in self._ask(("CLUSTER", "SLOTS")):
            nodes = [(host.decode() if host else self._seeds[0][0], p) for host, p, *_ in holders]
            slots.append((first, last, nodes[0]))
            self._seeds = list(dict.fromkeys(self._seeds + nodes))
        self._slots = slots = sorted(slots)
        return slots

    def _ask(self, command: tuple[str, ...], **options: Any) -> Any:
        """The first answer that any known node gives. That node is asked first next time."""
        cause: object = f"it knows no {self._service or 'slots'}"
        for node in self._seeds:
            connection = self.connection(
                node, socket_timeout=1, socket_connect_timeout=1, **options
            )
            try:
                connection.send_command(*command)
                if answer := connection.read_response():
                    self._seeds = list(dict.fromkeys([node, *self._seeds]))
                    return answer
            except redis.RedisError as error:
                if lasting := self._lasting(error):
                    raise lasting from None
                cause = error
            finally:
                connection.disconnect()
        raise Unavailable(f"cannot find the primary through the {self.topology} at {self}: {cause}")
