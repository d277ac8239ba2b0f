"""The commands that try a spec or a live model on a file, and two specs on a model's history."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError
from tallybayes.learning.parent import check_parent
from tallybayes.repair import rebuild
from tallybayes.spec import Spec
from tallybayes.store.database import read_meta
from tallybayes.store.replica import Replica
from tallybayes.store.streams import parent_problem
from tallybayes.values import quote
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli import terminal
from tallybayes_worker.cli.repairs import gaps
from tallybayes_worker.cli.sources import SpecSource, check_columns, note_labels
from tallybayes_worker.cli.terminal import Part, note, percent, table, text
from tallybayes_worker.evaluation import plot as plotting
from tallybayes_worker.evaluation.trial import Comparison, Trial
from tallybayes_worker.tables.reader import Rejects, TableFile
from tallybayes_worker.tables.records import FileError, Record, Wanted

Report = dict[str, Any]
Plot = Annotated[Path | None, o.option("FILE.png", "Draw learning, thresholds and reliability.")]

_MATRIX_CLASSES = 10
_LISTED_CLASSES = 30
_COMPARED_CLASSES = 10
# The figures that `compare` shows, and the headings that are not simply their keys.
_COUNTS = ("rows", "rejected")
_SHARES = ("accuracy", "top3_accuracy", "precision", "coverage", "inconclusive")
_SCORES = ("micro_f1", "macro_f1", "log_loss", "average_precision", "roc_auc")
_HEADINGS = {"top3_accuracy": "top 3", "roc_auc": "ROC AUC"}


def _share(given: str) -> float:
    if not 0 < float(given) < 1:
        raise BadParameter("it must be between 0 and 1, as in 0.2 or 0.95")
    return float(given)


_SHARE = partial(o.option, "SHARE", parser=_share)


@dataclass(frozen=True)
class _Slice:
    """Unlike `islice`, it can be read many times."""

    records: Iterable[Record]
    start: int
    stop: int | None

    def __iter__(self) -> Iterator[Record]:
        return islice(self.records, self.start, self.stop)


@dataclass(kw_only=True)
class Plan:
    """The options of `evaluate`: what is tried, which rows are learned, and which are scored."""

    file: o.File
    source: SpecSource
    positive: Annotated[str | None, o.option("CLASS", "Measure how well this class is flagged.")]
    precision: Annotated[float | None, _SHARE("Answer only where this share will be right.")]
    shuffle: Annotated[bool, Option("--shuffle", help="Shuffle the rows, in memory.")]
    seed: Annotated[int | None, o.option("N", "Shuffle with this seed, not 0.")]
    holdout: Annotated[float | None, _SHARE("Test on this last part, and train on the rest.")]
    test: Annotated[str | None, o.option("FILE", "Test on this file, after training on the other.")]
    delay: Annotated[int, o.option("N", "Each label comes N rows after its prediction.", min=0)] = 0
    layout: o.TableOptions
    model: Annotated[str | None, o.option("MODEL", "Test this live model, unchanged.", "--model")]
    parent: Annotated[str | None, o.option("MODEL", "Lean on this live model; show the gain.")]

    def __post_init__(self) -> None:
        if bool(self.holdout) + bool(self.test) + bool(self.delay) > 1:
            raise BadParameter("--holdout, --test and --delay do not go together")
        self.shuffle |= self.seed is not None
        chosen = self.parent, self.precision, self.shuffle, self.holdout, self.test, self.delay
        if self.model and (any(chosen) or self.source != SpecSource()):
            raise BadParameter("--model goes with no flag that chooses a spec or the rows to learn")

    def try_model(self, model: str, ctx: o.Context) -> Trial:
        classifier = Replica.load(ctx.store(model)).classifier
        if (name := classifier.spec.parent) and (problem := parent_problem(ctx.store(name))):
            note(f"it answers without its parent {name}: {problem}")
            name = None
        if not (classifier.events or name):
            raise InputError(f"the model {model} has learned nothing yet")
        parent = Replica.load(ctx.store(name)).classifier.as_parent if name else None
        self._test_on(self.file, trial := Trial(classifier, (), self.positive, parent))
        trial.extra["model"] = model
        return trial

    def try_spec(self, ctx: o.Context) -> Trial:
        """With a parent, it is also tried alone."""
        parent = Replica.load(ctx.store(self.parent)).classifier if self.parent else None
        with self.layout.open(self.file, self.source.wanted) as rows:
            spec, training, held_out = self._prepare(rows)
            trials = [trial := Trial(spec, training, self.positive)]
            if parent:
                check_parent(spec := spec.but(parent=self.parent), parent.spec)
                trials.insert(0, trial := Trial(spec, training, self.positive, parent.as_parent))
            elif spec.parent:
                rows.note(f"it is tried alone; for the gain, pass --parent {spec.parent}")
            for each in trials:
                if held_out or self.test:
                    each.train(training, then_score=each is trial)
                else:
                    each.test_then_train(training, self.delay)
                if held_out and trial.board.rows:
                    each.test(held_out, each.rejects)
            _require_rows(trial, trial.rejects)
            note_labels(rows, trial.class_counts, trial.board.positive or spec.multilabel)
            if trial.sorted_by_class and not self.test:
                rows.note("it is sorted by class, which distorts these figures; pass --shuffle")
        if self.test:
            self._test_on(self.test, *trials)
        if parent:
            trial.extra |= {"parent": self.parent, "accuracy_alone": trials[1].board.accuracy}
        return trial

    def _test_on(self, file: str, trial: Trial, *others: Trial) -> None:
        spec, rejects = trial.classifier.spec, Rejects()
        with self.layout.open(file, Wanted.of(spec)) as rows:
            check_columns(rows, rows, spec, labelled=True)
            trial.test(rows, rejects)
            _require_rows(trial, rejects)
            trial.rejects.count += rejects.count
            for other in others:
                other.test(rows, Rejects())

    def _prepare(self, rows: TableFile) -> tuple[Spec, Iterable[Record], Iterable[Record]]:
        """The spec, the rows to train on, and those held out."""
        training, held_out = self._split(rows)
        # Ids show by their order in the file.
        in_order = sorted(training, key=lambda record: record.line) if self.shuffle else training
        spec = self.source.spec(rows, in_order, warn_of_labels=False)
        if self.shuffle:  # the rows are read again, since the spec decides how numbers are read
            del training, held_out, in_order
            training, held_out = self._split(rows)
        check_columns(rows, training, spec, labelled=True)
        if self.precision:
            positive = self.positive or spec.positive
            threshold = spec.threshold if spec.multilabel else None
            spec = spec.but(precision=self.precision, positive=positive, threshold=threshold)
        return spec, training, held_out

    def _split(self, records: Iterable[Record]) -> tuple[Iterable[Record], Iterable[Record]]:
        if self.shuffle:
            random.Random(self.seed or 0).shuffle(records := list(records))
        if not self.holdout:
            return records, ()
        total = sum(1 for _ in records)
        if (cut := total - max(round(total * self.holdout), 1)) < 1:
            raise FileError(f"with {total} rows, --holdout leaves none to train on")
        return _Slice(records, 0, cut), _Slice(records, cut, None)


def _require_rows(trial: Trial, rejects: Rejects) -> None:
    if not trial.board.rows:
        raise FileError("no row is usable; line {}: {}".format(*rejects.first[0]))
    note(*rejects.summary())


def evaluate(plan: Plan, plot: Plot, ctx: o.Context) -> None:
    """By default each row is scored and then learned, in file order, as the service does it."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")
    figure = plotting.new_figure() if plot else None
    trial = plan.try_model(plan.model, ctx) if plan.model else plan.try_spec(ctx)
    if plan.positive and trial.board.positive not in trial.names:
        known = ", ".join(map(quote, sorted(trial.names.values())[:10]))
        message = f"there is no class {quote(plan.positive)} among {known}"
        raise BadParameter(message, param_hint="--positive")
    report = trial.report()
    if plot:
        plotting.draw(figure, report, trial.board.threshold_curve(), plot)
    inferred = [] if plan.source.path or plan.model else [*report["spec"].splitlines(), ""]
    ctx.conclude(report, chain(inferred, _summary(report)))


def _summary(report: Report) -> Iterator[Part]:
    classes, has_tags = _largest_classes(report), "micro_f1" in report
    rows = [(name, c["rows"], percent(c["precision"]), percent(c["recall"])) for name, c in classes]
    header = ["tag" if has_tags else "class", "rows", "precision", "recall"]
    yield from (terminal.grid(_headlines(report)), "", table(header, rows[:_LISTED_CLASSES]))
    if len(rows) > _LISTED_CLASSES:
        yield f"and {len(rows) - _LISTED_CLASSES} smaller classes, which --json lists"
    if has_tags:
        return
    yield from ("", _confusion(report["confusion"]), "")
    if "weights" in report:
        yield from (terminal.weights_table(report["weights"], report["prior_weight"]), "")
    _, *shares = header = list(report["thresholds"][0])
    points = [[p["threshold"], *(percent(p[s]) for s in shares)] for p in report["thresholds"]]
    if "recall" in shares:
        yield f"flagging {report['positive']} when its probability reaches a threshold"
    else:
        yield "acting on an answer only when its probability reaches a threshold"
    yield from (table(header, points), "")
    yield f"accuracy over time, from row 1 to row {report['rows']:,}"
    yield terminal.chart([point["accuracy"] for point in report["curve"]])


def _largest_classes(report: Report) -> list[tuple[str, Report]]:
    return sorted(report["classes"].items(), key=lambda item: -item[1]["rows"])


def _headlines(report: Report) -> Iterator[tuple[object, ...]]:
    tested = "train_accuracy" in report or "model" in report
    yield "rows", report["rows"], "tested" if tested else "each scored, then learned"
    if "micro_f1" in report:
        yield "micro F1", text(f"{report['micro_f1'] or 0:.3f}", "bold"), "over all the tags"
        yield "macro F1", f"{report['macro_f1'] or 0:.3f}", "the mean of each tag's F1"
        yield "accuracy", f"{report['accuracy']:.2%}", "the whole set is right"
    else:
        yield "accuracy", text(f"{report['accuracy']:.2%}", "bold"), f"{report['correct']:,} right"
        if "parent" in report:
            gain = f"{100 * (report['accuracy'] - report['accuracy_alone']):+.1f} points"
            yield "  alone", f"{report['accuracy_alone']:.2%}", f"{report['parent']} gives {gain}"
        yield "  majority", f"{report['baseline_accuracy']:.2%}", "always the commonest label"
        yield "  repeat", f"{report['repeat_accuracy']:.2%}", "always the label before"
        if len(report["classes"]) > 3:
            about = "the label is among the three likeliest"
            yield "  top 3", f"{report['top3_accuracy']:.2%}", about
    if "precision" in report:
        target = f"of what is acted on is right; the target is {report['target_precision']:.1%}"
        yield "precision", text(percent(report["precision"]), "bold"), target
        yield "coverage", percent(report["coverage"]), "of the answers are ok"
    if report.get("roc_auc") is not None:
        chance = report["classes"][report["positive"]]["rows"] / report["rows"]
        about = f"for {report['positive']}; guessing gets {chance:.4f}"
        yield "average precision", f"{report['average_precision']:.4f}", about
        yield "ROC AUC", f"{report['roc_auc']:.4f}", ""
    yield "log loss", f"{report['log_loss']:.4f}", ""
    yield "inconclusive", f"{report['inconclusive']:.2%}", ""
    if "train_accuracy" in report:
        about = f"on its own {report['train_rows']:,} training rows"
        yield "train accuracy", f"{report['train_accuracy']:.2%}", about


def _confusion(confusion: dict[str, dict[str, int]]) -> Part:
    if len(confusion) <= _MATRIX_CLASSES:
        rows = [[t, *(said.get(a, 0) for a in confusion)] for t, said in confusion.items()]
        return table(["confusion: label ↓ answer →", *confusion], rows)
    errors = [(t, a, n) for t, said in confusion.items() for a, n in said.items() if a != t]
    errors.sort(key=lambda error: -error[2])
    return table(["commonest confusions: label", "answer", "rows"], errors[:_MATRIX_CLASSES], 2)


def compare(
    model: o.ModelName,
    spec: Annotated[Path, o.option("FILE", "The whole new spec, in TOML.")],
    ctx: o.Context,
) -> None:
    """Each row is scored and then learned, under both specs. Nothing is changed."""
    store, given = ctx.store(model), ENCODERS.trust(Spec.load(spec))
    rows = rebuild.HistoryRows(store, read_meta(store))
    challenger, classes = rebuild.plan(rows.spec, given, (chunk.versions for chunk in rows))
    if not classes:
        raise InputError(f"the history of {model} has no rows yet")
    comparison = Comparison(rows.spec, challenger)
    with terminal.counting("replaying", classes.total()) as advance:
        for chunk in rows:
            comparison.add(chunk.versions)
            advance(len(chunk.ids))
    if not comparison.rows:
        raise InputError(f"one of the two specs takes none of the {classes.total():,} rows")
    note(*gaps(rows))
    report = {"model": model, **comparison.report()}
    ctx.conclude(report, _verdict(report))


def _verdict(report: Report) -> Iterator[Part]:
    both, lines = (report["live"], report["challenger"]), []
    classes = _largest_classes(both[0])
    for key in _COUNTS + _SHARES + _SCORES:
        figures = [each.get(key) for each in both]
        if any(figures) and (key != "top3_accuracy" or len(classes) > 3):
            name = _HEADINGS.get(key) or key.replace("_", " ").replace("f1", "F1")
            lines.append((name, *(map(percent, figures) if key in _SHARES else figures)))
    for name, _ in classes[:_COMPARED_CLASSES]:
        recalls = (each["classes"].get(name, {}).get("recall") for each in both)
        lines.append((f"recall of {name}", *map(percent, recalls)))
    yield from (table(["", "live", "challenger"], lines), "")
    wins = f"only the challenger is right on {report['only_challenger_right']:,} rows"
    yield f"{wins}, and only the live spec on {report['only_live_right']:,}"
    p_value = "p < 0.001" if report["p_value"] < 0.001 else f"p = {report['p_value']:.2g}"
    winner = {"live": "the live spec", "challenger": "the challenger"}.get(report["better"])
    found = f"{winner} is more accurate, by more than chance" if winner else "that may be chance"
    yield f"{found} (McNemar's test, {p_value})"
