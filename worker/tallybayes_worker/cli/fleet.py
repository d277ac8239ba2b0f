"""Running a command on one model, or on every model that a pattern matches."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from tallybayes.errors import NoSuchModel, TallybayesError
from tallybayes.repair.session import Progress, no_progress
from tallybayes.store import catalog
from tallybayes.store.database import Store
from tallybayes_worker.cli.options import Context
from tallybayes_worker.cli.terminal import Part, ask, by_class, counting, table
from tallybayes_worker.runtime.selection import Selection

T = TypeVar("T")
Result = tuple[dict[str, Any], list[str]]  # for programs, and for people

_NAMED = 3  # models, beside a change that many share


class Job(NamedTuple):
    """What a command is about to do to one model."""

    changes: list[str]
    question: str  # for this model alone; empty if it need not be asked
    run: Callable[[Progress], Result]
    rows: Mapping[str, int] = {}  # that it will recount, by class


def is_pattern(name: str) -> bool:
    return bool(Selection([name]).patterns)


def run(verb: str, name: str, plan: Callable[[Store], Job], yes: bool, ctx: Context) -> None:
    if is_pattern(name):
        _run_all(verb, name, plan, yes, ctx)
        return
    job = plan(ctx.store(name))
    ctx.tell(*job.changes, *by_class({"recounted": job.rows}))
    ask(job.question, yes or not job.question)
    with counting("recounting", sum(job.rows.values()), shown=bool(job.rows)) as advance:
        report, lines = job.run(advance)
    ctx.conclude({"model": name} | report, lines)


def _run_all(verb: str, name: str, plan: Callable[[Store], Job], yes: bool, ctx: Context) -> None:
    database, errors = ctx.database(), dict[str, str]()
    if not (models := sorted(Selection([name]).matching(catalog.scan_all(database).models))):
        raise NoSuchModel(f"no model matches {name}")

    def for_each(doing: str, step: Callable[[str], T]) -> dict[str, T]:
        done, left = {}, [model for model in models if model not in errors]
        with counting(doing, len(left), unit="models") as advance:
            for model in left:
                try:
                    done[model] = step(model)
                except Exception as error:  # whatever is wrong with one, the others go on
                    errors[model] = str(error) or type(error).__name__
                advance(1)
        return done

    jobs = for_each("checking", lambda model: plan(Store(database, model)))
    if changing := sum(bool(job.changes) for job in jobs.values()):
        failing = {model: [f"will fail: {why}"] for model, why in errors.items()}
        ctx.tell(_preview({model: job.changes for model, job in jobs.items()} | failing))
        ask(f"{verb} {changing:,} of {len(models):,} models?", yes)
    results = for_each("working on", lambda model: jobs.pop(model).run(no_progress))
    results |= {model: ({"error": why}, [f"failed: {why}"]) for model, why in errors.items()}
    reports = {model: {"model": model} | results[model][0] for model in models}
    rows = [(model, "; ".join(results[model][1]) or "done") for model in models]
    ctx.conclude(reports, [table(["model", "result"], rows, left=2)])
    if errors:
        raise TallybayesError(f"{len(errors):,} of {len(models):,} models failed")


def _preview(changes: Mapping[str, list[str]]) -> Part:
    """Each change once, with the models that share it."""
    sharing, rows = defaultdict[str, list[str]](list), []
    for model, lines in changes.items():
        for change in lines:
            sharing[change].append(model)
    for change, models in sharing.items():
        more = f" and {len(models) - _NAMED:,} more" if len(models) > _NAMED else ""
        rows.append((", ".join(models[:_NAMED]) + more, change))
    return table(["models", "change"], rows, left=2)
