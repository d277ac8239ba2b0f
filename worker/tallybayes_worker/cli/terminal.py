"""Plain output. Users' text is shown, and never obeyed."""

import json
import re
import sys

# Control characters, those that reorder a line, and what stands for undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_FILE = re.compile(f"(?![\t\n]){_UNSAFE.pattern}")


def printable(text: object, lines: bool = False) -> str:
    pattern = _UNSAFE_IN_FILE if lines else _UNSAFE
    return pattern.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def note(*lines: str) -> None:
    """For people, beside the output proper."""
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def emit(report: object) -> None:
    print(json.dumps(report, allow_nan=False))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
