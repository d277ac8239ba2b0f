"""Repairs in the seeded simulation: killed at any exchange, while faulty workers go on learning."""

import itertools
import random
import threading

import pytest

from support.data import MIXED, mixed_rows
from support.mishaps import intercepted
from support.repairs import Truth, now
from support.simulation import Crash, Simulation
from tallybayes.repair.classes import Rename
from tallybayes.repair.rebuild import Rebuild
from tallybayes.repair.removal import Forget, Undo
from tallybayes.rows.history import Span
from tallybayes.store.database import Database, Store, read_meta
from tallybayes_worker.handlers.trainer import Trainer

_MOST_EVENTS = 150


class Trial:
    """A model, its workers, the truth, and a command that is killed again and again."""

    def __init__(self, rig, seed):
        self.rig, self.chance, self.truth = rig, random.Random(seed), Truth()
        self.simulation = Simulation(rig, seed)
        self._rows = enumerate(mixed_rows(_MOST_EVENTS, seed))

    def send(self, count, ids, **fields):
        """With ids, an id that comes again corrects its row."""
        for key, row in itertools.islice(self._rows, count):
            features, label = {n: v for n, v in row.items() if n != "y"}, self.chance.choice("ABC")
            features |= fields
            if self.rig.spec.id_field:
                key = features["id"] = self.chance.choice(ids)
            self.rig.send(features | {"y": label})
            self.truth.teach(key, features, label, now(self.rig))

    def run_until_done(self, repair, after_each_kill=lambda: None):
        """Each try lives a little longer than the last. Returns how many were killed."""
        for kills, lifetime in enumerate(itertools.accumulate(range(1, 100))):
            database = Database(self.rig.url, transport=intercepted(self._dying_after(lifetime)))
            try:
                repair(Store(database, self.rig.model))
            except Crash:
                self.rig.call("DEL", "hold")  # as its lease would end
                self.rig.spec = read_meta(self.rig.store).spec
                after_each_kill()
            else:
                return kills
            finally:
                database.close()
        raise AssertionError("the repair never ended")

    def check(self):
        self.simulation.finish()
        self.rig.spec = read_meta(self.rig.store).spec.but(aliases={})
        self.rig.assert_holds(self.truth.rows)
        assert self.rig.letters == []

    def _dying_after(self, lifetime):
        left, main = itertools.count(lifetime, -1), threading.current_thread()

        def exchange(send, commands):
            if threading.current_thread() is not main:  # which renews the lease
                return send(commands)
            if (remaining := next(left)) <= 0:
                if remaining == 0 and (ran := self.chance.randint(0, len(commands))):
                    send(commands[:ran])
                raise Crash
            if self.chance.random() < 0.15:
                self.send(1, range(100, 110))
                for _ in range(2):
                    self.simulation.turn()
            return send(commands)

        return exchange


@pytest.fixture(params=[(0, None), (1, "id"), (2, None), (3, "id")], ids=str)
def trial(request, real_rig):
    seed, id_field = request.param
    trial = Trial(
        real_rig(MIXED.but(history="1h", history_fields=["who"], id_field=id_field)), seed
    )
    trial.send(25, [*range(10), *range(100, 110)])
    trial.rig.drain()
    return trial


def test_undo_resumes_to_the_same_end(trial):
    since = now(trial.rig)
    trial.send(25, range(20))
    trial.rig.drain()
    span = Span(since, now(trial.rig))
    trial.truth.undo(*span)
    assert trial.run_until_done(lambda store: Undo(store, span, {}, page_rows=3).run()) > 3
    trial.check()


def test_a_forget_resumes_to_the_same_end(trial):
    for who in "ab" * 3:
        trial.send(4, range(20), who=who)
        trial.rig.drain()
    trial.truth.forget("who", "a")
    assert trial.run_until_done(lambda store: Forget(store, {"who": "a"}, page_rows=9).run()) > 3
    trial.check()


def test_a_rebuild_leaves_the_old_model_or_the_new(trial):
    old = trial.rig.spec
    new = old.but(features=old.features | {"multinomial": {"kind": "text", "model": "bernoulli"}})

    def is_one_or_the_other():
        assert trial.rig.spec.features in (old.features, new.features)
        trial.rig.drain(trial.rig.worker(Trainer, reclaim_after=0))
        trial.rig.assert_holds(trial.truth.rows)

    kills = trial.run_until_done(
        lambda store: Rebuild(store, new, page_rows=20).run(), is_one_or_the_other
    )
    assert kills > 3
    trial.check()
    assert trial.rig.spec.features == new.features


def test_a_merge_ends_the_same_however_often_it_is_tried(trial):
    trial.truth.rename("B", "A")
    assert trial.run_until_done(lambda store: Rename(store, "B", "A").run()) > 3
    trial.check()
