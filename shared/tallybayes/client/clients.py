"""The two clients. Each method is written once, for `AsyncClient`; `Client` runs it blocking."""

import copy
import math
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial, wraps
from numbers import Real
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tallybayes.client import core
from tallybayes.client.asynchronous import AsyncChannel, AsyncTransport, BatchingCaller
from tallybayes.client.core import Caller, Channel, RejectedRows, RequestOptions, one_row
from tallybayes.data.schema import Features, Table, with_label
from tallybayes.errors import InputError, SpecError
from tallybayes.learning.prediction import Prediction, Predictions, check_top
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.store import catalog
from tallybayes.store.database import PREFIX, Store
from tallybayes.store.review import PAGE, QueuePage, StoredId, read_id, read_queue
from tallybayes.store.rows import id_field
from tallybayes.store.status import ModelStatus
from tallybayes.values import quote
from tallybayes.wire.entries import check_context

P = ParamSpec("P")
T = TypeVar("T")


class BaseClient:
    def __init__(
        self,
        url: str,
        model: str,
        *,
        timeout: float = 5.0,
        prefix: str = PREFIX,
        max_backlog: int = core.MAX_BACKLOG,
    ) -> None:
        self.timeout = _check_number("timeout", timeout, least=0)
        self._max_backlog = _check_number("max_backlog", max_backlog, least=1)
        self._is_borrowing = False  # another client's connections
        self._bind(self._open(Store.open(url, model, prefix)))

    def for_model(self, name: str) -> Self:
        """A client for another model, on this one's connections. It needs no closing."""
        other = copy.copy(self)
        other._is_borrowing = True
        other._bind(replace(self._channel, store=Store(self._store.database, name)))
        return other

    def _open(self, store: Store) -> Channel:
        return Channel(store)

    def _bind(self, channel: Channel) -> None:
        self._channel, self._store = channel, channel.store
        self._spec: Spec | None = None  # as last read
        self._publisher = core.Publisher(channel, self._max_backlog)
        caller = BatchingCaller if isinstance(channel, AsyncChannel) else Caller
        self._caller = caller(channel, self._max_backlog)

    async def _id_field(self) -> str:
        if not (self._spec and self._spec.id_field):
            self._spec = await self._channel.existing_spec()
        return id_field(self._spec, self._store.model)

    def _options(
        self, explain: bool, timeout: float | None, top: int | None, keep: bool, context: str | None
    ) -> RequestOptions:
        timeout = self.timeout if timeout is None else _check_number("timeout", timeout)
        context = None if context is None else check_context(context)
        return RequestOptions(bool(explain), timeout, check_top(top), bool(keep), context)


class AsyncClient(BaseClient):
    """The methods of `Client`, awaitable, for use on one event loop at a time.

    However many calls wait, it needs only a few connections, and no wait holds up another call.
    """

    def _open(self, store: Store) -> Channel:
        return AsyncChannel(store, AsyncTransport(store.database))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if not self._is_borrowing:
            await self._channel.close()

    async def create(self, spec: Spec | Mapping[str, Any]) -> bool:
        """Create the model. Returns False if it exists with this spec; another spec is an error."""
        self._spec = None
        return (await self._channel.in_thread(partial(catalog.create, spec=_as_spec(spec))))[1]

    async def update(self, spec: Spec | Mapping[str, Any], *, yes: bool = False) -> list[str]:
        """Change the spec of the live model, where that needs no recount. Returns the changes.

        One that deletes something stored, such as a shorter `history`, needs `yes=True`.
        """
        return await self._channel.in_thread(partial(catalog.update, spec=_as_spec(spec), yes=yes))

    async def status(self) -> dict[str, Any]:
        """Counts, accuracy and backlog, under the keys of `tallybayes status --json`."""
        return (await self._channel.in_thread(ModelStatus.read)).to_dict()

    async def delete(self) -> None:
        """Remove the model, with its streams and all that it has learned."""
        self._spec = None
        await self._channel.in_thread(catalog.delete)

    async def learn(self, x: Features, y: object = None) -> None:
        """Send one event. Without `y`, the label is in the row."""
        await self._publisher.send(one_row(x if y is None else with_label(x, y)))

    async def learn_many(self, rows: Table) -> int:
        """Send rows, tuples, a dict of columns or a DataFrame, labels included.

        Returns how many rows went. If it stops early, `PublishError` says how many arrived.
        """
        bulk = core.Bulk(self._publisher)
        await bulk.send(_check_table(rows))
        return bulk.sent

    async def label(self, id: str | int, label: object) -> None:
        """Give the truth for an id that was predicted or learned. A second label corrects."""
        await self._publisher.send(one_row({await self._id_field(): id, LABEL_ALIAS: label}))

    async def forget(self, id: str | int) -> None:
        """Take out the row learned under that id, and erase it."""
        await self._publisher.send(one_row({await self._id_field(): id}, "forget"))

    async def withdraw(self, id: str | int) -> None:
        """Take back the label of an id. Its row stays, and waits in the review queue."""
        await self._publisher.send(one_row({await self._id_field(): id}, "withdraw"))

    async def review(
        self, limit: int = PAGE, *, cursor: str | None = None, reviewer: str | None = None
    ) -> QueuePage:
        """The oldest rows that wait for a label. A `reviewer` reserves them for a minute."""
        return await self._channel.in_thread(lambda s: read_queue(s, limit, cursor, reviewer))

    async def get(self, id: str | int) -> StoredId | None:
        """An id's row, its label and the answer that was served; None if nothing is stored."""
        return await self._channel.in_thread(partial(read_id, id=id))

    async def wait(self, timeout: float | None = None) -> RejectedRows:
        """Wait until all that this client has sent is committed. Returns the rows rejected.

        With no `timeout`, it waits for as long as the trainers make progress, and 30 s more.
        """
        timeout = None if timeout is None else _check_number("timeout", timeout)
        return await self._publisher.wait(timeout)

    async def predict(
        self,
        x: Features,
        *,
        explain: bool = False,
        timeout: float | None = None,
        top: int | None = None,
        keep: bool = True,
        context: str | None = None,
    ) -> Prediction:
        """Classify one row. If the row is bad, the status is `error`.

        `top` gives only so many classes, likeliest first. `keep=False` records no id as served.
        `context` comes back in the answer.
        """
        return await self._caller.predict(x, self._options(explain, timeout, top, keep, context))

    async def predict_many(
        self,
        rows: Table,
        *,
        explain: bool = False,
        timeout: float | None = None,
        top: int | None = None,
        keep: bool = True,
        context: str | None = None,
    ) -> Predictions:
        """Classify rows, tuples, a dict of columns or a DataFrame, in order."""
        options = self._options(explain, timeout, top, keep, context)
        return await self._caller.predict_many(_check_table(rows), options)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """That method, with its signature and docstring. It may use only what `BaseClient` has."""

    @wraps(method, assigned=("__name__", "__doc__", "__annotations__"))
    def run(*args: Any, **kwargs: Any) -> T:
        return core.run_blocking(method(*args, **kwargs))

    run.__qualname__ = f"Client.{method.__name__}"
    return run


class Client(BaseClient):
    """Sends events to one model and asks it questions. Safe to share between threads.

    `timeout` is how long to wait for an answer. A bulk send holds back while over `max_backlog`
    rows wait for a trainer. No write is ever retried unseen: see `Unavailable.in_doubt`.
    """

    close = _blocking(AsyncClient.close)
    create = _blocking(AsyncClient.create)
    update = _blocking(AsyncClient.update)
    status = _blocking(AsyncClient.status)
    delete = _blocking(AsyncClient.delete)
    learn = _blocking(AsyncClient.learn)
    learn_many = _blocking(AsyncClient.learn_many)
    label = _blocking(AsyncClient.label)
    forget = _blocking(AsyncClient.forget)
    withdraw = _blocking(AsyncClient.withdraw)
    review = _blocking(AsyncClient.review)
    get = _blocking(AsyncClient.get)
    wait = _blocking(AsyncClient.wait)
    predict = _blocking(AsyncClient.predict)
    predict_many = _blocking(AsyncClient.predict_many)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# What a caller passes is checked, so that a slip is an error and never a silent no-op.


def _check_number(name: str, value: Any, least: float = -math.inf) -> float:
    if not (isinstance(value, Real) and float(value) >= least):  # which NaN is not
        wanted = "a number" if least == -math.inf else f"a number, {least:g} or more"
        raise InputError(f"{name} must be {wanted}, and is {quote(value)}")
    return float(value)


def _check_table(rows: Table) -> Table:
    if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
        advice = "pass rows, a dict of columns or a DataFrame"
        raise InputError(f"{quote(rows)} is no table: {advice}", "malformed")
    return rows


def _as_spec(spec: Spec | Mapping[str, Any]) -> Spec:
    if not isinstance(spec, Spec | Mapping):
        raise SpecError(f"{quote(spec)} is no spec: pass a mapping, or Spec.load(path)")
    return Spec.of(spec)
