"""No two labels of the picture overlap, whatever the data."""

from itertools import combinations

import pandas as pd
import pytest
from matplotlib.text import Text

from support.data import mixed_rows
from tallybayes_worker.evaluation import plot

LONG = "W" * 300
TABLES = {
    "mixed": (mixed_rows(200), []),
    "sure": ([{"x": "ab"[n % 2], "y": n % 2} for n in range(3000)], ["--holdout", 0.5]),
    "tiny": ([{"x": "a", "y": "A"}, {"x": "b", "y": "B"}], []),
    "long": ([{"x": n % 3, "y": [LONG, "b"][n % 2]} for n in range(60)], ["--positive", LONG]),
}


@pytest.mark.parametrize("name", TABLES)
def test_no_labels_overlap(cli, tmp_path, monkeypatch, name):
    boxes, draw = {}, Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text():
            boxes[text] = text.get_window_extent(renderer)
        draw(text, renderer)

    def on_one_canvas(figure, *arguments):
        picture(figure, *arguments)
        monkeypatch.setattr(Text, "draw", record)
        figure.draw_without_rendering()
        assert all(figure.bbox.contains(*box.min) for box in boxes.values())

    picture, (rows, flags) = plot.draw, TABLES[name]
    monkeypatch.setattr(plot, "draw", on_one_canvas)
    pd.DataFrame(rows).to_json(path := tmp_path / "t.jsonl", orient="records", lines=True)
    assert cli("evaluate", path, "--label", "y", "--plot", tmp_path / "p.png", *flags).code == 0
    assert len(boxes) > 30
    assert [(a, b) for a, b in combinations(boxes, 2) if boxes[a].overlaps(boxes[b])] == []
