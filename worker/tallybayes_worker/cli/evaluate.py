"""The command that tries a spec, or a live model, on a file."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from rich.console import RenderableType
from typer import BadParameter, Option

from tallybayes.errors import InputError
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.learning.parent import check_parent
from tallybayes.learning.weights import WEIGHTS, read_weights
from tallybayes.spec import Spec
from tallybayes.store.replica import Replica
from tallybayes.store.streams import parent_problem
from tallybayes.values import quote
from tallybayes_worker.cli import options as o
from tallybayes_worker.cli.sources import SpecSource, check_columns, note_labels
from tallybayes_worker.cli.terminal import (
    chart,
    emit,
    grid,
    note,
    number,
    percent,
    say,
    show,
    table,
    text,
    weights_table,
)
from tallybayes_worker.evaluation import plot as plotting
from tallybayes_worker.evaluation.scoreboard import Scoreboard
from tallybayes_worker.evaluation.trial import Trial
from tallybayes_worker.tables.reader import Rejects, TableFile, open_table
from tallybayes_worker.tables.records import FileError, Record, Wanted


def _share(given: str) -> float:
    if not 0 < float(given) < 1:
        raise BadParameter("it must be between 0 and 1, as in 0.2 or 0.95")
    return float(given)


_SHARE = partial(Option, metavar="SHARE", parser=_share)
_Result = tuple[Scoreboard, dict[str, Any]]


@dataclass(frozen=True)
class _Span:
    records: Iterable[Record]
    start: int
    stop: int | None

    def __iter__(self) -> Iterator[Record]:
        return islice(self.records, self.start, self.stop)


@dataclass(kw_only=True)
class Plan:
    """The options that say which rows are learned and which are scored, and how."""

    positive: Annotated[
        str | None, Option(metavar="CLASS", help="Measure how well this class is flagged.")
    ] = None
    precision: Annotated[
        float | None, _SHARE(help="Answer only where this share will be right.")
    ] = None
    shuffle: Annotated[bool, Option("--shuffle", help="Shuffle the rows, in memory.")] = False
    seed: Annotated[int | None, Option(metavar="N", help="Shuffle with this seed, not 0.")] = None
    holdout: Annotated[
        float | None, _SHARE(help="Test on this last part, and train on the rest.")
    ] = None
    test: Annotated[
        str | None, Option(metavar="FILE", help="Test on this file, after training on the other.")
    ] = None
    delay: Annotated[
        int, Option(min=0, metavar="N", help="Each label comes N rows after its prediction.")
    ] = 0
    layout: o.TableOptions

    def __post_init__(self) -> None:
        if (self.holdout is not None) + bool(self.test) + bool(self.delay) > 1:
            raise BadParameter("--holdout, --test and --delay do not go together")
        if self.shuffle and self.seed is None:
            self.seed = 0

    def try_model(
        self, file: str, name: str, classifier: OnlineClassifier, parent: OnlineClassifier | None
    ) -> _Result:
        if not (classifier.events or parent):
            raise InputError(f"the model {name} has learned nothing yet")
        trial = Trial(classifier, (), self.positive, parent.as_parent if parent else None)
        (board,), rejected = self._test_on(file, [trial])
        return self._result(trial, board, {"model": name, "rejected": rejected})

    def try_spec(
        self, file: str, source: SpecSource, name: str | None, parent: OnlineClassifier | None
    ) -> _Result:
        """With a parent of that name, it is also tried alone."""
        rejects, extra = Rejects(), dict[str, Any]()
        with open_table(file, self.layout, source.wanted, note, passes=True) as table:
            spec, training, testing = self._prepare(table, source)
            check_columns(table, training, spec, labelled=True)
            if self.precision:
                positive = self.positive or spec.positive
                threshold = spec.threshold if spec.multilabel else None
                spec = spec.but(precision=self.precision, positive=positive, threshold=threshold)
            trials = [Trial(spec, training, self.positive)]
            if parent:
                check_parent(spec := spec.but(parent=name), parent.spec)
                trials.insert(0, Trial(spec, training, self.positive, parent.as_parent))
            elif spec.parent:
                table.note(f"it is tried alone; for the gain, pass --parent {spec.parent}")
            trial, *alone = trials
            if testing or self.test:
                trial.train(training, rejects)
                board = trial.test(training, Rejects())
                extra["train_rows"] = board.rows
                extra["train_accuracy"] = board.correct / max(board.rows, 1)
            else:
                board = trial.test_then_train(training, rejects, self.delay)
            if testing and board.rows:
                board = trial.test(testing, rejects)
            _require_rows(board, rejects)
            boards = [board, *(self._try_alone(each, training, testing) for each in alone)]
            note_labels(table, trial.class_counts, board.positive or spec.multilabel)
            if trial.sorted_by_class and not self.test:
                table.note("it is sorted by class, which distorts these figures; pass --shuffle")
        (board, *others), rejected = self._test_on(self.test, trials) if self.test else (boards, 0)
        for other in others:
            extra |= {"parent": name, "accuracy_alone": other.correct / other.rows}
        return self._result(trial, board, extra | {"rejected": rejects.count + rejected})

    def _try_alone(
        self, trial: Trial, training: Iterable[Record], testing: _Span | None
    ) -> Scoreboard:
        if not (testing or self.test):
            return trial.test_then_train(training, Rejects(), self.delay)
        trial.train(training, Rejects())
        return trial.test(testing or (), Rejects())

    def _test_on(self, file: str, trials: list[Trial]) -> tuple[list[Scoreboard], int]:
        (trial, *others), rejects = trials, Rejects()
        spec = trial.classifier.spec
        with open_table(file, self.layout, Wanted.of(spec), note, passes=True) as table:
            check_columns(table, table, spec, labelled=True)
            board = trial.test(table, rejects)
            _require_rows(board, rejects)
            return [board, *(other.test(table, Rejects()) for other in others)], rejects.count

    def _result(self, trial: Trial, board: Scoreboard, extra: dict[str, Any]) -> _Result:
        if self.positive and board.positive not in trial.names:
            known = ", ".join(map(quote, sorted(trial.names.values())[:10]))
            message = f"there is no class {quote(self.positive)} among {known}"
            raise BadParameter(message, param_hint="--positive")
        counts = trial.classifier.class_counts
        learned_first = "model" in extra or "train_rows" in extra
        majority = (
            max(sorted(counts), key=counts.__getitem__, default=None) if learned_first else None
        )
        report = board.report(trial.shown(board), majority) | extra
        report |= read_weights(trial.classifier.spec, trial.classifier.parameters.get(WEIGHTS, ""))
        return board, report | {"spec": trial.classifier.spec.to_toml()}

    def _prepare(
        self, table: TableFile, source: SpecSource
    ) -> tuple[Spec, Iterable[Record], _Span | None]:
        """The spec, the rows to train on, and those held out."""
        training, testing = self._split(table)
        if self.seed is None:
            return source.spec(table, training, warn_of_labels=False), training, testing
        # Ids show by their order in the file. The spec then decides how numbers are read.
        in_order = sorted(training, key=lambda record: record.line)
        spec = source.spec(table, in_order, warn_of_labels=False)
        del training, testing, in_order
        return spec, *self._split(table)

    def _split(self, records: Iterable[Record]) -> tuple[Iterable[Record], _Span | None]:
        if self.seed is not None:
            records = list(records)
            random.Random(self.seed).shuffle(records)
        if self.holdout is None:
            return records, None
        total = sum(1 for _ in records)
        cut = total - max(round(total * self.holdout), 1)
        if cut < 1:
            raise FileError(f"with {total} rows, --holdout leaves none to train on")
        return _Span(records, 0, cut), _Span(records, cut, None)


def _require_rows(board: Scoreboard, rejects: Rejects) -> None:
    if not board.rows:
        raise FileError("no row is usable; line {}: {}".format(*rejects.first[0]))
    note(*rejects.summary())


def evaluate(
    file: o.File,
    source: SpecSource,
    plan: Plan,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Test this live model, unchanged.")
    ] = None,
    parent: Annotated[
        str | None,
        Option("--parent", metavar="MODEL", help="Lean on this live model; show the gain."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw learning, thresholds and reliability.")
    ] = None,
    redis: o.Redis = None,
    as_json: o.Json = False,
) -> None:
    """By default each row is scored and then learned, in file order, as the service does it."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")
    figure = plotting.new_figure() if plot else None

    def load(name: str) -> OnlineClassifier:
        return Replica.load(o.open_store(redis, name)).classifier

    if not model:
        board, report = plan.try_spec(file, source, parent, load(parent) if parent else None)
    elif (
        parent or source != SpecSource() or plan != Plan(positive=plan.positive, layout=plan.layout)
    ):
        raise BadParameter("--model goes with no flag that chooses a spec or the rows to learn")
    else:
        parent = (classifier := load(model)).spec.parent
        if parent and (problem := parent_problem(o.open_store(redis, parent))):
            note(f"it answers without its parent {parent}: {problem}")
            parent = None
        board, report = plan.try_model(file, model, classifier, load(parent) if parent else None)
    if plot:
        plotting.draw(figure, report, board.threshold_curve(), plot)
    if as_json:
        emit(report)
        return
    if not source.path and not model:
        say(*report["spec"].splitlines(), "")
    show(*_summary(report))


# What `evaluate` found, laid out for people.

_MATRIX_CLASSES = 10
_LISTED_CLASSES = 30


def _summary(report: dict[str, Any]) -> Iterator[RenderableType]:
    yield from (grid(_headlines(report)), "")
    classes = sorted(report["classes"].items(), key=lambda item: -item[1]["rows"])
    yield table(
        ["tag" if "micro_f1" in report else "class", "rows", "precision", "recall"],
        [
            (name, number(c["rows"]), percent(c["precision"]), percent(c["recall"]))
            for name, c in classes[:_LISTED_CLASSES]
        ],
    )
    if len(classes) > _LISTED_CLASSES:
        yield f"and {len(classes) - _LISTED_CLASSES} smaller classes, which --json lists"
    if "micro_f1" in report:
        return
    yield from ("", _confusion(report["confusion"]), "")
    if "weights" in report:
        yield from (weights_table(report), "")
    yield from (*_thresholds(report), "")
    yield f"accuracy over time, from row 1 to row {report['rows']:,}"
    yield chart([point["accuracy"] for point in report["curve"]])


def _headlines(report: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    tested = "train_accuracy" in report or "model" in report
    yield "rows", number(report["rows"]), "tested" if tested else "each scored, then learned"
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


def _thresholds(report: dict[str, Any]) -> Iterator[RenderableType]:
    points = report["thresholds"]
    threshold, *shares = points[0]
    if "recall" in shares:
        yield text(f"flagging {report['positive']} when its probability reaches a threshold")
    else:
        yield "acting on an answer only when its probability reaches a threshold"
    rows = [[f"{point[threshold]:g}", *(percent(point[s]) for s in shares)] for point in points]
    yield table([threshold, *shares], rows)


def _confusion(confusion: dict[str, dict[str, int]]) -> RenderableType:
    if len(confusion) <= _MATRIX_CLASSES:
        rows = [[t, *(number(said.get(a, 0)) for a in confusion)] for t, said in confusion.items()]
        return table(["confusion: label ↓ answer →", *confusion], rows)
    errors = [(t, a, n) for t, said in confusion.items() for a, n in said.items() if a != t]
    errors.sort(key=lambda error: -error[2])
    return table(["commonest confusions: label", "answer", "rows"], errors[:_MATRIX_CLASSES], 2)
