"""Sending commands and Lua scripts to whichever server holds a key, and reading the raw replies.

A command is sent again only when Redis has said that it did not run it. Every other failure
reaches the caller as `Unavailable`, which tells whether it may have.
"""

import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import chain, groupby, repeat
from typing import Any, NamedTuple

import redis
from hiredis import pack_command
from redis.connection import AbstractConnection

from tallybayes.errors import Unavailable
from tallybayes.store.address import MOVING, Address, Node, code_of, translate

Command = tuple[str | bytes | int | float, ...]
Argument = str | bytes | int

LONGEST_BLOCK_S = 1.0  # that any blocking command asks for
_BLOCKING = ("BLPOP", "XREADGROUP")

_CALL = re.compile(r"\bcall(?:_with)?\('([A-Z]+)'(?:, '([A-Z]+)')?")
# Redis checks a permission only for a call of the right length. Other commands can take 7 words.
_FIXED_LENGTHS = {
    1: ["TIME"],
    2: ["GET", "HGETALL", "HKEYS", "HLEN", "PERSIST", "STRLEN", "TYPE", "XLEN", "ZCARD"],
    3: ["APPEND", "HEXISTS", "HGET", "HSTRLEN", "RENAME", "XINFO GROUPS", "ZRANK", "ZSCORE"],
    4: [
        "GETRANGE",
        "HINCRBY",
        "XINFO CONSUMERS",
        "ZCOUNT",
        "ZINCRBY",
        "ZREMRANGEBYRANK",
        "ZREMRANGEBYSCORE",
    ],
    5: ["XGROUP DELCONSUMER"],
}
_SCRIPTS: dict[object, "Script"] = {}  # by SHA-1


class BulkyCommand(tuple[Any, ...]):
    """A command with megabytes in a memoryview, which are sent from where they lie."""


class Script:
    """A file in `lua/`, after the libraries that it uses. `prelude.lua` says how they are named."""

    def __init__(self, name: str, *libraries: str) -> None:
        code = "".join(dict.fromkeys(_sources(name, "prelude", *libraries)))
        self.keys = list(dict.fromkeys(_declared("KEYS", code)))
        # Taken from the source, so that the check before the first write cannot miss one.
        self.commands = sorted({" ".join(call).strip() for call in _CALL.findall(code)})
        samples = ", ".join(map(_sample_call, self.commands))
        self.name = name
        self.source = f"local function sample_calls(k) return {{{samples}}} end\n{code}"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        _SCRIPTS[self.sha] = self

    def __call__(
        self, keys: Sequence[str], /, *lists: Sequence[Argument], **options: object
    ) -> Command:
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
    return " ".join(lines).replace(",", " ").split()


def with_source(command: Command) -> Command:
    """The same call, for a server that does not have the script yet."""
    return type(command)(("EVAL", _SCRIPTS[command[1]].source, *command[2:]))


def name_of(command: Command) -> str:
    """What to call a command in a message."""
    return f"the {_SCRIPTS[command[1]].name} script" if command[0] == "EVALSHA" else str(command[0])


def _sample_call(command: str) -> str:
    """A Lua table: the command's name, then a call of it with the key `k` for each argument."""
    words = list(map(repr, command.split()))
    length = next((n for n, names in _FIXED_LENGTHS.items() if command in names), 7)
    return "{" + ", ".join([repr(command), *words, *"k" * (length - len(words))]) + "}"


@dataclass
class _Connection:
    socket: AbstractConnection
    scripts: set[object] = field(default_factory=set)  # whose source it has sent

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


def _pieces(command: Sequence[Any]) -> Iterator[bytes | memoryview]:
    """Encode a command without copying its large arguments."""
    yield b"*%d\r\n" % len(command)
    for is_bulky, run in groupby(command, lambda argument: type(argument) is memoryview):
        if is_bulky:
            yield from chain.from_iterable((b"$%d\r\n" % len(v), v, b"\r\n") for v in run)
        else:
            yield pack_command(tuple(run)).partition(b"\n")[2]


class Transport:
    """Safe across threads and forks. Each call borrows a connection, or opens one more."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._start_afresh()

    def _start_afresh(self) -> None:
        most, self._pid = self._address.max_connections, os.getpid()
        self._idle: dict[Node, list[_Connection]] = {}
        self._turns = threading.Semaphore(most) if most else nullcontext()

    def exchange(
        self, node: Node, commands: Sequence[Command], overdue_s: float | None = None
    ) -> list[Any]:
        """Run commands in one round trip.

        An error reply takes its command's place in the list. An idle Redis checks the timeouts
        of blocked commands only ten times a second; with `overdue_s`, it is then woken to do so.
        """
        if self._pid != os.getpid():
            self._start_afresh()
        # A short socket_timeout is for a server that hangs, not for one that was told to wait.
        impatient = self._address.socket_timeout < 2 * LONGEST_BLOCK_S
        replies: list[Any] = []
        with self._turns:
            connection = self._borrow(node)
            try:
                connection.send(commands)
                woken = 0
                for command in commands:
                    if command[0] in _BLOCKING:
                        if overdue_s and not connection.socket.can_read(timeout=overdue_s):
                            connection.send([("TIME",)])
                            woken += 1
                        if impatient:
                            connection.socket.can_read(timeout=LONGEST_BLOCK_S)
                    replies.append(connection.read())
                for _ in range(woken):
                    connection.read()
            except (redis.RedisError, OSError) as error:
                refused = isinstance(error, redis.BusyLoadingError) and not replies
                raise self._address.outage(error, in_doubt=not refused) from None
            self._idle.setdefault(node, []).append(connection)
        return replies

    def start(self, node: Node, command: Command) -> Callable[[float], list[Any]]:
        """Send a command, and return a way to wait for its reply, for some seconds.

        That gives a list with the reply in it, or an empty one if it has not come yet.
        """
        connection = self._borrow(node)
        with self._failing(in_doubt=True):
            connection.send([command])

        def wait(seconds: float) -> list[Any]:
            with self._failing(in_doubt=True):
                if not connection.socket.can_read(timeout=seconds):
                    return []
                reply = connection.read()
            self._idle.setdefault(node, []).append(connection)
            return [reply]

        return wait

    def close(self) -> None:
        idle, self._idle = self._idle, {}
        for connections in idle.values():
            for connection in connections:
                connection.socket.disconnect()

    def _borrow(self, node: Node) -> _Connection:
        with suppress(KeyError, IndexError):
            while True:
                connection = self._idle[node].pop()
                # Anything to read on an idle connection means that the server has closed it.
                with suppress(redis.RedisError):
                    if not connection.socket.can_read():
                        return connection
                connection.socket.disconnect()
        socket = self._address.connection(node)
        with self._failing(in_doubt=False):
            socket.connect()
        return _Connection(socket)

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


@dataclass(frozen=True)
class Link:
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

    def resolve(self, commands: Sequence[Command], replies: list[Any]) -> list[Any]:
        """Deal with the error replies, or raise."""
        if not any(map(isinstance, replies, repeat(Exception))):
            return replies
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
            elif code in ("READONLY", "MASTERDOWN", "CLUSTERDOWN"):
                # It is no longer the primary, and its host name may now lead to the new one.
                disconnect()
                self.address.forget()
            # Only the tail of a pipeline can be sent again without changing the order.
            is_moving = code in MOVING and self.address.topology == "cluster"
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
                name, in_doubt = name_of(commands[first]), len(failed) < len(commands)
                raise translate(error, name, self.address, in_doubt)
