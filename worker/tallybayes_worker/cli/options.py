"""The arguments that commands share, and what they lead to."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from tallybayes.client.clients import Client
from tallybayes.errors import SetupError
from tallybayes.store.database import Database, Store
from tallybayes_worker.cli.terminal import Part, note, say
from tallybayes_worker.runtime.local_redis import find_local
from tallybayes_worker.runtime.settings import Settings
from tallybayes_worker.tables.reader import TableFile, open_table
from tallybayes_worker.tables.records import ReadOptions, Wanted


def argument(metavar: str, help: str) -> Any:
    return Argument(metavar=metavar, help=help)


def option(metavar: str, help: str, *flags: str, **rules: Any) -> Any:
    return Option(*flags, metavar=metavar, help=help, **rules)


ModelName = Annotated[str, argument("MODEL", "The model's name.")]
ModelList = Annotated[str, argument("MODEL", "The model's name, or several with commas between.")]
Pattern = Annotated[str, argument("MODEL", "The model's name, or a pattern such as 'tenant-*'.")]
File = Annotated[str, argument("FILE", "CSV, TSV, JSON, JSON Lines, Parquet or xlsx; - for stdin.")]
Redis = Annotated[str | None, option("URL", "The server; or set TALLYBAYES_REDIS_URL.")]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]
SpecFile = Annotated[Path | None, option("FILE", "A spec in TOML.", "--spec")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
Wait = Annotated[bool, Option("--wait", help="Wait for a trainer; fail if it rejects a row.")]


@dataclass
class Context:
    """The options that most commands end with: which server to use, and who reads the output."""

    redis: Redis = None
    as_json: Json = False

    @cached_property
    def settings(self) -> Settings:
        return Settings.load(redis_url=self.redis)

    def url(self) -> str:
        """The one that was given or, only if none was, the server that a `serve` has started."""
        if self.settings.redis_url is not None:
            return self.settings.redis_url.get_secret_value()
        if url := find_local(self.settings.data_dir):
            return url
        raise SetupError(
            "no Redis was named: pass --redis URL, set TALLYBAYES_REDIS_URL, "
            "or let `tallybayes serve MODEL` start a local one"
        )

    def database(self) -> Database:
        return Database(self.url(), self.settings.prefix)

    def store(self, model: str) -> Store:
        return Store(self.database(), model)

    def client(self, model: str, timeout: float = 5.0) -> Client:
        return Client(self.url(), model, timeout=timeout, prefix=self.settings.prefix)

    def tell(self, *parts: Part) -> None:
        """What comes before the result. It keeps out of the way of JSON."""
        say(*parts, stderr=self.as_json)

    def conclude(self, report: object, parts: Iterable[Part] = ()) -> None:
        """The result, for programs or for people."""
        if self.as_json:
            print(json.dumps(report, allow_nan=False))
        else:
            say(*parts)


def names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",")] if listed else []


def _delimiter(given: str) -> str:
    if given in ("tab", "\\t"):
        return "\t"
    if len(given) != 1 or given in '"\r\n':
        raise BadParameter("it must be one character, or tab", param_hint="--delimiter")
    return given


@dataclass(frozen=True)
class TableOptions(ReadOptions):
    """The options of every command that reads a table."""

    encoding: Annotated[str | None, option("NAME", "If the file is not UTF-8.")]
    delimiter: Annotated[
        str | None, option("CHAR", "Between values: one character, or tab.", parser=_delimiter)
    ]
    columns: Annotated[Any, option("NAMES", "Names for the columns, as in a,b,c.", parser=names)]
    decimal: Annotated[Literal[".", ","] | None, option("MARK", "The decimal mark: . or ,")]
    sheet: Annotated[str | None, option("NAME", "Which sheet of a workbook.")]

    def open(
        self, file: str, wanted: Wanted, passes: bool = True
    ) -> AbstractContextManager[TableFile]:
        return open_table(file, self, wanted, note, passes)
