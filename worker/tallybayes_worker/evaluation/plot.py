"""The learning curve and the reliability diagram, as a picture."""

from pathlib import Path
from typing import Any

from tallybayes.errors import SetupError


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SetupError(
            "--plot needs the plot extra: in the checkout, pip install '.[plot]'"
        ) from None
    return Figure(figsize=(11, 4.5), layout="constrained")


def draw(figure: Any, report: dict[str, Any], path: Path) -> None:
    curve, reliability = figure.subplots(1, 2, width_ratios=[3, 2])

    def series(name: str, *keys: str) -> list[list[float]]:
        return [[point[key] for point in report[name]] for key in keys]

    curve.plot(*series("curve", "row", "accuracy"), marker=".", label="model")
    curve.axhline(report["baseline_accuracy"], color="grey", linestyle="--", label="majority")
    curve.axhline(report["repeat_accuracy"], color="grey", linestyle=":", label="repeat last")
    curve.set(title="Learning curve", xlabel="rows scored", ylabel="accuracy", ylim=(0, 1.02))
    curve.legend(loc="lower right")

    reliability.plot([0, 1], [0, 1], color="grey", linestyle="--")
    reliability.plot(*series("reliability", "confidence", "accuracy"), marker="o")
    reliability.set(
        title=f"Reliability (calibration error {report['calibration_error']:.3f})",
        xlabel="probability given to the answer",
        ylabel="share that were right",
    )
    figure.savefig(path, dpi=120)
