"""The learning curve, the trade between thresholds, and the reliability diagram, as a picture."""

from pathlib import Path
from typing import Any

import numpy as np

from tallybayes.errors import SetupError
from tallybayes.values import quote
from tallybayes_worker.evaluation.scoreboard import Curve

_POINTS = 400


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SetupError("--plot needs the plot extra: pip install 'tallybayes[plot]'") from None
    return Figure(figsize=(13, 4), layout="constrained")


def draw(figure: Any, report: dict[str, Any], thresholds: Curve, path: Path) -> None:
    learning, trade, reliability = axes = figure.subplots(1, 3)
    _learning(learning, report)
    _trade(trade, report, thresholds)
    _reliability(reliability, report)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def _learning(axes: Any, report: dict[str, Any]) -> None:
    axes.plot(*_series(report["curve"], "row", "accuracy"), marker=".", label="model")
    axes.axhline(report["baseline_accuracy"], color="grey", linestyle="--", label="commonest label")
    axes.axhline(report["repeat_accuracy"], color="grey", linestyle=":", label="label before")
    axes.set(title="Learning curve", xlabel="rows scored", ylabel="accuracy", ylim=(0, 1.02))
    axes.legend(loc="lower right")


def _trade(axes: Any, report: dict[str, Any], curve: Curve) -> None:
    """Precision against recall for a positive class, and otherwise against coverage."""
    flagging = "recall" in report["thresholds"][0]
    share = "recall" if flagging else "coverage"
    reached = curve.hits if flagging else curve.rows
    shares = reached / max(reached[-1], 1)
    some = np.unique(np.searchsorted(shares, np.linspace(0, shares[-1], _POINTS)[1:]))
    (line,) = axes.plot(shares[some], (curve.hits / curve.rows)[some])
    for point in report["thresholds"][::2]:
        if point[share]:
            place = point[share], point["precision"]
            axes.plot(*place, marker="o", color=line.get_color())
            axes.annotate(f"{point['threshold']:g}", place, (4, 5), textcoords="offset points")
    axes.set(
        title=f"Flagging {quote(report['positive'])}" if flagging else "Acting above a threshold",
        xlabel="recall: share of it flagged" if flagging else "coverage: share acted on",
        ylabel="precision: share of those right",
        xlim=(0, 1.06),
    )
    axes.title.set_parse_math(False)


def _reliability(axes: Any, report: dict[str, Any]) -> None:
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--")
    axes.plot(*_series(report["reliability"], "confidence", "accuracy"), marker="o")
    axes.set(
        title=f"Reliability (calibration error {report['calibration_error']:.3f})",
        xlabel="probability given to the answer",
        ylabel="share that were right",
    )


def _series(points: list[dict[str, float]], *keys: str) -> list[list[float]]:
    return [[point[key] for point in points] for key in keys]
