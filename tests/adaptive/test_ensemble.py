"""An adaptive model's answers depend on its cells alone."""

import numpy as np
import pytest

from support.adaptive import MIXED, answers, create, mixed, parse, rebuilt, train
from tallybayes import Model, Spec
from tallybayes.adaptive import BLEND, members, recent_rows
from tallybayes.counts.tally import Tally
from tallybayes.data.schema import Schema
from tallybayes.factory import new_classifier


@pytest.mark.faults
def test_replicas_answer_as_the_trainer_does_after_the_recent_rows_wrap():
    rows, asked = mixed(recent_rows.SLOTS + 300), mixed(30, seed=1)
    classifier = create(MIXED, rows)
    follower = new_classifier(classifier.spec)
    train(classifier, rows[:-100], 3000, [follower])
    answers(follower, asked)  # so that it has caches to outgrow
    train(classifier, rows[-100:], 33, [follower])
    assert len(classifier.parameters) == recent_rows.SLOTS + 1
    for replica in (follower, rebuilt(classifier)):
        assert answers(replica, asked) == pytest.approx(answers(classifier, asked), abs=1e-9)


def test_a_batch_that_is_never_committed_leaves_no_trace(trained):
    classifier, asked = rebuilt(trained), mixed(30, seed=1)
    for size in (20, 1000):
        classifier.test_then_tally(parse(classifier.spec, mixed(size, seed=2)))
        assert classifier.dump() == trained.dump()
    untouched, other = rebuilt(trained), mixed(900, seed=3)
    assert train(classifier, other)["loss"] == pytest.approx(train(untouched, other)["loss"])
    assert answers(classifier, asked) == pytest.approx(answers(untouched, asked))


@pytest.mark.parametrize("size", [1, 7, 130])
def test_scores_do_not_depend_on_the_batch_size(size):
    rows = mixed(min(50 * size, 1300))
    whole, cut = (train(create(MIXED, rows), rows, n) for n in (len(rows), size))
    assert cut["loss"] == pytest.approx(whole["loss"], abs=1e-6)


def test_scores_do_not_depend_on_how_a_batch_is_cut_to_fit_memory():
    rows = mixed(400)
    whole = train(create(MIXED, rows), rows)
    cramped = new_classifier(create(MIXED, rows).spec, working_set=500)
    assert train(cramped, rows)["loss"] == pytest.approx(whole["loss"], abs=1e-6)


def test_one_event_writes_two_small_parameter_cells(trained):
    parameters = trained.test_then_tally(parse(trained.spec, mixed(1))).added.parameters
    assert len(parameters) == 2
    assert sum(map(len, parameters.values())) < 1500


def test_a_saved_model_goes_on_as_the_original(tmp_path):
    rows = mixed(200)
    spec = Spec.of({"label": "y", "adaptive": True, "features": MIXED})
    model = Model(spec, rows)
    model.learn_many(rows[:100])
    model.save(tmp_path / "model.json")
    loaded = Model.load(tmp_path / "model.json")
    model.learn_many(rows[100:])
    for row in rows[100:]:
        loaded.learn_one({name: row.get(name) for name in MIXED}, row["y"])
    for row, expected in zip(rows[:20], model.predict_proba_many(rows[:20]), strict=True):
        assert loaded.predict_proba_one(row) == pytest.approx(expected, abs=1e-6)


def test_one_request_is_answered_as_in_a_batch(trained):
    long = {"note": " ".join(f"w{n}" for n in range(200))}
    rows = [*mixed(30, seed=1), long, {"colour": "unseen"}, {"weight": 1e100}, {}]
    schema = Schema(trained.spec, labelled=False)
    many, served_scores = trained.predict(schema.parse(rows).batch)
    for at, row in enumerate(rows):
        one, note = trained.predict_one(schema.parse_one(row))
        assert (one.status, one.label, note) == (many[at].status, many[at].label, served_scores[at])
        assert one.probabilities == pytest.approx(many[at].probabilities, abs=1e-9)
    assert many[len(rows) - 1].status == "inconclusive"


def test_an_empty_model_is_untrained_and_its_served_scores_teach_nothing():
    rows = mixed(40)
    classifier = create(MIXED, rows)
    batch = parse(classifier.spec, rows)
    found, served_scores = classifier.predict(batch)
    one, note = classifier.predict_one(Schema(classifier.spec, labelled=False).parse_one(rows[0]))
    assert found[0].status == one.status == "untrained"
    assert note == served_scores[0]
    assert classifier.describe(1)["members"] == []
    assert len(classifier.test_then_tally(batch.take(np.arange(0))).added) == 0
    classifier.add(classifier.test_then_tally(batch, served_scores=served_scores).added)
    assert {member.log_loss for member in members(classifier.parameters[BLEND])} == {0}


def test_single_answers_follow_every_change(trained):
    classifier, rows = rebuilt(trained), mixed(10, seed=1)
    schema = Schema(classifier.spec, labelled=False)
    changes = [
        lambda: None,
        lambda: train(classifier, mixed(1, seed=2)),
        lambda: classifier.test_then_tally(parse(classifier.spec, mixed(70, seed=3))),
        lambda: classifier.test_then_tally(
            parse(classifier.spec, [{"colour": "c1", "y": "unlearned"}]), np.zeros(1, bool)
        ),
        lambda: classifier.add(
            Tally(parameters={recent_rows.key(classifier.next_sequence - 1): ""})
        ),
        lambda: train(classifier, [{"colour": "c1", "y": "new"}] * 3),
    ]
    for change in changes:
        change()
        singles = [classifier.predict_one(schema.parse_one(row))[0] for row in rows * 2]
        found = np.array([[*one.probabilities.values()] for one in singles])
        assert found == pytest.approx(answers(rebuilt(classifier), rows * 2), abs=1e-9)
