"""The Lua scripts in `lua/`. Each is sent with `prelude.lua`, and the libraries that it names."""

import hashlib
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

Command = tuple[str | bytes | int | float, ...]
Argument = str | bytes | int

_CALL = re.compile(r"\bcall(?:_with)?\('([A-Z]+)'(?:, '([A-Z]+)')?")
# Redis checks a permission only for a call of the right length. Other commands can take 7 words.
_FIXED_LENGTHS = {
    1: ["TIME"],
    2: ["GET", "HGETALL", "HKEYS", "HLEN", "PERSIST", "STRLEN", "TYPE", "XLEN", "ZCARD"],
    3: ["APPEND", "HEXISTS", "HGET", "HSTRLEN", "RENAME", "XINFO GROUPS", "ZSCORE"],
    4: [
        "GETRANGE",
        "HINCRBY",
        "XINFO CONSUMERS",
        "ZCOUNT",
        "ZINCRBY",
        "ZREMRANGEBYRANK",
        "ZREMRANGEBYSCORE",
    ],
    5: ["XGROUP DELCONSUMER"],
}
_SCRIPTS: dict[object, "Script"] = {}  # by SHA-1


class BulkyCommand(tuple[Any, ...]):
    """A command with megabytes in a memoryview, which are sent from where they lie."""


class Script:
    def __init__(self, name: str, *libraries: str) -> None:
        folder = files(__package__) / "lua"
        paths = [
            *(folder / "lib" / f"{n}.lua" for n in ("prelude", *libraries)),
            folder / f"{name}.lua",
        ]
        code = "".join(path.read_text("utf-8") for path in paths)
        # Taken from the source, so that the check before the first write cannot miss one.
        self.commands = sorted({" ".join(call).strip() for call in _CALL.findall(code)})
        samples = ", ".join(map(_sample_call, self.commands))
        self.name = name
        self.source = f"local function sample_calls(k) return {{{samples}}} end\n{code}"
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        _SCRIPTS[self.sha] = self

    def __call__(
        self, keys: Sequence[str], /, *lists: Sequence[Argument], **options: object
    ) -> Command:
        """A call that passes `options` as JSON, then each list after its length."""
        arguments: list[Argument] = [json.dumps(options) if options else "{}"]
        for items in lists:
            arguments.append(len(items))
            arguments += items
        return ("EVALSHA", self.sha, len(keys), *keys, *arguments)


def with_source(command: Command) -> Command:
    """The same call, for a server that does not have the script yet."""
    return type(command)(("EVAL", _SCRIPTS[command[1]].source, *command[2:]))


def name_of(command: Command) -> str:
    """What to call a command in a message."""
    return f"the {_SCRIPTS[command[1]].name} script" if command[0] == "EVALSHA" else str(command[0])


def _sample_call(command: str) -> str:
    """A Lua table: the command's name, then a call of it with the key `k` for each argument."""
    words = list(map(repr, command.split()))
    length = next((n for n, names in _FIXED_LENGTHS.items() if command in names), 7)
    return "{" + ", ".join([repr(command), *words, *"k" * (length - len(words))]) + "}"
