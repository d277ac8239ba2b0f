"""A spec that changes under running workers."""

import pytest

from support.data import COLOR, PLAY, QUESTION, WEATHER, T
from support.rig import as_spec
from tallybayes import SpecError
from tallybayes.store import catalog
from tallybayes.store.database import read_meta


def test_running_workers_take_up_an_update(rig):
    rig = rig(PLAY)
    rig.learn(WEATHER)
    assert rig.ask(QUESTION)["probabilities"]["No"] == pytest.approx(0.708800, abs=1e-6)
    wider = PLAY.but(variance="sample", features={**PLAY.features, "mood": "categorical"})
    catalog.update(rig.store, wider)
    assert rig.ask(QUESTION)["probabilities"]["No"] == pytest.approx(0.711301, abs=1e-6)
    rig.learn([*QUESTION, "No"], [*QUESTION, "glad", "Yes"])
    assert rig.status["events"] == 16
    off = {"kind": "categorical", "enabled": False}
    catalog.update(rig.store, wider.but(features={**wider.features, "mood": off}))
    assert rig.ask({"mood": "glad"})["status"] == "inconclusive"
    assert rig.predictor.meters.loads == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"features": {"color": "text"}}, "needs a recount"),
        ({"features": {"size": "text", "color": "categorical"}}, "only be appended"),
        ({"prior": {"A": 1, "C": 1}}, "lacks the learned class 'b'"),
    ],
)
def test_an_update_that_needs_a_recount_is_refused(real_rig, change, cause):
    rig = real_rig(COLOR)
    rig.learn(T)
    with pytest.raises(SpecError, match=cause):
        catalog.update(rig.store, as_spec(COLOR | change))


KEEPING = COLOR | {"id_field": "id", "history": "7d", "remember": "90d"}
DELETING = [
    ({"history": None}, "the history is deleted"),
    ({"history": "36h"}, "older than 36h are deleted"),
    ({"max_history": 2}, "the history's newest 2 rows"),
    ({"remember": 0.001}, "ids that are older than 0.001"),
    ({"max_ids": 2}, "the newest 2 ids"),
    ({"features": {"color": {"kind": "categorical", "max_values": 1}}}, "the rarest are deleted"),
]


@pytest.mark.parametrize(("change", "loss"), DELETING)
def test_an_update_deletes_nothing_unless_told(real_rig, change, loss):
    rig = real_rig(KEEPING)
    rig.learn([row | {"id": n} for n, row in enumerate(T)])
    with pytest.raises(SpecError, match=f"{loss}.*yes=True"):
        rig.client.update(as_spec(KEEPING | change))
    rig.drain()
    assert read_meta(rig.store).spec == rig.spec
    assert (rig.status["history_rows"], rig.status["ids"], rig.status["pruned"]) == (4, 4, 0)
    assert loss in rig.client.update(as_spec(KEEPING | change), yes=True)[-1]
    assert read_meta(rig.store).spec == as_spec(KEEPING | change)


def test_keeping_more_or_lowering_a_limit_that_is_not_in_use_needs_no_consent(real_rig):
    more = {"history": "2w", "remember": 100 * 86400, "max_ids": 10**7}
    assert len(real_rig(KEEPING).client.update(as_spec(KEEPING | more))) == 3
    unused = {"remember": "1h", "max_ids": 1, "max_history": 1}
    assert len(real_rig(COLOR).client.update(as_spec(COLOR | unused))) == 3
