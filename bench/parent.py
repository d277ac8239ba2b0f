"""A parent model: what it gives simulated customers, and what it costs a worker."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bench.data import Data
from bench.latency import asker, percentiles
from bench.models import MODELS, serving
from bench.report import print_table
from bench.service import Live, Service, megabytes
from tallybayes import Client, Model
from tallybayes.store import catalog

LABELS = (0, 10, 30, 100, 300)
_CUSTOMERS = 40
_SHARED, _RENAMED, _ADDED = 10, 2, 2  # of a customer's classes
_CHILD_ROWS = 30

Rows = list[dict[str, Any]]


class Market:
    """Customers of one set of classes, some of which the parent never sees.

    Each has ten of the parent's classes, two of them renamed, and two that the parent lacks.
    No customer has a row that the parent has learned.
    """

    def __init__(self, train: Data, test: Data) -> None:
        self.spec, self._label = train.spec("text"), train.label
        self._random = np.random.default_rng(0)
        classes = self._random.permutation(sorted({*train.frame[train.label]})).tolist()
        cut = max(len(classes) // 10, _ADDED)
        self._added, self._shared = classes[:cut], classes[cut:]
        rows = train.shuffled().rows
        half = len(rows) // 2
        self.parent_rows = [row for row in rows[:half] if row[train.label] in self._shared]
        self._labelled, self._asked = rows[half:], test.rows

    def customer(self) -> tuple[Rows, Rows]:
        """Its rows to learn, in a random order, and those to test on."""
        shared = self._random.permutation(self._shared)[:_SHARED].tolist()
        added = self._random.permutation(self._added)[:_ADDED].tolist()
        names = {name: name for name in shared + added}
        names |= {name: f"our {name}" for name in shared[:_RENAMED]}
        labelled, asked = (
            [row | {self._label: names[y]} for row in rows if (y := row[self._label]) in names]
            for rows in (self._labelled, self._asked)
        )
        return [labelled[at] for at in self._random.permutation(len(labelled))], asked

    def curve(self, model: Model, labelled: Rows, asked: Rows) -> Iterator[float]:
        """The accuracy after each number of labels."""
        truths = np.array([row[self._label] for row in asked], object)
        for start, stop in zip((0, *LABELS), LABELS, strict=False):
            model.learn_many(labelled[start:stop])
            yield float(np.mean(model.predict_many(asked) == truths))


def run(
    service: Service, splits: Sequence[tuple[Data, Data]], runs: int, children: int = MODELS
) -> None:
    """It takes the splits that have classes enough for a customer."""
    for train, test in splits:
        if train.frame[train.label].nunique() >= _SHARED + _ADDED:
            market = Market(train, test)
            accuracy(market, train.name)
            cost(service, market, test, runs, children)


def accuracy(market: Market, name: str) -> None:
    parent = Model(market.spec)
    parent.learn_many(market.parent_rows)
    customers, rows = [market.customer() for _ in range(_CUSTOMERS)], []
    for title, given in (("alone", None), ("with a parent", parent)):
        curves = [[*market.curve(Model(market.spec, parent=given), *each)] for each in customers]
        rows.append([title, *(f"{mean:.3f}" for mean in np.mean(curves, axis=0))])
    print_table(
        f"{name}: the accuracy of {_CUSTOMERS} simulated customers, after so many labels",
        ["", *map(str, LABELS)],
        rows,
    )


def cost(service: Service, market: Market, test: Data, runs: int, children: int) -> None:
    with (
        service.model(market.spec, "trainer") as parent,
        Client(parent.url, "any", timeout=60) as root,
    ):
        parent.client.learn_many(market.parent_rows)
        parent.client.wait()
        parent.stop()
        spec = market.spec.but(parent=parent.name)
        child, plain = Live(parent.url, "tenant-0", spec), Live(parent.url, "tenant-p", market.spec)
        tenants = [root.for_model(f"tenant-{n}") for n in range(1, children)]
        for client in tenants:
            client.create(spec)
        with serving(service) as (worker, _):
            plain.client.learn_many(market.parent_rows)
            for client in [child.client, *tenants]:
                client.learn_many(market.customer()[0][:_CHILD_ROWS])
            for client in [plain.client, child.client, *tenants]:
                client.wait()
                client.predict(test.rows[0])
            memory = megabytes(worker)
            found = [
                [percentiles(asker(live, test), 1000)[0] for live in (child, plain)]
                for _ in range(runs)
            ]
        for client in tenants:
            client.delete()
        for live in (child, plain):
            catalog.delete(live.store)
    both, alone = np.median(found, axis=0)
    print_table(
        f"{children:,} children of one parent in one `serve`, each with {_CHILD_ROWS} labels",
        ["", "measured"],
        [
            ("memory, after every child has answered once", f"{memory:.0f} MB"),
            (
                "median answer of a child; of a plain model like the parent",
                f"{both * 1000:.2f}; {alone * 1000:.2f} ms: {both / alone:.2f} times",
            ),
        ],
    )
