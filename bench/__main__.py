import argparse
from pathlib import Path

from bench import (
    accuracy,
    adaptive,
    classes,
    counters,
    data,
    history,
    http,
    latency,
    models,
    parent,
    scale,
    soak,
    tags,
    throughput,
)
from bench import text as text_models
from bench.report import describe_machine
from bench.service import Service, service

PARTS = [
    "throughput",
    "counters",
    "accuracy",
    "latency",
    "models",
    "parent",
    "http",
    "scale",
    "history",
    "adaptive",
    "text",
    "classes",
    "tags",
]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench", epilog="Files are CSV, with the label last."
    )
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)} and soak; all but soak by default"
    )
    parser.add_argument("--table", type=Path, help="numbers and categories, two classes")
    parser.add_argument(
        "--text", type=Path, action="append", default=[], help="text in the last column but one"
    )
    parser.add_argument(
        "--split",
        type=Path,
        nargs=2,
        metavar=("TRAIN", "TEST"),
        action="append",
        default=[],
        help="for text, accuracy and parent: one text column",
    )
    parser.add_argument("--tags", type=Path, help="JSON Lines: a text, and then an array of tags")
    parser.add_argument("--embed", metavar="ENCODER", help="for text: also try this encoder")
    parser.add_argument(
        "--stream", type=Path, action="append", default=[], help="for adaptive and accuracy"
    )
    parser.add_argument(
        "--shuffled", type=Path, action="append", default=[], help="the same, shuffled"
    )
    parser.add_argument("--runs", type=int, default=5, help="each figure is their median")
    parser.add_argument("--seed", type=int, default=0, help="draws the soak's settings and kills")
    options = parser.parse_args()
    if unknown := {*options.parts} - {*PARTS, "soak"}:
        parser.error(f"there is no part {min(unknown)}")
    with service() as running:
        describe_machine(running)
        for part in options.parts or PARTS:
            run(part, running, options)


def run(part: str, running: Service, options: argparse.Namespace) -> None:
    table = data.read(options.table) if options.table else data.census()
    texts = [*map(data.read, options.text)] or [data.messages()]
    text = texts[0].last_feature()
    runs, streams = options.runs, [*map(data.read, options.stream)]
    streams += [data.read(path, shuffle=True) for path in options.shuffled]
    splits = [(data.read(train), data.read(test)) for train, test in options.split]
    parts = {
        "throughput": lambda: throughput.run(running, table, text, runs),
        "models": lambda: models.run(running, runs),
        "parent": lambda: parent.run(
            running, splits or [data.messages(classes=30).last_fifth()], runs
        ),
        "http": lambda: http.run(running, table, runs),
        "latency": lambda: latency.run(running, table, text, runs),
        "scale": lambda: scale.run(running, table, runs),
        "history": lambda: history.run(running, table, runs),
        "adaptive": lambda: adaptive.run(
            running, streams or [data.census(10_000), data.drifting()]
        ),
        "counters": lambda: counters.run(running, texts, runs),
        "accuracy": lambda: accuracy.run(streams or [data.census(10_000)], splits),
        "text": lambda: text_models.run([*splits, text.last_fifth()], options.embed),
        "classes": lambda: classes.run(runs),
        "tags": lambda: tags.run(running, options.tags, runs),
        "soak": lambda: soak.run(running, options.seed),
    }
    parts[part]()


main()
