"""`Transport` for asyncio, on a fixed number of connections. Nothing is ever retried.

Commands that return at once share one connection to each server, and those of concurrent callers
travel in one round trip. Blocking commands get a few connections of their own.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import redis
from redis.asyncio import Connection

from tallybayes.store.address import Address, Node
from tallybayes.store.connection import BLOCKING, LONGEST_BLOCK_S, Packer
from tallybayes.store.script import Command

T = TypeVar("T")

_BLOCKING_CONNECTIONS = 8  # to each server
_THREADS = 2  # for synchronous code; each may hold a connection
_CALLS_PER_TRIP = 1000
# redis-py 8 renamed it.
_CAN_READ = "can_read" if hasattr(Connection, "can_read") else "can_read_destructive"


class _Call(NamedTuple):
    commands: Sequence[Command]
    replies: asyncio.Future[list[Any]]


class AsyncConnection:
    """Only its own task touches the socket, so a cancelled caller cannot leave a reply unread."""

    def __init__(self, address: Address, node: Node) -> None:
        self.task: asyncio.Task[None] | None = None  # while there are calls
        self.is_stale = False  # it is to be opened afresh before its next use
        self._address = address
        self._socket = address.async_connection(node)
        self._packer = Packer()
        self._queue: list[_Call] = []

    def exchange(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """Run commands after those of earlier calls. An error reply takes its command's place."""
        loop = asyncio.get_running_loop()
        self._queue.append(call := _Call(commands, loop.create_future()))
        self.task = self.task or loop.create_task(self._run())
        return call.replies

    async def close(self) -> None:
        while self.task:
            await asyncio.wait([self.task])
        await self._socket.disconnect(nowait=True)

    async def _run(self) -> None:
        try:
            while self._queue:
                calls, self._queue = self._queue[:_CALLS_PER_TRIP], self._queue[_CALLS_PER_TRIP:]
                await self._round_trip(calls)
        finally:
            self.task = None

    async def _round_trip(self, calls: list[_Call]) -> None:
        loop, limit_s, sent = asyncio.get_running_loop(), self._address.socket_timeout, False
        try:
            async with asyncio.timeout(limit_s) as timer:
                await self._connect()
                calls = [call for call in calls if not call.replies.cancelled()]
                commands = [command for call in calls for command in call.commands]
                block_s = LONGEST_BLOCK_S if any(c[0] in BLOCKING for c in commands) else 0
                timer.reschedule(loop.time() + limit_s + block_s)
                sent = True
                await self._socket.send_packed_command(self._packer.pack(commands), False)
                for call in calls:
                    replies = [await self._read() for _ in call.commands]
                    if not call.replies.done():
                        call.replies.set_result(replies)
        except (redis.RedisError, OSError) as error:
            self._fail(calls if sent else [], error, in_doubt=True)
            # Those behind it would each wait as long again.
            unsent, self._queue = calls + self._queue, []
            self._fail(unsent, error, in_doubt=False)
            await self._socket.disconnect(nowait=True)
        except BaseException:
            for call in calls + self._queue:
                call.replies.cancel()
            await self._socket.disconnect(nowait=True)
            raise

    async def _connect(self) -> None:
        socket, usable = self._socket, False
        if socket.is_connected and not self.is_stale:
            # Anything to read on an idle connection means that the server has closed it.
            with suppress(redis.RedisError):
                usable = not await getattr(socket, _CAN_READ)()
        if not usable:
            self._packer, self.is_stale = Packer(), False
            await socket.disconnect(nowait=True)
            await socket.connect()

    async def _read(self) -> Any:
        try:
            return await self._socket.read_response(disconnect_on_error=False)
        except (redis.ResponseError, redis.BusyLoadingError) as error:
            return error

    def _fail(self, calls: list[_Call], error: Exception, in_doubt: bool) -> None:
        for call in calls:
            if not call.replies.done():
                call.replies.set_exception(self._address.outage(error, in_doubt))


class AsyncTransport:
    """For one event loop at a time."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._threads = ThreadPoolExecutor(_THREADS, "tallybayes")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._connections: dict[Node, list[AsyncConnection]] = {}  # the shared one comes first
        self._lookup: asyncio.Future[Node] | None = None
        self._most = 1 + _BLOCKING_CONNECTIONS
        if address.max_connections:
            self._most = min(self._most, address.max_connections - _THREADS)

    async def locate(self, key: str) -> Node:
        """`Address.locate`. Callers share one lookup, and go on in the order that they came."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._connections, self._lookup = loop, {}, None
        while self._lookup or not (node := self._address.recall(key)):
            if not self._lookup:
                self._lookup = loop.run_in_executor(None, self._address.locate, key)
                self._lookup.add_done_callback(self._end_lookup)
            await asyncio.shield(self._lookup)
        return node

    def shared(self, node: Node) -> AsyncConnection:
        """For commands that do not block."""
        if node not in self._connections:
            self._connections[node] = [AsyncConnection(self._address, node)]
        return self._connections[node][0]

    def spare(self, node: Node) -> AsyncConnection | None:
        """An idle connection, for a command that blocks; None if all are in use."""
        self.shared(node)
        connections = self._connections[node]
        for connection in connections[1:]:
            if not connection.task:
                return connection
        if len(connections) >= self._most:
            return None
        connections.append(AsyncConnection(self._address, node))
        return connections[-1]

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run code that uses the synchronous transport."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def reconnect(self) -> None:
        for connections in self._connections.values():
            for connection in connections:
                connection.is_stale = True

    async def close(self) -> None:
        """Calls that are under way finish first."""
        if asyncio.get_running_loop() is self._loop:
            for connection in [each for some in self._connections.values() for each in some]:
                await connection.close()

    def _end_lookup(self, lookup: asyncio.Future[Node]) -> None:
        self._lookup = None
        lookup.exception()  # it is no news if all its callers have gone
