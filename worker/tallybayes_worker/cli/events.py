"""Commands that send events, and the one that shows those rejected."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Annotated

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from typer import Argument, Option

from tallybayes.client.core import BlockingChannel, Bulk, Publisher, RejectedRows, run_blocking
from tallybayes.data.parsers import NO_LIMITS
from tallybayes.data.schema import Schema
from tallybayes.errors import InputError, NoSuchModel, PublishError, TallybayesError, Timeout
from tallybayes.factory import new_classifier
from tallybayes.features.text import without_encoders
from tallybayes.spec import Spec
from tallybayes.store import dead_letters
from tallybayes.store.database import Store
from tallybayes.store.meta import read_meta
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import check_columns
from tallybayes_worker.cli.terminal import console, emit, note, say
from tallybayes_worker.tables.reader import Rejects, TableFile, chunks, open_table
from tallybayes_worker.tables.records import Record, Wanted

Id = Annotated[str, Argument(metavar="ID", help="The value of the spec's id_field.")]

_SHOWN_REASONS = 10


def publish(
    model: o.ModelName,
    file: o.File,
    wait: o.Wait = False,
    skip: Annotated[
        int, Option(min=0, metavar="N", help="Go on after the N rows that an earlier run sent.")
    ] = 0,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    columns: o.Columns = None,
    decimal: o.Decimal = None,
    sheet: o.Sheet = None,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Rows with a bad value are listed here, and kept as dead letters."""
    store, layout = (
        o.open_store(redis, model),
        o.layout(encoding, delimiter, columns, decimal, sheet),
    )
    spec, publisher, rejects = _spec_if_any(store), Publisher(BlockingChannel(store)), Rejects()
    bulk, unreadable = Bulk(publisher), 0
    with (
        _interrupted_by_signals(),
        _saying_how_far(bulk, skip),
        open_table(file, layout, Wanted.of(spec) if spec else Wanted(), note) as table,
        _progress() as progress,
    ):
        bar = progress.add_task("sending", total=table.size)
        for chunk in _screened(table, spec, rejects, skip):
            rows = [record.row for record in chunk if not record.error]
            unreadable += len(chunk) - len(rows)
            run_blocking(bulk.send(rows))
            progress.update(bar, completed=table.position, description=f"{bulk.sent:,} rows sent")
    with _saying_all_was_sent(bulk.sent), _interrupted_by_signals():
        note(*rejects.summary())
        rejected = run_blocking(publisher.wait(None)) if wait else RejectedRows()
    if rejects.count and not rejects.passed and not wait:
        raise InputError(f"{file}: every row was rejected")
    count = max(rejects.count, unreadable + len(rejected))
    if as_json:
        emit({"model": model, "sent": bulk.sent, "rejected": count})
    else:
        is_whole = wait and not (count or rejected.incomplete)
        say(f"sent {bulk.sent:,} rows to {model}" + (", and all are committed" if is_whole else ""))
    if wait:
        _fail_if_rejected(rejected, count, bulk.sent + unreadable)


def label(
    model: o.ModelName,
    id: Id,
    label: Annotated[str, Argument(metavar="LABEL", help="The true class.")],
    wait: o.Wait = False,
    redis: o.Redis = None,
) -> None:
    with o.open_client(redis, model) as client:
        client.label(id, label)
        if wait:
            _fail_if_rejected(client.wait())


def forget(model: o.ModelName, id: Id, wait: o.Wait = False, redis: o.Redis = None) -> None:
    with o.open_client(redis, model) as client:
        client.forget(id)
        if wait:
            _fail_if_rejected(client.wait())


def dead(
    model: o.ModelName,
    replay: Annotated[bool, Option("--replay", help="Move them back to the events.")] = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    store = o.open_store(redis, model)
    read_meta(store)
    if replay:
        moved, kept = dead_letters.replay(store)
        if as_json:
            emit({"model": model, "replayed": moved, "kept": kept})
        else:
            say(f"sent {moved:,} again" + (f"; {kept:,} stay, as they were cut" if kept else ""))
        return
    letters = list(dead_letters.letters(store))
    if as_json:
        emit([letter.to_dict() for letter in letters])
        return
    for letter in letters:
        row = "" if letter.row is None else f" row {letter.row}"
        more = "..." if letter.cut or len(letter.original) > 200 else ""
        say(f"{letter.entry}{row}: {letter.reason}", f"    {letter.original[:200]}{more}")
    note(f"dead letters: {len(letters):,}")


def _fail_if_rejected(rejected: RejectedRows, count: int = 0, rows: int = 1) -> None:
    """`count` also covers the rows that could not be sent."""
    count, reasons = max(count, len(rejected)), rejected.reasons
    if not count and not rejected.incomplete:
        return
    if rows == 1 and rejected:
        raise InputError(f"1 row was rejected: {rejected[0].reason}")
    if reasons:
        note("the trainer's reasons, with how many rows had each:")
        note(*(f"  {n:,}: {reason}" for reason, n in islice(reasons.items(), _SHOWN_REASONS)))
    if len(reasons) > _SHOWN_REASONS:
        note(f"  and {len(reasons) - _SHOWN_REASONS:,} more, which `tallybayes dead` shows")
    doubt = ", and perhaps more: only the latest rejections are kept" if rejected.incomplete else ""
    raise InputError(f"{count:,} of {rows:,} rows were rejected{doubt}")


def _spec_if_any(store: Store) -> Spec | None:
    try:
        return read_meta(store).spec
    except NoSuchModel:
        note(f"there is no model {store.model} yet: the rows go unchecked, and wait for it")
        return None


def _screened(
    table: TableFile, spec: Spec | None, rejects: Rejects, skip: int
) -> Iterator[list[Record]]:
    """The file's records. Bad ones are counted here, where their lines are known."""
    parts = chunks(table)
    first = next(parts, [])
    if spec:
        check_columns(table, first, spec, labelled=True)
        spec = without_encoders(spec)
        schema, classifier = Schema(spec, labelled=True, limits=NO_LIMITS), new_classifier(spec)
    for chunk in chain([first], parts):
        if skip:
            ends = [at + 1 for at, record in enumerate(chunk) if not record.error][:skip]
            chunk, skip = chunk[max(ends, default=0) :], skip - len(ends)
        if spec:
            rejects.screen(chunk, schema, classifier)
        else:
            rejects.add((record.line, record.error) for record in chunk if record.error)
            rejects.passed += sum(not record.error for record in chunk)
        yield chunk


@contextmanager
def _saying_all_was_sent(sent: int) -> Iterator[None]:
    advice = f"all {sent:,} rows were sent, so do not send them again"
    try:
        yield
    except KeyboardInterrupt:
        raise TallybayesError(f"interrupted while waiting; {advice}") from None
    except TallybayesError as error:
        raise Timeout(f"{advice}: {error}") from None


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """A supervisor's SIGTERM, or a closed terminal, acts as Ctrl-C does. nohup is respected."""
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _saying_how_far(bulk: Bulk, skip: int) -> Iterator[None]:
    try:
        yield
    except PublishError as error:
        raise _cut_short(str(error.__cause__), skip + error.sent, error.in_doubt) from None
    except KeyboardInterrupt:
        raise _cut_short("interrupted", skip + bulk.sent, bulk.in_flight) from None
    except (InputError, OSError) as error:
        if not bulk.sent:
            raise
        raise _cut_short(str(error), skip + bulk.sent, 0) from None


def _cut_short(cause: str, sent: int, in_doubt: int) -> TallybayesError:
    advice = f"go on with --skip {sent}"
    if in_doubt:
        advice += f", or with --skip {sent + in_doubt} if `status` shows that they did"
    return TallybayesError(f"{PublishError(cause, sent, in_doubt)}; {advice}")


def _progress() -> Progress:
    errors = console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    return Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
