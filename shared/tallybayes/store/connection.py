"""Sending commands and Lua scripts to Redis, which may be alone, under Sentinel or in a cluster.

A command is sent again only when Redis has said that it did not run it. Every other failure
reaches the caller as `Unavailable`, which tells whether it may have.
"""

import hashlib
import inspect
import json
import os
import re
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.resources import files
from itertools import chain, groupby, repeat
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import redis.asyncio
from hiredis import pack_command
from redis.backoff import NoBackoff
from redis.connection import AbstractConnection, DefaultParser, parse_url
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tallybayes.errors import NoSuchModel, SetupError, TallybayesError, Unavailable

Node = tuple[str, int]
Command = tuple[str | bytes | int | float, ...]
Argument = str | bytes | int

LONGEST_BLOCK_S = 1.0  # that any blocking command asks for
_SENTINEL_CHECK_S = 1.0  # a replaced primary goes on taking writes for a while, and loses them
_MALFORMED = (
    "the Redis URL is malformed: {}. The form is redis://[user:password@]host[:port][/db], "
    "with special characters in the password percent-encoded"
)
# No CLIENT SETINFO, which a least-privilege user may not run. redis-py 7.2 renamed the option.
_IS_RENAMED = "driver_info" in inspect.signature(AbstractConnection).parameters
_ANONYMOUS = dict.fromkeys(["driver_info"] if _IS_RENAMED else ["lib_name", "lib_version"])

# The error replies that a wait may cure.
_MOVING = {"MOVED", "ASK", "TRYAGAIN"}
_DEMOTED = {"READONLY", "MASTERDOWN", "CLUSTERDOWN"}
_PASSING = {*_MOVING, *_DEMOTED, "BUSY", "LOADING", "MISCONF", "NOREPLICAS", "OOM", "UNBLOCKED"}


def code_of(error: Exception) -> str:
    """The first word of the error as Redis sent it. redis-py cuts off those that have a class."""
    codes = [code for code, kind in DefaultParser.EXCEPTION_CLASSES.items() if kind is type(error)]
    return str([*codes, *re.findall(r"^[A-Z]+\b", str(error)), "ERR"][0])


class Address:
    """A Redis URL, and the servers behind it. No error shows it, as it may hold a password."""

    def __init__(self, url: str) -> None:
        self.topology = self._service = ""
        self._seeds: list[Node] = []
        self._primary: tuple[Node, float] | None = None  # under Sentinel, and until when
        self._slots: list[Node | None] = []  # of a cluster: the primary of each
        try:
            self._options = options = _ANONYMOUS | parse_url(self._read_hosts(url))
            options.pop("timeout", None)  # of redis-py's blocking pool, which is not used
            options.update(protocol=2, decode_responses=False)
            self.max_connections: int | None = options.pop("max_connections", None)
            self.socket_timeout: float = options.setdefault("socket_timeout", 5.0)
            self._class = options.pop("connection_class", redis.Connection)
            self._login = {n: options.pop(f"sentinel_{n}", None) for n in ("username", "password")}
            if self._class is redis.SSLConnection:
                _secure(options)
            self.connection(self._seeds[0])
        except (TypeError, redis.RedisError):
            raise SetupError(_MALFORMED.format("an option after the ? is unknown")) from None
        except ValueError:
            raise SetupError(_MALFORMED.format("a port or an option cannot be read")) from None

    def __str__(self) -> str:
        return self._name

    def _read_hosts(self, url: str) -> str:
        """Read what redis-py does not, and return a plain URL with the rest."""
        parts = urlsplit(url.strip())
        if parts.scheme == "unix":
            self._seeds, self._name = [(parts.path, 0)], parts.path
            return url
        if not re.fullmatch(r"rediss?(\+sentinel|\+cluster)?", parts.scheme):
            raise SetupError(_MALFORMED.format("it must start redis://, rediss:// or unix://"))
        (scheme, _, self.topology), database = parts.scheme.partition("+"), parts.path.strip("/")
        if self.topology == "sentinel":
            self._service, _, database = map(unquote, database.partition("/"))
            if not self._service:
                raise SetupError(_MALFORMED.format("a Sentinel URL needs /NAME of the primary"))
        if parts.fragment or "@" in parts.path or not re.fullmatch(r"[0-9]*", database):
            raise SetupError(_MALFORMED.format("what follows the host is no database number"))
        login, at, hosts = parts.netloc.rpartition("@")
        for host in (urlsplit(f"//{host}") for host in hosts.split(",")):
            if not host.hostname or (self._seeds and not self.topology):
                raise SetupError(_MALFORMED.format("it must name one host"))
            self._seeds.append((host.hostname, host.port or (26379 if self._service else 6379)))
        self._name = ",".join(f"{host}:{port}" for host, port in self._seeds)
        return f"{scheme}://{login}{at}host/{database}?{parts.query}"

    def connection(self, node: Node, **changes: Any) -> AbstractConnection:
        """An unopened connection. It never retries: a lost reply may belong to a write that ran."""
        options = self._options_for(node, retry=redis.retry.Retry(NoBackoff(), 0), **changes)
        connection: AbstractConnection = self._class(**options)
        return connection

    def async_pool(self, node: Node) -> redis.asyncio.ConnectionPool:
        """The same for asyncio. Its user times each round trip, which is cheaper than each read."""
        never = redis.asyncio.retry.Retry(NoBackoff(), 0)
        options = self._options_for(node, retry=never, socket_timeout=None)
        pool = redis.asyncio.ConnectionPool(getattr(redis.asyncio, self._class.__name__), **options)
        try:
            pool.make_connection()
        except TypeError as error:
            raise SetupError(f"an option of the Redis URL is not for asyncio: {error}") from None
        return pool

    def _options_for(self, node: Node, **changes: Any) -> dict[str, Any]:
        where = {} if "path" in self._options else {"host": node[0], "port": node[1]}
        return {**self._options, **where, **changes}

    def recall(self, key: str) -> Node | None:
        """What `locate` would say, unless it would have to ask a server."""
        if not self.topology:
            return self._seeds[0]
        if known := self._primary:
            return known[0] if time.monotonic() < known[1] else None
        return slots[key_slot(key.encode())] if (slots := self._slots) else None

    def locate(self, key: str) -> Node:
        """The primary that holds that key. It is remembered until `forget` is called."""
        if node := self.recall(key):
            return node
        if self._service:
            return self._find_primary()
        slot = key_slot(key.encode())
        if node := self._find_slots()[slot]:
            return node
        raise Unavailable(f"no node of the cluster at {self} serves slot {slot}")

    def primaries(self) -> list[Node]:
        if self.topology == "cluster":
            return sorted({node for node in self._slots or self._find_slots() if node})
        return [self.locate("")]

    def forget(self, ask_first: Node | None = None) -> None:
        """Look keys up afresh: a server has failed, or a slot has moved to `ask_first`."""
        self._primary, self._slots = None, []
        if ask_first and self.topology == "cluster":
            self._seeds = list(dict.fromkeys([ask_first, *self._seeds]))

    def _find_primary(self) -> Node:
        known = self._primary[0] if self._primary else None

        def ask(sentinel: Node) -> Node:
            command = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service
            host, port = self._ask(sentinel, command, self._service, db=0, **self._login)
            named = host.decode(), int(port)
            # A Sentinel may have missed a failover. HELLO gives the role, and every ACL allows it.
            if named != known and b"master" not in self._ask(named, ("HELLO", 2), "role"):
                raise Unavailable("it names {}:{}, which is a replica".format(*named))
            return named

        node: Node = self._ask_seeds(ask, fallback=known)
        self._primary = node, time.monotonic() + _SENTINEL_CHECK_S
        return node

    def _find_slots(self) -> list[Node | None]:
        slots: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        ranges = self._ask_seeds(lambda node: self._ask(node, ("CLUSTER", "SLOTS"), "slots"))
        for first, last, *holders in ranges:
            nodes = [(host.decode() if host else self._seeds[0][0], p) for host, p, *_ in holders]
            slots[first : last + 1] = nodes[:1] * (last + 1 - first)
            self._seeds = list(dict.fromkeys(self._seeds + nodes))
        self._slots = slots
        return slots

    def _ask_seeds(self, ask: Callable[[Node], Any], fallback: Node | None = None) -> Any:
        """The first answer that any known node gives. That node is asked first next time."""
        for node in self._seeds:
            try:
                answer = ask(node)
                self._seeds = list(dict.fromkeys([node, *self._seeds]))
                return answer
            except Unavailable as error:
                cause = str(error)
        if fallback:
            return fallback
        raise Unavailable(f"cannot find the primary through the {self.topology} at {self}: {cause}")

    def _ask(self, node: Node, command: Command, wanted: str, **options: Any) -> Any:
        connection = self.connection(node, socket_timeout=1, socket_connect_timeout=1, **options)
        try:
            connection.send_command(*command)
            if answer := connection.read_response():
                return answer
            raise Unavailable(f"it knows no {wanted}")
        except redis.RedisError as error:
            raise self._lasting(error) or Unavailable(str(error)) from None
        finally:
            connection.disconnect()

    def outage(self, error: Exception, in_doubt: bool) -> TallybayesError:
        """What to raise when a connection has failed."""
        self.forget()
        cause = str(error).rstrip(".") or "it did not answer in time"
        passing = Unavailable(f"cannot reach Redis at {self}: {cause}", in_doubt=in_doubt)
        return self._lasting(error) or passing

    def _lasting(self, error: Exception) -> SetupError | None:
        """The cause, if that connection error is one that no wait will cure."""
        if isinstance(error.__cause__, redis.RedisError):
            error = error.__cause__  # redis-py 5 wraps those of an asyncio Unix socket's login
        if isinstance(error, redis.AuthenticationError):
            return SetupError(f"Redis at {self} refused the user name or password")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return SetupError(f"the TLS certificate of {self} is not trusted: {error}")
        if isinstance(error, redis.ResponseError) and code_of(error) not in _PASSING:
            return SetupError(f"Redis at {self} refused the connection: {error}")
        return None

    def refusal(self, error: Exception, command: Command, in_doubt: bool) -> TallybayesError:
        """What to raise for an error reply, by who must act."""
        code = code_of(error)
        text = str(error) if str(error).startswith(code) else f"{code} {error}"
        # The second is what Redis 7.0 tells a blocked read whose stream is deleted.
        if code == "NOGROUP" or (code == "UNBLOCKED" and "no longer exists" in text):
            return NoSuchModel("the model's streams, or their consumer groups, do not exist")
        if code in ("MOVED", "CROSSSLOT") and self.topology != "cluster":
            advice = "start the URL with redis+cluster://, or for TLS with rediss+cluster://"
            return SetupError(f"Redis at {self} is a node of a cluster: {advice}")
        if code in _PASSING:
            return Unavailable(f"Redis at {self} says: {text}", in_doubt=in_doubt)
        return SetupError(f"Redis at {self} refused {name_of(command)}: {text}")


def _secure(options: dict[str, Any]) -> None:
    """Have the host's name checked. Read the TLS files now, or a bad one passes for an outage."""
    # Before 6.0, redis-py trusts any certificate of a trusted authority.
    options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    key, password = options.get("ssl_keyfile"), options.get("ssl_password", "")
    readers: dict[str, Callable[[str], object]] = {
        "ssl_ca_certs": context.load_verify_locations,
        "ssl_ca_path": os.listdir,
        "ssl_keyfile": os.stat,
        "ssl_certfile": lambda path: context.load_cert_chain(path, key, password),
    }
    for name in filter(options.get, readers):
        try:
            readers[name](options[name])
        except OSError as error:
            cause = f"{options[name]} cannot be used: {error.strerror}"
            raise SetupError(f"the Redis URL's {name}: {cause}") from None


# Redis checks a permission only for a call of the right length. Other commands can take 7 words.
_FIXED_LENGTHS = {
    1: "TIME",
    2: "GET, HGETALL, HKEYS, HLEN, PERSIST, STRLEN, TYPE, XLEN, ZCARD",
    3: "APPEND, HEXISTS, HGET, HSTRLEN, RENAME, XINFO GROUPS, ZRANK, ZSCORE",
    4: "GETRANGE, HINCRBY, XINFO CONSUMERS, ZCOUNT, ZINCRBY, ZREMRANGEBYRANK, ZREMRANGEBYSCORE",
    5: "XGROUP DELCONSUMER",
}
_SCRIPTS: dict[object, "Script"] = {}  # by SHA-1


class Script:
    """A file in `lua/`, after the libraries that it uses. `prelude.lua` says how they are named."""

    def __init__(self, name: str, *libraries: str) -> None:
        code = "".join(dict.fromkeys(_sources(name, "prelude", *libraries)))
        self.name, self.keys = name, _declared("KEYS", code)
        # Taken from the source, so that the check before the first write cannot miss one.
        calls = re.findall(r"\bcall(?:_with)?\('([A-Z]+)'(?:, '([A-Z]+)')?", code)
        self.commands = sorted({" ".join(call).strip() for call in calls})
        samples = ", ".join(map(_sample_call, self.commands))
        self.source = f"local function sample_calls(k) return {{{samples}}} end\n{code}"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        _SCRIPTS[self.sha] = self

    def __call__(self, keys: list[str], /, *lists: Sequence[Argument], **options: Any) -> Command:
        """A call that passes `options` as JSON, then each list after its length."""
        arguments: list[Argument] = [json.dumps(options) if options else "{}"]
        for items in lists:
            arguments.append(len(items))
            arguments += items
        return ("EVALSHA", self.sha, len(keys), *keys, *arguments)


def _sources(path: str, *libraries: str) -> Iterator[str]:
    code = (files(__package__) / "lua" / f"{path}.lua").read_text("utf-8")
    for library in [*libraries, *_declared("uses", code)]:
        yield from _sources(f"lib/{library}")
    yield code


def _declared(field: str, code: str) -> list[str]:
    lines = re.findall(rf"(?m)^-- {field}  +(?:<.*>)?(.*)", code)
    return list(dict.fromkeys(" ".join(lines).replace(",", " ").split()))


def _sample_call(command: str) -> str:
    """A Lua table: the command's name, then a call of it with the key `k` for each argument."""
    words = list(map(repr, command.split()))
    length = next((n for n, names in _FIXED_LENGTHS.items() if command in names.split(", ")), 7)
    return "{" + ", ".join([repr(command), *words, *"k" * (length - len(words))]) + "}"


def with_source(command: Command) -> Command:
    """The same call, for a server that does not have the script yet."""
    return type(command)(("EVAL", _SCRIPTS[command[1]].source, *command[2:]))


def name_of(command: Command) -> str:
    """What to call a command in a message."""
    return f"the {_SCRIPTS[command[1]].name} script" if command[0] == "EVALSHA" else str(command[0])


class BulkyCommand(tuple[Any, ...]):
    """A command with megabytes in a memoryview, which are sent from where they lie."""


def _pieces(command: Sequence[Any]) -> Iterator[bytes | memoryview]:
    """Encode a command without copying its large arguments."""
    yield b"*%d\r\n" % len(command)
    for is_bulky, run in groupby(command, lambda argument: type(argument) is memoryview):
        if is_bulky:
            yield from chain.from_iterable((b"$%d\r\n" % len(v), v, b"\r\n") for v in run)
        else:
            yield pack_command(tuple(run)).partition(b"\n")[2]


class _Connection(NamedTuple):
    socket: AbstractConnection
    scripts: set[object]  # whose source it has sent

    def send(self, commands: Sequence[Command]) -> None:
        ready: Iterable[Any] = map(self._loading, commands)
        if BulkyCommand in map(type, commands):
            packed: Iterable[object] = chain.from_iterable(map(_pieces, ready))
        else:
            packed = [b"".join(map(pack_command, ready))]
        self.socket.send_packed_command(packed, check_health=False)

    def read(self) -> Any:
        try:
            return self.socket.read_response()
        except redis.ResponseError as error:
            return error

    def _loading(self, command: Command) -> Command:
        if command[0] != "EVALSHA" or command[1] in self.scripts:
            return command
        self.scripts.add(command[1])
        return with_source(command)


class Transport:
    """Safe across threads and forks. Each call borrows a connection, or opens one more."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._start_afresh()

    def _start_afresh(self) -> None:
        most, self._pid = self._address.max_connections, os.getpid()
        self._idle = defaultdict[Node, list[_Connection]](list)
        self._turns = threading.Semaphore(most) if most else nullcontext()

    def exchange(
        self, node: Node, commands: Sequence[Command], overdue_s: float | None = None
    ) -> list[Any]:
        """Run commands in one round trip. An error reply takes its command's place in the list.

        An idle Redis checks the timeouts of blocked commands only ten times a second; with
        `overdue_s`, it is then woken to do so.
        """
        if self._pid != os.getpid():
            self._start_afresh()
        replies, woken = [], 0
        with self._turns:
            connection = self._borrow(node)
            try:
                connection.send(commands)
                for command in commands:
                    if command[0] in ("BLPOP", "XREADGROUP"):
                        if overdue_s and not connection.socket.can_read(timeout=overdue_s):
                            connection.send([("TIME",)])
                            woken += 1
                        # A short timeout is for a server that hangs, not for one told to wait.
                        if self._address.socket_timeout < 2 * LONGEST_BLOCK_S:
                            connection.socket.can_read(timeout=LONGEST_BLOCK_S)
                    replies.append(connection.read())
                for _ in range(woken):
                    connection.read()
            except (redis.RedisError, OSError) as error:
                refused = isinstance(error, redis.BusyLoadingError) and not replies
                raise self._address.outage(error, in_doubt=not refused) from None
            self._idle[node].append(connection)
        return replies

    def start(self, node: Node, command: Command) -> Callable[[float], list[Any]]:
        """Send a command. Returns a way to wait some seconds for a list of its reply, if any."""
        connection = self._borrow(node)
        with self._failing(in_doubt=True):
            connection.send([command])

        def wait(seconds: float) -> list[Any]:
            with self._failing(in_doubt=True):
                if not connection.socket.can_read(timeout=seconds):
                    return []
                reply = connection.read()
            self._idle[node].append(connection)
            return [reply]

        return wait

    def close(self) -> None:
        idle, self._idle = self._idle, defaultdict(list)
        for connection in chain(*idle.values()):
            connection.socket.disconnect()

    def _borrow(self, node: Node) -> _Connection:
        with suppress(IndexError):
            while connection := self._idle[node].pop():
                # Anything to read on an idle connection means that the server has closed it.
                with suppress(redis.RedisError):
                    if not connection.socket.can_read():
                        return connection
                connection.socket.disconnect()
        socket = self._address.connection(node)
        with self._failing(in_doubt=False):
            socket.connect()
        return _Connection(socket, set())

    @contextmanager
    def _failing(self, in_doubt: bool) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise self._address.outage(error, in_doubt) from None


class Resend(NamedTuple):
    commands: Sequence[Command]
    places: slice  # of their replies
    others_ran: bool
    after_s: float = 0.0

    @contextmanager
    def noting_doubt(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as outage:
            raise Unavailable(str(outage), in_doubt=outage.in_doubt or self.others_ran) from None


class Link(NamedTuple):
    address: Address
    transport: Transport
    key: str | Node  # any key of the slot; or a server, for commands that have no key
    patience_s: float  # with a slot that is being moved

    @property
    def node(self) -> Node:
        return self.address.locate(self.key) if isinstance(self.key, str) else self.key

    def call(self, *command: str | bytes | int | float) -> Any:
        return self.pipeline([command])[0]

    def run(self, command: Command) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands in order, in one round trip."""
        return self.resolve(commands, self.transport.exchange(self.node, commands))

    def start(self, command: Command) -> Callable[[], Any]:
        """Send a command, to work on while Redis runs it. Returns a way to wait for its reply."""
        reply_within = self.transport.start(self.node, command)

        def wait() -> Any:
            if not (replies := reply_within(self.address.socket_timeout)):
                raise self.address.outage(TimeoutError(), in_doubt=True)
            return self.resolve([command], replies)[0]

        return wait

    def scan(self, command: Command, *options: str | int) -> Iterator[list[bytes]]:
        """The pages of a SCAN or an HSCAN, which may give an item twice."""
        cursor = None
        while cursor != b"0":
            cursor, page = self.call(*command, cursor or 0, *options)
            yield page

    def resolve(self, commands: Sequence[Command], replies: list[Any]) -> list[Any]:
        """Deal with the error replies, or raise."""
        if any(map(isinstance, replies, repeat(Exception))):
            for resend in self.resends(commands, replies, self.transport.close):
                time.sleep(resend.after_s)
                with resend.noting_doubt():
                    replies[resend.places] = self.transport.exchange(self.node, resend.commands)
        return replies

    def resends(
        self, commands: Sequence[Command], replies: list[Any], disconnect: Callable[[], object]
    ) -> Iterator[Resend]:
        """What to send again, until no error is left: to load a script, or follow a moving slot.

        The caller puts each one's replies in their places.
        """
        deadline, redirected = time.monotonic() + self.patience_s, False
        while failed := [at for at, reply in enumerate(replies) if isinstance(reply, Exception)]:
            first, error = failed[0], replies[failed[0]]
            code, tail = code_of(error), slice(first, None)
            if code == "MOVED":
                host, _, port = str(error).split()[-1].rpartition(":")
                self.address.forget(ask_first=(host, int(port)) if host else None)
            elif code in _DEMOTED:  # its host name may now lead to the new primary
                disconnect()
                self.address.forget()
            # Only the tail of a pipeline can be sent again without changing the order.
            is_moving = code in _MOVING and self.address.topology == "cluster"
            may_resend = is_moving and len(failed) == len(commands) - first
            if code == "NOSCRIPT":
                loading = [with_source(commands[first])]
                yield Resend(loading, slice(first, first + 1), len(commands) > 1)
            elif may_resend and code == "MOVED" and not redirected:
                redirected = True
                yield Resend(commands[tail], tail, first > 0)
            elif may_resend and time.monotonic() < deadline:
                yield Resend(commands[tail], tail, first > 0, after_s=0.02)
            else:
                raise self.address.refusal(error, commands[first], len(failed) < len(commands))
