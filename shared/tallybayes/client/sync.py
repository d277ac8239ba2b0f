"""The client for producers and callers."""

from collections.abc import Mapping
from typing import Any, Self

from tallybayes.client.core import (
    BaseClient,
    BlockingChannel,
    RejectedRows,
    RequestOptions,
    as_spec,
    run_blocking,
)
from tallybayes.data.schema import Features, Table
from tallybayes.learning.prediction import Prediction, Predictions
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.status import ModelStatus


class Client(BaseClient):
    """Sends events to one model and asks it questions. Safe to share between threads.

    `timeout` is how long to wait for an answer. A bulk send holds back while over `max_backlog`
    rows wait for a trainer. No write is ever retried unseen: see `Unavailable.in_doubt`.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._owns_connections:
            self._store.database.close()

    def create(self, spec: Spec | Mapping[str, Any]) -> bool:
        """Create the model. Returns False if it exists with this spec; another spec is an error."""
        self._publisher.spec = None
        return catalog.create(self._store, as_spec(spec))[1]

    def update(self, spec: Spec | Mapping[str, Any], *, yes: bool = False) -> list[str]:
        """Change the spec of the live model, where that needs no recount. Returns the changes.

        One that deletes something stored, such as a shorter `history`, needs `yes=True`.
        """
        return catalog.update(self._store, as_spec(spec), yes=yes)

    def status(self) -> dict[str, Any]:
        """Counts, accuracy and backlog, under the keys of `tallybayes status --json`."""
        return ModelStatus.read(self._store).to_dict()

    def delete(self) -> None:
        """Remove the model, with its streams and all that it has learned."""
        self._publisher.spec = None
        catalog.delete(self._store)

    def learn(self, x: Features, y: object = None) -> None:
        """Send one event. Without `y`, the row holds its own label."""
        run_blocking(self._publisher.learn(x, y))

    def learn_many(self, rows: Table) -> int:
        """Send rows, tuples, a dict of columns or a DataFrame, labels included.

        Returns how many rows went. If it stops early, `PublishError` says how many arrived.
        """
        return run_blocking(self._publisher.learn_many(rows))

    def label(self, id: str | int, label: object) -> None:
        """Give the truth for an id that was predicted or learned. A second label corrects."""
        run_blocking(self._publisher.label(id, label))

    def forget(self, id: str | int) -> None:
        """Take out the row learned under that id, and erase it."""
        run_blocking(self._publisher.forget(id))

    def wait(self, timeout: float | None = None) -> RejectedRows:
        """Wait until all that this client has sent is committed. Returns the rows rejected.

        With no `timeout`, it waits for as long as the trainers make progress, and 30 s more.
        """
        return run_blocking(self._publisher.wait(timeout))

    def predict(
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
        options = RequestOptions.of(explain, timeout, self.timeout, top, keep, context)
        return run_blocking(self._caller.predict(x, options))

    def predict_many(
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
        options = RequestOptions.of(explain, timeout, self.timeout, top, keep, context)
        return run_blocking(self._caller.predict_many(rows, options))

    def _open_channel(self) -> BlockingChannel:
        return BlockingChannel(self._store)
