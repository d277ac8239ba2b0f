"""Adding a batch's rows to its commit, for a model that keeps a history."""

from tallybayes.data.schema import Schema
from tallybayes.learning.classifier import Classifier
from tallybayes.rows import history as batches
from tallybayes.rows.history import Journal, SentRows, Version
from tallybayes.rows.ids import IdLedger
from tallybayes.spec import seconds
from tallybayes_worker.handlers.training_batch import TrainingBatch


def keep_rows(batch: TrainingBatch, classifier: Classifier) -> None:
    sent = SentRows(classifier.spec, batch.sent)
    batch.commit.history = sent.blocks(batch.positions, batch.rows.labels, classifier.next_sequence)


def keep_versions(
    batch: TrainingBatch,
    ledger: IdLedger,
    schema: Schema,
    stored: dict[str, list[Version]],
    now_ms: float,
) -> None:
    spec, change, journal = schema.spec, batch.commit, Journal(schema, stored)
    journal.note(ledger.steps, SentRows(spec, batch.sent).rows(batch.positions))
    change.history = journal.records(1000 * now_ms - 1e6 * seconds(spec.history or 0))
    batches.revise(ledger.classifier, schema, batches.removals(journal.forgotten), change.update)
