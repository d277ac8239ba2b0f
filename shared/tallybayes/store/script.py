"""The Lua scripts in `lua/`. Each is sent with the helpers of `prelude.lua` in front."""

import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files

Command = tuple[str | bytes | int | float, ...]
Argument = str | bytes | int

SOURCES: dict[object, str] = {}  # by SHA-1, for a server that does not have the script yet


class Script:
    def __init__(self, name: str) -> None:
        folder = files(__package__) / "lua"
        source = "".join((folder / f"{part}.lua").read_text("utf-8") for part in ("prelude", name))
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        SOURCES[self.sha] = source

    def __call__(
        self, keys: Sequence[str], *lists: Sequence[Argument], **options: object
    ) -> Command:
        """A call that passes `options` as JSON, then each list after its length."""
        arguments: list[Argument] = [json.dumps(options) if options else "{}"]
        for items in lists:
            arguments.append(len(items))
            arguments += items
        return ("EVALSHA", self.sha, len(keys), *keys, *arguments)
