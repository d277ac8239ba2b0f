"""The arguments that commands share, and what they lead to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from tallybayes.client.clients import Client
from tallybayes.errors import SetupError
from tallybayes.store.database import Database, Store
from tallybayes_worker.runtime.local_redis import find_local
from tallybayes_worker.runtime.settings import Settings
from tallybayes_worker.tables.records import ReadOptions

ModelName = Annotated[str, Argument(metavar="MODEL", help="The model's name.")]
ModelList = Annotated[
    str, Argument(metavar="MODEL", help="The model's name, or several with commas between.")
]
File = Annotated[
    str, Argument(metavar="FILE", help="CSV, TSV, JSON, JSON Lines, Parquet or xlsx; - for stdin.")
]
Redis = Annotated[
    str | None, Option("--redis", metavar="URL", help="The server; or set TALLYBAYES_REDIS_URL.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]
SpecFile = Annotated[Path | None, Option("--spec", metavar="FILE", help="A spec in TOML.")]
NewSpec = Annotated[Path, Option("--spec", metavar="FILE", help="The whole new spec, in TOML.")]
SINCE = Option("--since", metavar="TIME", help="From then on: ISO 8601, or an age such as 90m.")
Since = Annotated[str | None, SINCE]
Until = Annotated[str | None, Option("--until", metavar="TIME", help="Up to then, and not to now.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
Wait = Annotated[bool, Option("--wait", help="Wait for a trainer; fail if it rejects a row.")]

Label = Annotated[
    str | None, Option("--label", metavar="COLUMN", help="Infer a spec that predicts this column.")
]
Ignore = Annotated[
    list[str] | None,
    Option("--ignore", metavar="COLUMNS", help="Leave these out of an inferred spec: a,b,c."),
]
Adaptive = Annotated[bool, Option("--adaptive", help="Follow drift, and use pairs of features.")]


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

    encoding: Annotated[str | None, Option(metavar="NAME", help="If the file is not UTF-8.")] = None
    delimiter: Annotated[
        str | None,
        Option(metavar="CHAR", parser=_delimiter, help="Between values: one character, or tab."),
    ] = None
    columns: Annotated[
        Any, Option(metavar="NAMES", parser=names, help="Names for the columns, as in a,b,c.")
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, Option(metavar="MARK", help="The decimal mark: . or ,")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="Which sheet of a workbook.")] = None


def server_url(settings: Settings) -> str:
    """The URL that was given or, only if none was, the server that a `serve` has started."""
    if settings.redis_url is not None:
        return settings.redis_url.get_secret_value()
    if url := find_local(settings.data_dir):
        return url
    raise SetupError(
        "no Redis was named: pass --redis URL, set TALLYBAYES_REDIS_URL, "
        "or let `tallybayes serve MODEL` start a local one"
    )


def open_database(redis: str | None) -> Database:
    settings = Settings.load(redis_url=redis)
    return Database(server_url(settings), settings.prefix)


def open_store(redis: str | None, model: str) -> Store:
    return Store(open_database(redis), model)


def open_client(redis: str | None, model: str, timeout: float = 5.0) -> Client:
    settings = Settings.load(redis_url=redis)
    return Client(server_url(settings), model, timeout=timeout, prefix=settings.prefix)
