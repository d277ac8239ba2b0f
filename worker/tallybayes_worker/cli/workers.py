"""Commands that run workers."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from tallybayes.encoders import ENCODERS
from tallybayes.errors import SetupError
from tallybayes.spec import Spec
from tallybayes_worker.cli import options as o
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.metrics.endpoint import serving
from tallybayes_worker.runtime import faults, local_redis, process
from tallybayes_worker.runtime.faults import log
from tallybayes_worker.runtime.selection import Selection
from tallybayes_worker.runtime.settings import Settings

if TYPE_CHECKING:
    from tallybayes_worker.http.server import HttpServer


@dataclass
class Work:
    """The options of every command that runs workers."""

    models: Annotated[
        list[str] | None,
        Argument(metavar="MODEL...", help="Names, or patterns such as 'tenant-*'."),
    ] = None
    every: Annotated[bool, Option("--all", help="Every model, including those created later.")] = (
        False
    )
    spec: o.SpecFile = None
    metrics_port: Annotated[
        int | None,
        Option(
            min=0, max=65535, metavar="N", help="0 for none. By default the first free from 9464."
        ),
    ] = None
    allow_eviction: Annotated[
        bool, Option("--allow-eviction", help="Run even where Redis may evict the model's keys.")
    ] = False
    redis: o.Redis = None


def trainer(
    work: Work,
    drain: Annotated[bool, Option("--drain", help="Exit once all events are learned.")] = False,
) -> None:
    """Any number may run at once. With --spec, it first creates the named models."""
    _run([Trainer], work, drain)


def predictor(work: Work) -> None:
    """Any number may run at once. With --spec, it first creates the named models."""
    _run([Predictor], work)


def serve(
    work: Work,
    http_port: Annotated[
        int | None, Option("--http", min=1, max=65535, metavar="N", help="Serve HTTP on this port.")
    ] = None,
) -> None:
    """--spec first creates the named models. The local Redis keeps its data between runs."""
    _run([Trainer, Predictor], work, http_port=http_port)


def http(
    port: Annotated[int, Option(min=1, max=65535, metavar="N", help="Where to listen.")] = 8000,
    redis: o.Redis = None,
) -> None:
    """It only passes requests on: trainers and predictors must run too."""
    settings = Settings.load(redis_url=redis)
    faults.configure_logs(settings.log_format)
    stop = process.stop_on_signals()
    with http_server(o.server_url(settings), port) as front:
        process.tune_memory()
        while not stop.wait(1.0):
            front.check()
    log.info("stopped")


def _run(
    roles: Sequence[type[Trainer | Predictor]],
    work: Work,
    drain: bool = False,
    http_port: int | None = None,
) -> None:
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
        local = None
        if settings.redis_url is None and len(roles) > 1:
            local = _local_server(stack, settings.data_dir)
        url = o.server_url(settings)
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


def _local_server(stack: ExitStack, folder: Path) -> local_redis.Server | None:
    found = stack.enter_context(local_redis.local(folder))
    if isinstance(found, str):
        log.info("no Redis URL was given: using %s, for as long as its own `serve` runs", found)
        return None
    log.info(
        "no Redis URL was given: started a local one at %s, with data in %s", found.url, folder
    )
    return found
