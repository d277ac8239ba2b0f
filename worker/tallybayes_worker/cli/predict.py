"""The commands that ask a running predictor, and that list the answers that wait for a label."""

import io
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

from rich.table import Table
from typer import Argument, BadParameter, Option

from tallybayes.client.core import model_names
from tallybayes.errors import InputError
from tallybayes.learning.prediction import Prediction, likeliest
from tallybayes.spec import Spec
from tallybayes.store.database import Store, read_meta
from tallybayes.store.review import LARGEST_PAGE, PAGE, QueuedRow, read_queue
from tallybayes.values import quote
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import check_columns
from tallybayes_worker.cli.terminal import (
    bar,
    conclude,
    emit,
    grid,
    note,
    printable,
    probability_bars,
    say,
    show,
    text,
)
from tallybayes_worker.tables.reader import Rejects, chunks, open_table
from tallybayes_worker.tables.records import ReadOptions, Wanted
from tallybayes_worker.tables.writer import AnswerWriter, OutputForm, write_for_review

_STATUS = {
    "ok": "",
    "inconclusive": "  (inconclusive)",
    "untrained": "  (untrained: the model has fewer than two classes)",
}


def predict(
    model: o.ModelList,
    fields: Annotated[list[str] | None, Argument(metavar="NAME=VALUE...", help="One row.")] = None,
    file: Annotated[
        str | None, Option("--file", metavar="FILE", help="Many rows; - for stdin.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="With --file; not stdout.")
    ] = None,
    explain: Annotated[bool, Option("--explain", help="Show what each feature adds.")] = False,
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="Give only the N likeliest classes.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="With ids: do not record the rows as served.")
    ] = False,
    timeout: Annotated[float, Option(min=0, metavar="SECONDS", help="For each reply.")] = 5.0,
    *,
    layout: o.TableOptions,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """With --file it writes the rows with their answers: CSV, or JSON Lines under --json."""
    if bool(fields) == bool(file) or (output and not file):
        raise BadParameter("pass either NAME=VALUE pairs, or --file FILE")
    row, names = _row(fields or []), model_names(model)
    if len(names) > 1 and not file:
        raise BadParameter("several models take --file FILE, and not NAME=VALUE pairs")
    specs = {name: read_meta(o.open_store(redis, name)).spec for name in names}
    with o.open_client(redis, names[0], timeout) as client:
        if file:
            as_json |= bool(output and output.suffix in (".jsonl", ".ndjson"))
            audit = any(spec.audit for spec in specs.values())
            has_vector = any(f.has_vector for s in specs.values() for f in s.enabled.values())
            form = OutputForm(as_json, explain, bool(top), audit, has_vector)
            asks = [
                partial(each.predict_many, explain=explain, top=top, keep=not dry_run)
                for each in map(client.for_model, names)
            ]
            _answer_file(asks, specs, file, layout, output, form)
            return
        answer = client.predict(row, explain=explain, top=top, keep=not dry_run)
    if as_json:
        emit(answer.to_dict())
    if answer.error:
        raise InputError(answer.error)
    if not as_json:
        _show_answer(answer)


def review(
    model: o.ModelName,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="CSV, or .jsonl; a new file.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help=f"The oldest N; else {PAGE}, or all with -o.")
    ] = None,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """Fill in any of the file's labels, and `publish` it."""
    store = o.open_store(redis, model)
    waiting, limit = read_queue(store, 0)["waiting"], limit or (None if output else PAGE)
    rows = islice(_queued(store, min(limit or LARGEST_PAGE, LARGEST_PAGE)), limit)
    if output:
        # An earlier file may hold labels that are not yet published.
        with output.open("x", encoding="utf-8", errors="replace", newline="") as out:
            as_lines = output.suffix in (".jsonl", ".ndjson")
            written = write_for_review(out, read_meta(store).spec, rows, as_lines)
        report = {"model": model, "file": str(output), "waiting": waiting, "written": written}
        conclude(as_json, report, f"wrote {written:,} of the {waiting:,} rows that wait: {output}")
    elif as_json:
        emit({"waiting": waiting, "rows": list(rows)})
    else:
        for row in rows:
            status = "audit" if row["audit"] else row["status"] or "withdrawn"
            answer = ", ".join(row.get("labels", [row["label"] or "no answer"]))
            fields = json.dumps(row["row"], ensure_ascii=False)
            say(
                f"{row['id']}: {answer} ({status})",
                f"    {fields[:200]}{'...' * (len(fields) > 200)}",
            )
        note(f"rows that wait for a label: {waiting:,}")


def _queued(store: Store, page_rows: int) -> Iterator[QueuedRow]:
    page = read_queue(store, page_rows)
    yield from page["rows"]
    while page["cursor"]:
        page = read_queue(store, page_rows, page["cursor"])
        yield from page["rows"]


def _row(fields: list[str]) -> dict[str, str]:
    row: dict[str, str] = {}
    for field in fields:
        name, equals, value = field.partition("=")
        if not equals or row.setdefault(name, value) != value:
            raise BadParameter(f"{quote(field)} is not NAME=VALUE, or repeats a name")
    return row


class _Screen(io.StringIO):
    def write(self, data: str) -> int:
        return sys.stdout.write(printable(data, lines=True))


class _Pipe(io.StringIO):
    def write(self, data: str) -> int:
        """Half an emoji becomes a question mark, as it does in a file."""
        return sys.stdout.write(data.encode(errors="replace").decode())


def _answer_file(
    asks: Sequence[Callable[[list[dict[str, Any]]], Sequence[Prediction]]],
    specs: dict[str, Spec],
    file: str,
    layout: ReadOptions,
    output: Path | None,
    form: OutputForm,
) -> None:
    if output and output.exists() and file != "-" and output.samefile(file):
        raise BadParameter("it would overwrite the file being read", param_hint="--output")
    rejects, stdout = Rejects(), _Screen() if sys.stdout.isatty() else _Pipe()
    with open_table(file, layout, Wanted.of(*specs.values()), note) as table:
        parts = chunks(table)
        first = next(parts, [])
        for spec in specs.values():
            check_columns(table, first, spec, labelled=False)
        target = output and output.open("w", encoding="utf-8", errors="replace", newline="")
        with target or nullcontext(stdout) as out:
            writer = AnswerWriter(out, first, form, [*specs])
            for chunk in chain([first], parts):
                by_model = [
                    ask([record.row for record in Wanted.of(spec).alone(chunk)])
                    for ask, spec in zip(asks, specs.values(), strict=True)
                ]
                for record, *answers in zip(chunk, *by_model, strict=True):
                    if record.error:
                        answers = [Prediction("error", error=record.error)] * len(answers)
                    if reasons := [answer.error for answer in answers if answer.error]:
                        rejects.add([(record.line, reasons[0])])
                    writer.write(record, *answers)
        if writer.left_out:
            late = ", ".join(map(quote, sorted(writer.left_out)[:10]))
            table.note(f"the output lacks {late}, which the first rows did not have; pass --json")
    note(*rejects.summary())


def _show_answer(answer: Prediction) -> None:
    shown = answer.label if answer.labels is None else ", ".join(answer.labels) or "no tags"
    show(text(f"{shown or 'no answer'}{_STATUS[answer.status]}", "bold"))
    if answer.probabilities:
        show(probability_bars(answer.probabilities))
    if answer.novelty is not None:
        say(f"novelty {answer.novelty:.3f}")
    if answer.audit:
        say("marked for an audit: send its label, whether the answer is right or wrong")
    if answer.ignored:
        say(f"ignored, as unknown or unseen: {', '.join(answer.ignored)}")
    if answer.explanation and answer.labels is not None:
        for tag in answer.labels or likeliest(answer.probabilities, 1):
            say("", f"log odds of {tag}:")
            show(_reasons(answer.explanation, tag, None))
    elif answer.explanation and answer.label and len(scores := answer.explanation["score"]) > 1:
        others = sorted(scores.keys() - {answer.label})
        rival = max(others, key=lambda name: -math.inf if scores[name] is None else scores[name])
        say("", f"log odds of {answer.label} against {rival}:")
        show(_reasons(answer.explanation, answer.label, rival))


def _reasons(explanation: dict[str, Any], label: str, rival: str | None) -> Table:
    terms = [("prior", explanation["prior"])]
    for name, scores in explanation["features"].items():
        terms.append((name, scores))
        terms += [(f"  {token!r}", s) for token, s in explanation["tokens"].get(name, {}).items()]
    terms.append(("total", explanation["score"]))

    def odds(scores: dict[str, float | None]) -> float:
        ours, theirs = (
            -math.inf if (s := scores[c] if c else 0) is None else s for c in (label, rival)
        )
        return 0.0 if ours == theirs else ours - theirs

    pulls = [(name, odds(scores)) for name, scores in terms]
    scale = max([abs(pull) for _, pull in pulls if abs(pull) < math.inf] + [1e-9])
    return grid(
        (
            f"  {name}",
            bar(abs(pull) / scale, "green" if pull >= 0 else "red"),
            f"{pull:+.3f}",
            label if pull > 0 else rival or "against" if pull < 0 else "",
        )
        for name, pull in pulls
    )
