"""The `tallybayes` command. A command's module is imported only to run it, so help is quick."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from importlib import import_module
from inspect import Parameter, Signature, signature
from types import NoneType
from typing import Annotated, Any, NoReturn, get_args

import typer

# Each command's module, and what it does.
COMMANDS = {
    "demo": ("demo", "Run the whole system on a throw-away server, with a live view."),
    "sample": ("demo", "Print a CSV file of generated support tickets, to try things on."),
    "evaluate": ("evaluate", "See how well a file can be learned. Needs no Redis."),
    "feed": ("demo", "Send generated tickets, requests and drift to the sample model."),
    "create": ("models", "Store a model's spec, given or inferred from a file."),
    "serve": ("workers", "Run a trainer and a predictor; with no URL, a local Redis too."),
    "trainer": ("workers", "Learn from the events stream."),
    "predictor": ("workers", "Answer the requests stream."),
    "http": ("workers", "Serve every model over HTTP, in front of the workers."),
    "publish": ("events", "Send a file's rows as events."),
    "predict": ("predict", "Ask about one row, or about a file's rows."),
    "review": ("predict", "List the rows that wait for a label, or write them to a file."),
    "label": ("events", "Give or correct the label of an id."),
    "forget": ("repairs", "Take out and erase the row of an id, or the rows of one person."),
    "status": ("reports", "Show counts, accuracy and backlog."),
    "inspect": ("reports", "Show what the model has learned."),
    "update": ("models", "Change a live model's spec, where no recount is needed."),
    "classes": ("repairs", "List the classes, or rename, merge, retire or allow one."),
    "history": ("repairs", "Write out the rows that a model has learned."),
    "undo": ("repairs", "Take back what was learned in a span of time."),
    "compare": ("evaluate", "Replay the history under the live spec and under another."),
    "rebuild": ("models", "Recount the history under a new spec, and swap the result in."),
    "dead": ("events", "List rejected rows with their reasons, or send them again."),
    "export": ("models", "Copy a model to a file."),
    "import": ("models", "Create or replace a model from an export."),
    "models": ("reports", "List the models, with their events, accuracy, backlog and size."),
    "delete": ("models", "Remove a model and its streams."),
}


def main() -> None:
    # Small matrices gain nothing from BLAS threads, and their idle spinning starves Redis.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    arguments = sys.argv[1:] or ["--help"]
    try:
        code = _app(arguments)(arguments, prog_name="tallybayes", standalone_mode=False)
        sys.stdout.flush()
    except typer.Abort:
        code = 130
    except typer.TyperException as error:
        _fail(getattr(error, "format_message", error.__str__)(), 2)
    except BrokenPipeError:
        os._exit(1)
    except Exception as error:
        from tallybayes.errors import TallybayesError

        if isinstance(error, TallybayesError):
            _fail(str(error), 1)
        if isinstance(error, OSError) and error.strerror:
            _fail(": ".join(map(str, filter(None, [error.filename, error.strerror]))), 1)
        raise
    sys.exit(code)


def _app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        callback=_globals,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, (module, summary) in COMMANDS.items():
        if name in arguments:
            run = getattr(import_module(f"{__name__}.{module}"), name.replace("import", "load"))
            app.command(name, help=f"{summary} {run.__doc__ or ''}", short_help=summary)(_flat(run))
        else:
            app.command(name, short_help=summary)(lambda: None)
    return app


def _flat(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer must see it.

    A parameter whose type is a dataclass is a group of options: one for each field.
    A flag is off and an optional value is None unless given, so neither needs a default.
    """

    def options(target: Any) -> Iterator[Parameter]:
        for parameter in signature(target).parameters.values():
            if is_dataclass(parameter.annotation):
                yield from options(parameter.annotation)
            else:
                kind = get_args(parameter.annotation)[0]
                unset = None if NoneType in get_args(kind) else parameter.default
                default = False if kind is bool else unset
                yield parameter.replace(kind=Parameter.KEYWORD_ONLY, default=default)

    def call(target: Any = command, /, **given: Any) -> Any:
        arguments = {
            name: call(p.annotation, **given) if is_dataclass(p.annotation) else given[name]
            for name, p in signature(target).parameters.items()
        }
        return target(**arguments)

    call.__signature__ = Signature(list(options(command)))  # type: ignore[attr-defined]
    return call


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("tallybayes", version("tallybayes"))
        raise typer.Exit


def _globals(
    redis: Annotated[
        str | None, typer.Option(metavar="URL", help="The server; or set TALLYBAYES_REDIS_URL.")
    ] = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Online naive Bayes as a service on Redis Streams."""
    if redis is not None:
        os.environ["TALLYBAYES_REDIS_URL"] = redis or " "  # an empty URL is an error, not no URL


def _fail(message: str, code: int) -> NoReturn:
    from tallybayes_worker.cli.terminal import note

    note(f"error: {message}")
    sys.exit(code)
