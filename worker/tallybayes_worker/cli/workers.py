"""Commands that run workers."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Option

from tallybayes.encoders import ENCODERS
from tallybayes.errors import SetupError
from tallybayes.spec import Spec
from tallybayes_worker.cli import options as o
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.metrics import serving
from tallybayes_worker.runtime import faults, local_redis, process
from tallybayes_worker.runtime.faults import log
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings

if TYPE_CHECKING:
    from tallybayes_worker.http.server import HttpServer

Roles = Sequence[type[Trainer | Predictor]]
Drain = Annotated[bool, Option("--drain", help="Exit once all events are learned.")]
Http = Annotated[int | None, o.option("N", "Serve HTTP on this port.", "--http", min=1, max=65535)]
Port = Annotated[int, o.option("N", "Where to listen.", min=1, max=65535)]


@dataclass
class Work:
    """The options of every command that runs workers."""

    models: Annotated[
        list[str] | None, o.argument("MODEL...", "Names, or patterns such as 'tenant-*'.")
    ]
    every: Annotated[bool, Option("--all", help="Every model, including those created later.")]
    spec: o.SpecFile
    metrics_port: Annotated[
        int | None,
        o.option("N", "0 for none. By default the first free from 9464.", min=0, max=65535),
    ]
    allow_eviction: Annotated[
        bool, Option("--allow-eviction", help="Run even where Redis may evict the model's keys.")
    ]
    redis: o.Redis


def trainer(work: Work, drain: Drain) -> None:
    """Any number may run at once. With --spec, it first creates the named models."""
    _run(work, [Trainer], drain)


def predictor(work: Work) -> None:
    """Any number may run at once. With --spec, it first creates the named models."""
    _run(work, [Predictor])


def serve(work: Work, http_port: Http) -> None:
    """--spec first creates the named models. The local Redis keeps its data between runs."""
    _run(work, [Trainer, Predictor], http_port=http_port)


def http(port: Port = 8000, redis: o.Redis = None) -> None:
    """It only passes requests on: trainers and predictors must run too."""
    ctx, stop = o.Context(redis), process.stop_on_signals()
    faults.configure_logs(ctx.settings.log_format)
    with http_server(ctx.url(), port) as front:
        process.tune_memory()
        while not stop.wait(1.0):
            front.check()
    log.info("stopped")


def _run(work: Work, roles: Roles, drain: bool = False, http_port: int | None = None) -> None:
    settings = Settings.load(
        redis_url=work.redis,
        metrics_port=work.metrics_port,
        allow_eviction=work.allow_eviction or None,
    )
    if bool(work.models) == work.every:
        raise BadParameter("pass either the models' names, or --all")
    selection = Selection(work.models or ["*"])
    if work.spec and not selection.names:
        raise BadParameter("it creates the models that are named, and none is", param_hint="--spec")
    spec = ENCODERS.trust(Spec.load(work.spec)) if work.spec else None
    faults.configure_logs(settings.log_format)
    stop = process.stop_on_signals()
    with ExitStack() as stack:
        local = _local_server(stack, settings) if len(roles) > 1 else None
        url = o.Context(work.redis).url()
        workers = process.new_schedulers(roles, url, selection, settings)
        front = stack.enter_context(http_server(url, http_port)) if http_port else None
        stack.enter_context(serving(workers, settings.metrics_host, settings.metrics_port))
        process.get_ready(workers, spec, stop)
        # The workers outlast the front, so that they answer its last requests.
        with process.running(workers, threading.Event() if front else stop, drain) as all_running:
            while all_running(0.25 if front else 1.0) and not stop.is_set():
                if front:
                    front.check()
                if local and local.revive():
                    log.warning("the local Redis had stopped, and was started again")
            if front:
                front.stop()
    log.info("stopped")


def http_server(url: str, port: int, **settings: str) -> "HttpServer":
    try:
        from tallybayes_worker.http.access import HttpSettings
        from tallybayes_worker.http.server import HttpServer
    except ModuleNotFoundError:
        raise SetupError("HTTP needs the http extra: pip install 'tallybayes[http]'") from None
    return HttpServer(url, HttpSettings.load(**settings), port)


def _local_server(stack: ExitStack, settings: Settings) -> local_redis.Server | None:
    """The one that this process starts: none if a URL was given, or another `serve` has one."""
    if settings.redis_url is not None:
        return None
    found = stack.enter_context(local_redis.local(folder := settings.data_dir))
    if isinstance(found, str):
        log.info("no Redis URL was given: using %s, for as long as its own `serve` runs", found)
        return None
    message = "no Redis URL was given: started a local one at %s, with data in %s"
    log.info(message, found.url, folder)
    return found
