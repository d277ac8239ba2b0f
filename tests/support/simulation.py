"""Real workers under seeded faults, at every exchange with Redis."""

import itertools
import random
from collections import Counter

from support.mishaps import intercepted
from support.rig import assert_same_counters
from tallybayes import Unavailable
from tallybayes.store.connection import name_of
from tallybayes.store.streams import Backlog
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer

# Checkpoints are as frequent, and segments as small, as they can be.
FOLDS = {"log_bytes": 8000, "log_grace_s": 0, "segment_bytes": 1500, "segments_per_turn": 1}
TUNING = FOLDS | {"tries_alone": 10**6}  # or so many deaths would look like poison
RARE_STEPS = ("the fold script", "the migrate script")  # so they fail more often
GROUP_MISHAPS = [[["DESTROY"]], [["SETID", "0"]], [["DESTROY"], ["CREATE", "0"]]]


def draw_settings(seed):
    """For a model with ids. The default label does not fall due unless a test lets it."""
    chance = random.Random(f"settings {seed}")
    choices = [
        {"precision": chance.choice([0.6, 0.8])},
        {"audit": chance.choice([0.3, 1])},
        {"default_label": "C0", "default_after": "1h"},
        {"history": "1d"},
        {"adaptive": True, "pairs": []},
    ]
    return {k: v for each in choices if chance.random() < 0.6 for k, v in each.items()}


class Crash(BaseException):
    pass


def stepping_clock():
    """A millisecond passes at each look, so that a run depends on its seed alone."""
    return itertools.count(0.001, 0.001).__next__


class Simulation:
    """Three trainers and two predictors. While one stalls, the others run and claim its entries."""

    def __init__(self, rig, seed, tamper=lambda command: command):
        self.rig, self.random = rig, random.Random(seed)
        self.faults = Counter()
        self.predictors_are_down = False
        self._tamper = tamper
        self._calm, self._stalled = False, set()
        self._roles = [Trainer] * 3 + [Predictor] * 2
        self.workers = list(map(self._start, self._roles))

    def turn(self):
        running = range(3 if self.predictors_are_down else len(self.workers))
        if not (free := [n for n in running if n not in self._stalled]):
            return
        self._stalled.add(index := self.random.choice(free))
        try:
            self.workers[index].step()
        except Crash:
            self.workers[index].database.close()
            self.workers[index] = self._start(self._roles[index])
        finally:
            self._stalled.remove(index)

    def catch_up(self):
        self.predictors_are_down = False
        while self._has_backlog():
            self.turn()

    def finish(self):
        self.catch_up()
        self._calm = True
        for worker in self.workers * 3:
            worker.step()
        for worker in self.workers:
            # After a repair's swap it loads the model again, which takes a few steps.
            for _ in range(20):
                if not worker.model.replica.catch_up():
                    worker.step()
            assert worker.model.replica.catch_up()
            assert_same_counters(worker.model.classifier, self.rig.stored)
        if self.rig.stored.spec.id_field:
            self.rig.assert_queue_follows_records()

    def _has_backlog(self):
        backlogs = (Backlog.read(self.rig.store, stream) for stream in ("events", "requests"))
        return any(b.oldest for b in backlogs) or self.rig.call("EXISTS", "deferred")

    def _start(self, role):
        # With no idle time needed, a claim depends on the seed and not on the clock.
        batch, transport = self.random.choice([1, 3, 20]), intercepted(self._exchange)
        tuning = TUNING | {"clock": stepping_clock()}
        return self.rig.worker(role, transport, tuning, batch=batch, reclaim_after=0)

    def _exchange(self, send, commands):
        commands, roll = (
            list(map(self._tamper, commands)),
            1 if self._calm else self.random.random(),
        )
        if name_of(commands[0]) in RARE_STEPS and not self._calm:
            roll *= 0.2
        if roll < 0.08 and len(self._stalled) < 3:
            self.faults["stall"] += 1
            for _ in range(self.random.randint(1, 3)):
                self.turn()
        elif 0.08 <= roll < 0.11:
            ran = self.random.randint(0, len(commands))
            if ran:
                send(commands[:ran])
            self.faults.update(map(name_of, commands[:1]))
            crashed = self.random.random() < 0.3
            self.faults["crash" if crashed else "lost reply" if ran else "outage"] += 1
            raise Crash if crashed else Unavailable("simulated", in_doubt=True)
        elif 0.11 <= roll < 0.115:
            self.faults["group"] += 1
            self._meddle_with_the_group()
        return send(commands)

    def _meddle_with_the_group(self):
        link, key = self.rig.store.link, self.rig.store.key("events")
        steps = self.random.choice(GROUP_MISHAPS)
        commands = [("XGROUP", step, key, "trainers", *rest) for step, *rest in steps]
        link.transport.exchange(link.node, commands)
