"""What `evaluate` found, laid out for people."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from tallybayes_worker.cli.terminal import chart, grid, number, percent, table, text

_MATRIX_CLASSES = 10
_LISTED_CLASSES = 30


def summary(report: dict[str, Any]) -> Iterator[RenderableType]:
    yield from (grid(_headlines(report)), "")
    classes = sorted(report["classes"].items(), key=lambda item: -item[1]["rows"])
    yield table(
        ["class", "rows", "precision", "recall"],
        [
            (name, number(c["rows"]), percent(c["precision"]), percent(c["recall"]))
            for name, c in classes[:_LISTED_CLASSES]
        ],
    )
    if len(classes) > _LISTED_CLASSES:
        yield f"and {len(classes) - _LISTED_CLASSES} smaller classes, which --json lists"
    yield from ("", _confusion(report["confusion"]), "")
    yield from (*_thresholds(report), "")
    yield f"accuracy over time, from row 1 to row {report['rows']:,}"
    yield chart([point["accuracy"] for point in report["curve"]])


def _headlines(report: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    tested = "train_accuracy" in report or "model" in report
    yield "rows", number(report["rows"]), "tested" if tested else "each scored, then learned"
    yield "accuracy", text(f"{report['accuracy']:.2%}", "bold"), f"{report['correct']:,} right"
    yield "  majority", f"{report['baseline_accuracy']:.2%}", "always the commonest label"
    yield "  repeat", f"{report['repeat_accuracy']:.2%}", "always the label before"
    if len(report["classes"]) > 3:
        yield "  top 3", f"{report['top3_accuracy']:.2%}", "the label is among the three likeliest"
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
        own = f"on its own {report['train_rows']:,} training rows"
        yield "train accuracy", f"{report['train_accuracy']:.2%}", own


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
