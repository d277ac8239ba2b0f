"""Commands that send events, and the one that shows those rejected."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Annotated

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from typer import Argument, BadParameter, Option

from tallybayes.client.core import (
    Bulk,
    Channel,
    Publisher,
    RejectedRows,
    model_names,
    run_blocking,
    share_out,
)
from tallybayes.data.schema import NO_LIMITS, Schema
from tallybayes.errors import InputError, NoSuchModel, PublishError, TallybayesError, Timeout
from tallybayes.factory import new_classifier
from tallybayes.features.text import without_encoders
from tallybayes.spec import Spec
from tallybayes.store import streams
from tallybayes.store.database import Store, read_meta
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import check_columns
from tallybayes_worker.cli.terminal import conclude, console, emit, note, say
from tallybayes_worker.tables.reader import Rejects, chunks, open_table
from tallybayes_worker.tables.records import ReadOptions, Record, Wanted
from tallybayes_worker.tables.writer import reviewed

_SHOWN_REASONS = 10


class _Upload:
    """One model's share of a file. Bad rows are counted here, where their lines are known."""

    def __init__(self, store: Store, spec: Spec | None, skip: int) -> None:
        self.model, self.spec, self.skip = store.model, spec, skip
        self.publisher, self.rejects = Publisher(Channel(store)), Rejects()
        self.bulk = Bulk(self.publisher)
        self.unreadable = 0  # lines that are no rows, and so are not sent
        self._to_skip = skip
        if spec:
            spec = without_encoders(spec)
            self._judges = Schema(spec, labelled=True, limits=NO_LIMITS), new_classifier(spec)

    def send(self, chunk: list[Record]) -> None:
        chunk = reviewed(chunk, self.spec) if self.spec else chunk
        if self._to_skip:
            ends = [at + 1 for at, record in enumerate(chunk) if not record.error][: self._to_skip]
            chunk, self._to_skip = chunk[max(ends, default=0) :], self._to_skip - len(ends)
        rows = [record.row for record in chunk if not record.error]
        self.unreadable += len(chunk) - len(rows)
        if self.spec:
            self.rejects.screen(chunk, *self._judges)
        else:
            self.rejects.add((record.line, record.error) for record in chunk if record.error)
            self.rejects.passed += len(rows)
        run_blocking(self.bulk.send(rows))


def publish(
    model: o.ModelList,
    file: o.File,
    wait: o.Wait = False,
    skip: Annotated[
        str | None, Option(metavar="N", help="Go on after the N rows that an earlier run sent.")
    ] = None,
    *,
    layout: o.TableOptions,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Rows with a bad value are listed here, and kept as dead letters."""
    uploads = _uploads(model_names(model), skip, redis)
    with _interrupted_by_signals(), _saying_how_far(uploads):
        _send_file(file, layout, uploads)
    with _saying_all_was_sent(_sent(uploads)), _interrupted_by_signals():
        for upload in uploads:
            heading = [f"for {upload.model}:"] if len(uploads) > 1 and upload.rejects.count else []
            note(*heading, *upload.rejects.summary())
        rejected = [run_blocking(u.publisher.wait(None)) if wait else None for u in uploads]
    passed = sum(upload.rejects.passed for upload in uploads)
    if any(upload.rejects.count for upload in uploads) and not (passed or wait):
        raise InputError(f"{file}: every row was rejected")
    _report(uploads, rejected, as_json)


def label(
    model: o.ModelName,
    id: Annotated[str, Argument(metavar="ID", help="The value of the spec's id_field.")],
    label: Annotated[str, Argument(metavar="LABEL", help="The true class.")],
    wait: o.Wait = False,
    redis: o.Redis = None,
) -> None:
    with o.open_client(redis, model) as client:
        client.label(id, label)
        if wait:
            fail_if_rejected(client.wait())


def dead(
    model: o.ModelName,
    replay: Annotated[bool, Option("--replay", help="Move them back to the events.")] = False,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    store = o.open_store(redis, model)
    read_meta(store)
    if replay:
        moved, kept = streams.replay(store)
        done = f"sent {moved:,} again" + (f"; {kept:,} stay, as they were cut" if kept else "")
        conclude(as_json, {"model": model, "replayed": moved, "kept": kept}, done)
        return
    letters = list(streams.dead_letters(store))
    if as_json:
        emit([letter.to_dict() for letter in letters])
        return
    for letter in letters:
        row = "" if letter.row is None else f" row {letter.row}"
        more = "..." if letter.cut or len(letter.original) > 200 else ""
        say(f"{letter.entry}{row}: {letter.reason}", f"    {letter.original[:200]}{more}")
    note(f"dead letters: {len(letters):,}")


def _uploads(names: list[str], skip: str | None, redis: str | None) -> list[_Upload]:
    """Several models must exist, since their labels decide which rows each gets."""
    skips = skip.split(",") if skip else ["0"] * len(names)
    if len(skips) != len(names) or not all(re.fullmatch(r"[0-9]{1,18}", n) for n in skips):
        raise BadParameter("give one number of rows for each model", param_hint="--skip")
    stores = [o.open_store(redis, name) for name in names]
    specs = [read_meta(store).spec if len(stores) > 1 else _spec_if_any(store) for store in stores]
    return list(map(_Upload, stores, specs, map(int, skips)))


def _send_file(file: str, layout: ReadOptions, uploads: list[_Upload]) -> None:
    specs = [upload.spec for upload in uploads if upload.spec]
    wanted = Wanted.of(*specs) if specs else Wanted()
    errors = console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    with open_table(file, layout, wanted, note) as table, progress:
        bar, parts = progress.add_task("sending", total=table.size), chunks(table)
        first = next(parts, [])
        for spec in specs:
            check_columns(table, first, spec, labelled=True)
        for chunk in chain([first], parts):
            for upload, share in zip(uploads, _shares(chunk, specs), strict=True):
                upload.send(share)
            done = f"{_sent(uploads):,} rows sent"
            progress.update(bar, completed=table.position, description=done)


def _shares(chunk: list[Record], specs: list[Spec]) -> list[list[Record]]:
    if len(specs) < 2:
        return [chunk]
    shares = zip(specs, share_out([record.row for record in chunk], specs), strict=True)
    return [Wanted.of(spec).alone([chunk[at] for at in share]) for spec, share in shares]


def _sent(uploads: list[_Upload]) -> int:
    return sum(upload.bulk.sent for upload in uploads)


def _report(uploads: list[_Upload], outcomes: list[RejectedRows | None], as_json: bool) -> None:
    """An outcome is None if the trainer was not waited for."""
    reports, failures = {}, []
    for upload, rejected in zip(uploads, outcomes, strict=True):
        model, sent = upload.model, upload.bulk.sent
        count = max(upload.rejects.count, upload.unreadable + len(rejected or ()))
        reports[model] = {"model": model, "sent": sent, "rejected": count}
        if not as_json:
            is_whole = rejected is not None and not (count or rejected.incomplete)
            say(f"sent {sent:,} rows to {model}" + (", and all are committed" if is_whole else ""))
        try:
            if rejected is not None:
                fail_if_rejected(rejected, count, sent + upload.unreadable)
        except InputError as error:
            failures.append(f"{model}: {error}" if len(uploads) > 1 else str(error))
    if as_json:
        emit(reports if len(uploads) > 1 else reports[uploads[0].model])
    if failures:
        raise InputError("; ".join(failures))


def fail_if_rejected(rejected: RejectedRows, count: int = 0, rows: int = 1) -> None:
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
def _saying_how_far(uploads: list[_Upload]) -> Iterator[None]:
    try:
        yield
    except PublishError as error:
        raise _cut_short(str(error.__cause__), uploads, bool(error.in_doubt)) from None
    except KeyboardInterrupt:
        raise _cut_short("interrupted", uploads, in_doubt=True) from None
    except (TallybayesError, OSError) as error:
        if not _sent(uploads):
            raise
        raise _cut_short(str(error), uploads, in_doubt=False) from None


def _cut_short(cause: str, uploads: list[_Upload], in_doubt: bool) -> TallybayesError:
    """`in_doubt` is whether the entry that was on its way may have arrived."""
    sent = [upload.skip + upload.bulk.sent for upload in uploads]
    most = [n + upload.bulk.in_flight * in_doubt for n, upload in zip(sent, uploads, strict=True)]
    advice = f"go on with --skip {','.join(map(str, sent))}"
    if most != sent:
        advice += f", or with --skip {','.join(map(str, most))} if `status` shows that they did"
    return TallybayesError(f"{PublishError(cause, sum(sent), sum(most) - sum(sent))}; {advice}")
