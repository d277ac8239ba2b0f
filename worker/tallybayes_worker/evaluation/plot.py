"""The learning curve, the trade between thresholds, and the reliability diagram, as a picture.

No text stands inside the axes, where the data would decide its place. Legends go below them.
"""

from pathlib import Path
from typing import Any

import numpy as np

from tallybayes.errors import SetupError
from tallybayes.values import quote
from tallybayes_worker.evaluation.scoreboard import Curve

_POINTS = 400
_TITLE_CHARS = 20  # of a class's name
_FEWEST_ROWS = 30  # in a point of the reliability diagram; fewer would show only chance


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SetupError("--plot needs the plot extra: pip install 'tallybayes[plot]'") from None
    return Figure(figsize=(13, 4.6), layout="constrained")


def draw(figure: Any, report: dict[str, Any], thresholds: Curve, path: Path) -> None:
    learning, trade, reliability = figure.subplots(1, 3)
    _learning(learning, report)
    _trade(trade, report, thresholds)
    _reliability(reliability, report)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.title.set_parse_math(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def _learning(axes: Any, report: dict[str, Any]) -> None:
    rows, accuracy = ([point[key] for point in report["curve"]] for key in ("row", "accuracy"))
    axes.plot(rows, accuracy, marker=".", label="model")
    axes.axhline(report["baseline_accuracy"], color="grey", linestyle="--", label="commonest label")
    axes.axhline(report["repeat_accuracy"], color="grey", linestyle=":", label="label before")
    axes.set(title="Learning curve", xlabel="rows scored", ylabel="accuracy", ylim=(0, 1.02))
    axes.set_xlim(0, 1.03 * rows[-1])
    axes.locator_params("x", nbins=3 if rows[-1] > 10**6 else 5, integer=True)
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _trade(axes: Any, report: dict[str, Any], curve: Curve) -> None:
    """Precision against recall for a positive class, and otherwise against coverage."""
    flagging = "recall" in report["thresholds"][0]
    share, reached = ("recall", curve.hits) if flagging else ("coverage", curve.rows)
    shares = reached / max(reached[-1], 1)
    some = np.unique(np.searchsorted(shares, np.linspace(0, shares[-1], _POINTS)[1:]))
    axes.plot(shares[some], (curve.hits / curve.rows)[some])
    for point, marker in zip(report["thresholds"][::2], "os^D", strict=True):
        place = (point[share], point["precision"]) if point[share] else ([], [])
        axes.plot(*place, marker, label=f"threshold {point['threshold']:g}")
    title = "Acting above a threshold"
    if flagging:
        name = quote(report["positive"])
        title = f"Flagging {name[:_TITLE_CHARS]}{'...' if name[_TITLE_CHARS:] else ''}"
    axes.set(
        title=title,
        xlabel="recall: share of it flagged" if flagging else "coverage: share acted on",
        ylabel="precision: share of those right",
        xlim=(0, 1.03),
        ylim=(min(axes.get_ylim()[0], 0.95), 1.005),
    )


def _reliability(axes: Any, report: dict[str, Any]) -> None:
    pools = [np.zeros(3)]
    for point in reversed(report["reliability"]):
        if pools[-1][0] >= _FEWEST_ROWS:
            pools.append(np.zeros(3))
        pools[-1] += point["rows"] * np.array([1, point["confidence"], point["accuracy"]])
    if len(pools) > 1 and pools[-1][0] < _FEWEST_ROWS:
        pools[-2:] = [pools[-2] + pools[-1]]
    rows, confidence, correct = np.array(pools).T
    axes.plot(confidence / rows, correct / rows, marker="o", label="model")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", label="perfect")
    axes.set(
        title=f"Reliability (calibration error {report['calibration_error']:.3f})",
        xlabel="probability given to the answer",
        ylabel="share that were right",
    )
