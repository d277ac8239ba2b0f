"""Lines, tables, charts and questions. Users' text is shown, and never obeyed."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tallybayes.errors import InputError

# Control characters, those that reorder a line, and what stands for undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_FILE = re.compile(f"(?![\t\n]){_UNSAFE.pattern}")
_LEVELS = " ▁▂▃▄▅▆▇█"


def printable(text: object, lines: bool = False) -> str:
    pattern = _UNSAFE_IN_FILE if lines else _UNSAFE
    return pattern.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def note(*lines: str) -> None:
    """For people, beside the output proper."""
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def emit(report: object) -> None:
    print(json.dumps(report, allow_nan=False))


def conclude(as_json: bool, report: object, *lines: str) -> None:
    """A command's result, for programs or for people."""
    if as_json:
        emit(report)
    else:
        say(*lines)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def console(stderr: bool = False) -> Console:
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=200 if piped else None
    )


def show(*parts: RenderableType, stderr: bool = False) -> None:
    out = console(stderr)
    for part in parts:
        with out.capture() as captured:
            out.print(part)
        lines = (line.rstrip() for line in captured.get().splitlines())
        print("\n".join(lines), file=sys.stderr if stderr else sys.stdout, flush=True)


@contextmanager
def counting(
    doing: str, rows: int, shown: bool = True, unit: str = "rows"
) -> Iterator[Callable[[int], None]]:
    """A progress bar, on a terminal only. Call what it gives with each further number of rows."""
    errors, hidden = console(stderr=True), not (shown and sys.stderr.isatty())
    with Progress(console=errors, transient=True, disable=hidden, redirect_stdout=False) as drawn:
        yield partial(drawn.advance, drawn.add_task(f"{doing} {rows:,} {unit}", total=rows))


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(value), style)


def table(header: Sequence[object], rows: Iterable[Sequence[object]], left: int = 1) -> Table:
    """The first `left` columns are words, and the rest figures."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, name in enumerate(header):
        drawn.add_column(text(name), justify="left" if at < left else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*map(text, row))
    return drawn


def grid(rows: Iterable[Sequence[object]]) -> Table:
    drawn = Table.grid(padding=(0, 2))
    for row in rows:
        drawn.add_row(*map(text, row))
    return drawn


def bar(share: float, style: str = "cyan", width: int = 24) -> Text:
    filled = round(min(max(share, 0), 1) * width)
    return Text.assemble(("█" * filled, style), ("·" * (width - filled), "dim"))


def probability_bars(probabilities: Mapping[str, float], most: int = 10) -> Table:
    ranked = sorted(probabilities.items(), key=lambda item: -item[1])[:most]
    return grid((f"  {label}", bar(share), f"{share:.4f}") for label, share in ranked)


def weights_table(report: Mapping[str, Any], most: int = 30) -> Table:
    """The learned weights, largest first, and then the prior's."""
    ranked = sorted(report["weights"].items(), key=lambda item: -item[1])
    shown = [*ranked[:most], ("(the prior)", report["prior_weight"])]
    widest = max(1, *(weight for _, weight in shown))
    rows = [(name, bar(weight / widest), f"{weight:.2f}") for name, weight in shown]
    heading = f"{most} of {len(ranked):,} features" if len(ranked) > most else "feature"
    return table([heading, "", "weight"], rows, left=2)


def sparkline(shares: Sequence[float]) -> Text:
    return Text("".join(_LEVELS[max(round(share * 8), 1)] for share in shares), "cyan")


def chart(shares: Sequence[float], height: int = 5) -> Table:
    """Columns of blocks, from a round figure under the least of them up to 100%."""
    floor = min(int(min(shares) * 10) / 10, 0.9)
    steps = [max(round((share - floor) / (1 - floor) * 8 * height), 1) for share in shares]
    axis = {height - 1: percent(1), 0: percent(floor)}
    return grid(
        (
            axis.get(row, "").rjust(6),
            Text("".join(2 * _LEVELS[min(max(n - 8 * row, 0), 8)] for n in steps), "cyan"),
        )
        for row in reversed(range(height))
    )


def show_rows(columns: Mapping[str, Mapping[str, int]], stderr: bool) -> None:
    """A table of rows by class, with the largest first. Empty columns are left out."""
    columns = {name: rows for name, rows in columns.items() if rows}
    labels = sorted({label for rows in columns.values() for label in rows})
    counts = {label: [rows.get(label, 0) for rows in columns.values()] for label in labels}
    ranked = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    if ranked:
        lines = [(label, *map(number, rows)) for label, rows in ranked]
        show(table(["class", *columns], lines), stderr=stderr)


def ask(question: str, yes: bool) -> None:
    if yes:
        return
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise InputError("nothing was changed" + ("" if answer else "; to go ahead, pass --yes"))
