"""Repairs in one line each, and a plain account of what a repaired model must hold."""

from dataclasses import dataclass, replace

from tallybayes.repair.rebuild import HistoryRows, Rebuild
from tallybayes.repair.removal import Forget, Undo
from tallybayes.rows.history import Span, as_event
from tallybayes.rows.records import Layout
from tallybayes.store.database import read_meta
from tallybayes.store.rows import server_time_us


def now(rig):
    return server_time_us(rig.store)


def kept_rows(rig):
    rows = HistoryRows(rig.store, read_meta(rig.store))
    return [as_event(Layout(rows.spec), *row) for chunk in rows for row in zip(*chunk, strict=True)]


def undo(rig, since, until=None, **where):
    return Undo(rig.store, Span(since, until or now(rig)), where, page_rows=7).run()


def forget(rig, **where):
    repair = Forget(rig.store, where, page_rows=7)
    repair.run()
    return repair


def rebuild(rig, spec, **options):
    repair = Rebuild(rig.store, spec, page_rows=7, **options)
    repair.run()
    rig.spec = repair.spec
    return repair


@dataclass(frozen=True)
class Taught:
    features: dict
    label: str
    time: int


class Truth:
    """Each row's versions, kept in the simplest way."""

    def __init__(self):
        self.versions, self.aliases, self.retired = {}, {}, set()

    @property
    def rows(self):
        lasts = (versions[-1] for versions in self.versions.values())
        return [v.features | {"y": v.label} for v in lasts if v.label not in {"", *self.retired}]

    def teach(self, key, features, label, time):
        label, versions = self.aliases.get(label, label), self.versions.get(key, [])
        new = Taught(features or versions[-1].features, label, time)
        if label in self.retired:
            return False
        if not versions or replace(versions[-1], time=time) != new:
            self.versions[key] = [*versions, new]
        return True

    def undo(self, since, until):
        for key, versions in self.versions.items():
            kept = [v for v in versions if not (v.label and since <= v.time < until)]
            self.versions[key] = kept or [replace(versions[-1], label="")]

    def forget(self, field, value):
        def is_kept(versions):
            return all(version.features.get(field) != value for version in versions)

        self.versions = {key: kept for key, kept in self.versions.items() if is_kept(kept)}

    def rename(self, old, new):
        self.relabel(old, new)
        renamed = {a: new if b == old else b for a, b in self.aliases.items()} | {old: new}
        self.aliases = {former: present for former, present in renamed.items() if former != new}

    def relabel(self, old, new):
        for versions in self.versions.values():
            versions[:] = [replace(v, label=new) if v.label == old else v for v in versions]
