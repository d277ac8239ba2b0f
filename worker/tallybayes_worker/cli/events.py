"""Commands that send events, and the one that shows those rejected."""

import re
import signal
from contextlib import ExitStack
from itertools import islice
from typing import Annotated

from rich.progress import BarColumn, Progress, TaskProgressColumn
from typer import BadParameter, Option

from tallybayes.client import core
from tallybayes.client.clients import Client
from tallybayes.data.schema import NO_LIMITS, Schema
from tallybayes.errors import InputError, NoSuchModel, PublishError, TallybayesError, Timeout
from tallybayes.factory import new_classifier
from tallybayes.features.text import without_encoders
from tallybayes.spec import Spec
from tallybayes.store import streams
from tallybayes.store.database import Store, read_meta
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import checked_chunks
from tallybayes_worker.cli.terminal import console, note, say
from tallybayes_worker.tables.reader import Rejects
from tallybayes_worker.tables.records import Record, Wanted
from tallybayes_worker.tables.writer import reviewed

_SHOWN_REASONS = 10


class _Upload:
    """One model's share of a file. Bad rows are counted here, where their lines are known."""

    def __init__(self, store: Store, skip: int, must_exist: bool) -> None:
        self.model, self.spec, self.skip, self._to_skip = store.model, None, skip, skip
        self.publisher, self.rejects = core.Publisher(core.Channel(store)), Rejects()
        self.bulk = core.Bulk(self.publisher)
        self.unreadable = 0  # lines that are no rows, and so are not sent
        try:
            self.spec = read_meta(store).spec
        except NoSuchModel:
            if must_exist:
                raise
            note(f"there is no model {self.model} yet: the rows go unchecked, and wait for it")
        else:
            spec = without_encoders(self.spec)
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
        core.run_blocking(self.bulk.send(rows))


def publish(
    model: o.ModelList,
    file: o.File,
    wait: o.Wait,
    skip: Annotated[str | None, o.option("N", "Go on after the N rows that an earlier run sent.")],
    layout: o.TableOptions,
    ctx: o.Context,
) -> None:
    """Rows with a bad value are listed here, and kept as dead letters."""
    names = core.model_names(model)
    skips = skip.split(",") if skip else ["0"] * len(names)
    if len(skips) != len(names) or not all(re.fullmatch(r"[0-9]{1,18}", n) for n in skips):
        raise BadParameter("give one number of rows for each model", param_hint="--skip")
    # Several models must exist, since their labels decide which rows each gets.
    stores, several = [ctx.store(name) for name in names], len(names) > 1
    uploads = [_Upload(store, int(n), several) for store, n in zip(stores, skips, strict=True)]
    with ExitStack() as handlers:
        # A supervisor's SIGTERM, or a closed terminal, acts as Ctrl-C does. nohup is respected.
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        _send_all(uploads, file, layout)
        outcomes = _await_all(uploads, wait)
    passed = sum(upload.rejects.passed for upload in uploads)
    if any(upload.rejects.count for upload in uploads) and not (passed or wait):
        raise InputError(f"{file}: every row was rejected")
    _report(uploads, outcomes, ctx)


def _send_all(uploads: list[_Upload], file: str, layout: o.TableOptions) -> None:
    specs = [upload.spec for upload in uploads if upload.spec]
    wanted, errors = Wanted.of(*specs) if specs else Wanted(), console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn()
    progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    try:
        with layout.open(file, wanted, passes=False) as table, progress:
            bar = progress.add_task("sending", total=table.size)
            for chunk in checked_chunks(table, specs, labelled=True)[1]:
                for upload, share in zip(uploads, _shares(chunk, specs), strict=True):
                    upload.send(share)
                done = f"{_sent(uploads):,} rows sent"
                progress.update(bar, completed=table.position, description=done)
    except PublishError as error:
        raise _cut_short(str(error.__cause__), uploads, bool(error.in_doubt)) from None
    except KeyboardInterrupt:
        raise _cut_short("interrupted", uploads, in_doubt=True) from None
    except (TallybayesError, OSError) as error:
        if not _sent(uploads):
            raise
        raise _cut_short(str(error), uploads, in_doubt=False) from None


def _shares(chunk: list[Record], specs: list[Spec]) -> list[list[Record]]:
    if len(specs) < 2:
        return [chunk]
    shares = zip(specs, core.share_out([record.row for record in chunk], specs), strict=True)
    return [Wanted.of(spec).alone([chunk[at] for at in share]) for spec, share in shares]


def _sent(uploads: list[_Upload]) -> int:
    return sum(upload.bulk.sent for upload in uploads)


def _cut_short(cause: str, uploads: list[_Upload], in_doubt: bool) -> TallybayesError:
    """`in_doubt` is whether the entry that was on its way may have arrived."""
    sent = [upload.skip + upload.bulk.sent for upload in uploads]
    most = [n + upload.bulk.in_flight * in_doubt for n, upload in zip(sent, uploads, strict=True)]
    advice = f"go on with --skip {','.join(map(str, sent))}"
    if most != sent:
        advice += f", or with --skip {','.join(map(str, most))} if `status` shows that they did"
    return TallybayesError(f"{PublishError(cause, sum(sent), sum(most) - sum(sent))}; {advice}")


def _await_all(uploads: list[_Upload], wait: bool) -> list[core.RejectedRows | None]:
    """List the bad rows. Returns those that each model's trainer rejected, if it is waited for."""
    advice = f"all {_sent(uploads):,} rows were sent, so do not send them again"
    try:
        for upload in uploads:
            heading = [f"for {upload.model}:"] if len(uploads) > 1 and upload.rejects.count else []
            note(*heading, *upload.rejects.summary())
        return [core.run_blocking(u.publisher.wait(None)) if wait else None for u in uploads]
    except KeyboardInterrupt:
        raise TallybayesError(f"interrupted while waiting; {advice}") from None
    except TallybayesError as error:
        raise Timeout(f"{advice}: {error}") from None


def _report(
    uploads: list[_Upload], outcomes: list[core.RejectedRows | None], ctx: o.Context
) -> None:
    reports, failures = {}, []
    for upload, rejected in zip(uploads, outcomes, strict=True):
        model, sent = upload.model, upload.bulk.sent
        count = max(upload.rejects.count, upload.unreadable + len(rejected or ()))
        reports[model] = {"model": model, "sent": sent, "rejected": count}
        is_whole = rejected is not None and not (count or rejected.incomplete)
        if not ctx.as_json:
            say(f"sent {sent:,} rows to {model}" + (", and all are committed" if is_whole else ""))
        if rejected is not None and not is_whole:
            failure = _failure(rejected, count, sent + upload.unreadable)
            failures.append(f"{model}: {failure}" if len(uploads) > 1 else failure)
    ctx.conclude(reports if len(uploads) > 1 else reports[model])
    if failures:
        raise InputError("; ".join(failures))


def _failure(rejected: core.RejectedRows, count: int, rows: int) -> str:
    """Note the trainer's reasons, and sum them up. `count` also covers rows that were not sent."""
    if rows == 1 and rejected:
        return f"1 row was rejected: {rejected[0].reason}"
    if reasons := rejected.reasons:
        note("the trainer's reasons, with how many rows had each:")
        note(*(f"  {n:,}: {reason}" for reason, n in islice(reasons.items(), _SHOWN_REASONS)))
    if len(reasons) > _SHOWN_REASONS:
        note(f"  and {len(reasons) - _SHOWN_REASONS:,} more, which `tallybayes dead` shows")
    doubt = ", and perhaps more: only the latest rejections are kept" if rejected.incomplete else ""
    return f"{count:,} of {rows:,} rows were rejected{doubt}"


def await_event(client: Client) -> None:
    """Wait for the one event that it has sent, and fail if that is rejected."""
    if (rejected := client.wait()) or rejected.incomplete:
        raise InputError(_failure(rejected, len(rejected), rows=1))


def label(
    model: o.ModelName,
    id: Annotated[str, o.argument("ID", "The value of the spec's id_field.")],
    label: Annotated[str, o.argument("LABEL", "The true class.")],
    wait: o.Wait,
    redis: o.Redis,
) -> None:
    with o.Context(redis).client(model) as client:
        client.label(id, label)
        if wait:
            await_event(client)


def dead(
    model: o.ModelName,
    replay: Annotated[bool, Option("--replay", help="Move them back to the events.")],
    ctx: o.Context,
) -> None:
    read_meta(store := ctx.store(model))
    if replay:
        moved, kept = streams.replay(store)
        done = f"sent {moved:,} again" + (f"; {kept:,} stay, as they were cut" if kept else "")
        ctx.conclude({"model": model, "replayed": moved, "kept": kept}, [done])
    elif ctx.as_json:
        ctx.conclude([letter.to_dict() for letter in streams.dead_letters(store)])
    else:
        for letter in (letters := list(streams.dead_letters(store))):
            row = "" if letter.row is None else f" row {letter.row}"
            more = "..." if letter.cut or len(letter.original) > 200 else ""
            say(f"{letter.entry}{row}: {letter.reason}", f"    {letter.original[:200]}{more}")
        note(f"dead letters: {len(letters):,}")
