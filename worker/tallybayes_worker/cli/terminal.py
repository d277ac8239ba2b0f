"""Lines, tables, charts and questions. Users' text is shown, and never obeyed."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from rich import box
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from tallybayes.errors import InputError

Part = RenderableType  # of the output: a line, or something that rich draws

# Control characters, those that reorder a line, and what stands for undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_FILE = re.compile(f"(?![\t\n]){_UNSAFE.pattern}")
_LEVELS = " ▁▂▃▄▅▆▇█"


def printable(text: object, lines: bool = False) -> str:
    pattern = _UNSAFE_IN_FILE if lines else _UNSAFE
    return pattern.sub(lambda match: ascii(match[0])[1:-1], str(text))


def console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 200
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def say(*parts: Part, stderr: bool = False) -> None:
    for part in parts:
        if isinstance(part, str):
            shown = printable(part)
        else:
            with (screen := console(stderr)).capture() as drawn:
                screen.print(part)
            shown = "\n".join(line.rstrip() for line in drawn.get().splitlines())
        print(shown, file=sys.stderr if stderr else sys.stdout, flush=True)


def note(*parts: Part) -> None:
    """For people, beside the output proper."""
    say(*parts, stderr=True)


def ask(question: str, yes: bool) -> None:
    if yes:
        return
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        note("")
    if answer.strip().lower() not in ("y", "yes"):
        raise InputError("nothing was changed" + ("" if answer else "; to go ahead, pass --yes"))


@contextmanager
def counting(
    doing: str, rows: int, shown: bool = True, unit: str = "rows"
) -> Iterator[Callable[[int], None]]:
    """A progress bar, on a terminal only. Call what it gives with each further number of rows."""
    errors, hidden = console(stderr=True), not (shown and sys.stderr.isatty())
    with Progress(console=errors, transient=True, disable=hidden, redirect_stdout=False) as drawn:
        yield partial(drawn.advance, drawn.add_task(f"{doing} {rows:,} {unit}", total=rows))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def text(value: object, style: str = "") -> Text:
    """Any value as a cell shows it."""
    if isinstance(value, int | float):
        value = format(value, "," if isinstance(value, int) else ".4g")
    shown = "-" if value is None else value
    return shown if isinstance(shown, Text) else Text(printable(shown), style)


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


def largest_first(amounts: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(amounts.items(), key=lambda item: -item[1])


def probability_bars(probabilities: Mapping[str, float], most: int = 10) -> Table:
    ranked = largest_first(probabilities)[:most]
    return grid((f"  {label}", bar(share), f"{share:.4f}") for label, share in ranked)


def weights_table(weights: Mapping[str, float], prior_weight: float, most: int = 30) -> Table:
    shown = [*largest_first(weights)[:most], ("(the prior)", prior_weight)]
    widest = max(1, *(weight for _, weight in shown))
    rows = [(name, bar(weight / widest), f"{weight:.2f}") for name, weight in shown]
    heading = f"{most} of {len(weights):,} features" if len(weights) > most else "feature"
    return table([heading, "", "weight"], rows, left=2)


def by_class(columns: Mapping[str, Mapping[str, int]]) -> Iterator[Table]:
    """A table of rows by class, if there are any, with the largest first and no empty column."""
    if columns := {name: rows for name, rows in columns.items() if rows}:
        labels = sorted({label for rows in columns.values() for label in rows})
        lines = [(label, *(rows.get(label, 0) for rows in columns.values())) for label in labels]
        yield table(["class", *columns], sorted(lines, key=lambda line: line[1:], reverse=True))


def sparkline(shares: Sequence[float]) -> Text:
    return Text("".join(_LEVELS[max(round(share * 8), 1)] for share in shares), "cyan")


def chart(shares: Sequence[float], height: int = 5) -> Table:
    """Columns of blocks, from a round figure under the least of them up to 100%."""
    floor = min(int(min(shares) * 10) / 10, 0.9)
    steps = [max(round((share - floor) / (1 - floor) * 8 * height), 1) for share in shares]
    axis, rows = {height - 1: percent(1), 0: percent(floor)}, []
    for row in reversed(range(height)):
        blocks = "".join(2 * _LEVELS[min(max(n - 8 * row, 0), 8)] for n in steps)
        rows.append((axis.get(row, "").rjust(6), Text(blocks, "cyan")))
    return grid(rows)
