"""The commands that ask a running predictor, and that list the answers that wait for a label."""

import io
import json
import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from tallybayes.client.clients import Client
from tallybayes.client.core import model_names
from tallybayes.errors import InputError
from tallybayes.learning.prediction import Prediction, likeliest
from tallybayes.spec import Spec
from tallybayes.store.database import Store, read_meta
from tallybayes.store.review import LARGEST_PAGE, PAGE, QueuedRow, read_queue
from tallybayes.values import quote
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli import terminal
from tallybayes_worker.cli.sources import checked_chunks
from tallybayes_worker.cli.terminal import Part, note, say
from tallybayes_worker.tables.reader import Rejects
from tallybayes_worker.tables.records import Wanted
from tallybayes_worker.tables.writer import AnswerWriter, OutputForm, write_for_review

_JSON_LINES = (".jsonl", ".ndjson")
_STATUS = {
    "ok": "",
    "inconclusive": "  (inconclusive)",
    "untrained": "  (untrained: the model has fewer than two classes)",
}


@dataclass(kw_only=True)
class Question:
    """The options of `predict`."""

    model: o.ModelList
    fields: Annotated[list[str] | None, o.argument("NAME=VALUE...", "One row.")]
    file: Annotated[str | None, o.option("FILE", "Many rows; - for stdin.", "--file")]
    output: Annotated[Path | None, o.option("FILE", "With --file; not stdout.", "--output", "-o")]
    explain: Annotated[bool, Option("--explain", help="Show what each feature adds.")]
    top: Annotated[int | None, o.option("N", "Give only the N likeliest classes.", min=1)]
    dry: Annotated[bool, Option("--dry-run", help="With ids: do not record the rows as served.")]
    timeout: Annotated[float, o.option("SECONDS", "For each reply.", min=0)] = 5.0
    layout: o.TableOptions


def predict(asked: Question, ctx: o.Context) -> None:
    """With --file it writes the rows with their answers: CSV, or JSON Lines under --json."""
    if bool(asked.fields) == bool(asked.file) or (asked.output and not asked.file):
        raise BadParameter("pass either NAME=VALUE pairs, or --file FILE")
    row, names = _row(asked.fields or []), model_names(asked.model)
    if len(names) > 1 and not asked.file:
        raise BadParameter("several models take --file FILE, and not NAME=VALUE pairs")
    specs = {name: read_meta(ctx.store(name)).spec for name in names}
    with ctx.client(names[0], asked.timeout) as client:
        if asked.file:
            _answer_file(asked.file, asked, client, specs, ctx.as_json)
            return
        answer = client.predict(row, explain=asked.explain, top=asked.top, keep=not asked.dry)
    ctx.conclude(answer.to_dict(), () if answer.error else _answer(answer))
    if answer.error:
        raise InputError(answer.error)


def _row(fields: list[str]) -> dict[str, str]:
    row: dict[str, str] = {}
    for field in fields:
        name, equals, value = field.partition("=")
        if not equals or row.setdefault(name, value) != value:
            raise BadParameter(f"{quote(field)} is not NAME=VALUE, or repeats a name")
    return row


def _answer(answer: Prediction) -> Iterator[Part]:
    shown = answer.label if answer.labels is None else ", ".join(answer.labels) or "no tags"
    yield terminal.text(f"{shown or 'no answer'}{_STATUS[answer.status]}", "bold")
    if answer.probabilities:
        yield terminal.probability_bars(answer.probabilities)
    if answer.novelty is not None:
        yield f"novelty {answer.novelty:.3f}"
    if answer.audit:
        yield "marked for an audit: send its label, whether the answer is right or wrong"
    if answer.ignored:
        yield f"ignored, as unknown or unseen: {', '.join(answer.ignored)}"
    if answer.explanation and answer.labels is not None:
        for tag in answer.labels or likeliest(answer.probabilities, 1):
            yield from ("", f"log odds of {tag}:", _reasons(answer.explanation, tag, None))
    elif answer.explanation and answer.label and len(scores := answer.explanation["score"]) > 1:
        rival = max(sorted(scores.keys() - {answer.label}), key=partial(_score, scores))
        yield from ("", f"log odds of {answer.label} against {rival}:")
        yield _reasons(answer.explanation, answer.label, rival)


def _score(scores: dict[str, float | None], label: str | None) -> float:
    """JSON has null for minus infinity. A tag has no rival, as its score is already log odds."""
    score = scores[label] if label else 0
    return -math.inf if score is None else score


def _reasons(explanation: dict[str, Any], label: str, rival: str | None) -> Part:
    terms = [("prior", explanation["prior"])]
    for name, scores in explanation["features"].items():
        terms.append((name, scores))
        terms += [(f"  {token!r}", s) for token, s in explanation["tokens"].get(name, {}).items()]
    terms.append(("total", explanation["score"]))
    pairs = [(_score(scores, label), _score(scores, rival)) for _, scores in terms]
    odds = [0.0 if ours == theirs else ours - theirs for ours, theirs in pairs]
    scale, rows = max([1e-9, *filter(math.isfinite, map(abs, odds))]), []
    for (name, _), term in zip(terms, odds, strict=True):
        bar = terminal.bar(abs(term) / scale, "green" if term >= 0 else "red")
        favoured = label if term > 0 else rival or "against"
        rows.append((f"  {name}", bar, f"{term:+.3f}", favoured if term else ""))
    return terminal.grid(rows)


class _Stdout(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self._is_screen = sys.stdout.isatty()

    def write(self, data: str) -> int:
        """In a pipe, half an emoji becomes a question mark, as it does in a file."""
        data = terminal.printable(data, lines=True) if self._is_screen else data
        return sys.stdout.write(data.encode(errors="replace").decode())


def _answer_file(
    file: str, asked: Question, client: Client, specs: dict[str, Spec], as_json: bool
) -> None:
    if (output := asked.output) and output.exists() and file != "-" and output.samefile(file):
        raise BadParameter("it would overwrite the file being read", param_hint="--output")
    as_json |= bool(output and output.suffix in _JSON_LINES)
    audit = any(spec.audit for spec in specs.values())
    has_vector = any(f.has_vector for spec in specs.values() for f in spec.enabled.values())
    form = OutputForm(as_json, asked.explain, bool(asked.top), audit, has_vector)
    ask = partial(Client.predict_many, explain=asked.explain, top=asked.top, keep=not asked.dry)
    clients, rejects = {name: client.for_model(name) for name in specs}, Rejects()
    with asked.layout.open(file, Wanted.of(*specs.values()), passes=False) as table:
        first, chunks = checked_chunks(table, specs.values(), labelled=False)
        target = output and output.open("w", encoding="utf-8", errors="replace", newline="")
        with target or nullcontext(_Stdout()) as out:
            writer = AnswerWriter(out, first, form, [*specs])
            for chunk in chunks:
                by_model = [
                    ask(clients[name], [record.row for record in Wanted.of(spec).alone(chunk)])
                    for name, spec in specs.items()
                ]
                for record, *answers in zip(chunk, *by_model, strict=True):
                    if record.error:
                        answers = [Prediction("error", error=record.error)] * len(answers)
                    if reasons := [answer.error for answer in answers if answer.error]:
                        rejects.add([(record.line, reasons[0])])
                    writer.write(record, *answers)
        if late := ", ".join(map(quote, sorted(writer.left_out)[:10])):
            table.note(f"the output lacks {late}, which the first rows did not have; pass --json")
    note(*rejects.summary())


def review(
    model: o.ModelName,
    output: Annotated[
        Path | None, o.option("FILE", "CSV, or .jsonl; a new file.", "--output", "-o")
    ],
    limit: Annotated[
        int | None, o.option("N", f"The oldest N; else {PAGE}, or all with -o.", min=1)
    ],
    ctx: o.Context,
) -> None:
    """Fill in any of the file's labels, and `publish` it."""
    store = ctx.store(model)
    waiting, limit = read_queue(store, 0)["waiting"], limit or (None if output else PAGE)
    rows = islice(_queued(store, min(limit or LARGEST_PAGE, LARGEST_PAGE)), limit)
    if output:
        # An earlier file may hold labels that are not yet published.
        with output.open("x", encoding="utf-8", errors="replace", newline="") as out:
            spec = read_meta(store).spec
            written = write_for_review(out, spec, rows, output.suffix in _JSON_LINES)
        report = {"model": model, "file": str(output), "waiting": waiting, "written": written}
        ctx.conclude(report, [f"wrote {written:,} of the {waiting:,} rows that wait: {output}"])
    elif ctx.as_json:
        ctx.conclude({"waiting": waiting, "rows": list(rows)})
    else:
        for row in rows:
            status = "audit" if row["audit"] else row["status"] or "withdrawn"
            answer = ", ".join(row.get("labels", [row["label"] or "no answer"]))
            fields = json.dumps(row["row"], ensure_ascii=False)
            more = "..." if len(fields) > 200 else ""
            say(f"{row['id']}: {answer} ({status})", f"    {fields[:200]}{more}")
        note(f"rows that wait for a label: {waiting:,}")


def _queued(store: Store, page_rows: int) -> Iterator[QueuedRow]:
    page = read_queue(store, page_rows)
    yield from page["rows"]
    while page["cursor"]:
        page = read_queue(store, page_rows, page["cursor"])
        yield from page["rows"]
