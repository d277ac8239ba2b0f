"""Where a command's spec comes from: a TOML file, or inference from a table."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from typer import BadParameter

from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError
from tallybayes.features.text import TextSpec
from tallybayes.inference.infer import infer
from tallybayes.inference.sample import NoSuchColumn, Sample, SampleSize, flatten
from tallybayes.inference.warnings import misspelt, rare, review
from tallybayes.spec import LABEL_ALIAS, Spec, changes
from tallybayes.values import fold, quote
from tallybayes_worker.cli.options import names
from tallybayes_worker.tables.delimited import NO_HEADER, is_copy
from tallybayes_worker.tables.reader import TableFile
from tallybayes_worker.tables.records import FileError, Record, Wanted, peek


@dataclass(frozen=True)
class SpecSource:
    given: Spec | None
    label: str
    ignore: list[str]
    adaptive: bool
    embed: str | None

    @classmethod
    def of(
        cls,
        path: Path | None,
        label: str | None,
        ignore: list[str] | None,
        adaptive: bool,
        embed: str | None = None,
    ) -> "SpecSource":
        if not path and not label:
            raise BadParameter("pass --label COLUMN to infer a spec, or --spec FILE")
        spec = Spec.load(path) if path else None
        if spec and (ignore or spec.fold(label or spec.label) != spec.fold(spec.label)):
            raise BadParameter("--label and --ignore are for inferring a spec, not for --spec")
        if spec and adaptive:
            spec = spec.but(adaptive=True)
        if spec:
            spec = ENCODERS.trust(_embedded(spec, embed))
        return cls(spec, spec.label if spec else label or "", names(ignore), adaptive, embed)

    @property
    def wanted(self) -> Wanted:
        return Wanted.of(self.given) if self.given else Wanted([self.label])

    def spec(
        self,
        table: TableFile,
        training: Iterable[Record] | None = None,
        stored: Spec | None = None,
        warn_of_labels: bool = True,
    ) -> Spec:
        """The spec, with notes on the data. From here on the table is read as that spec needs.

        Where inference could have gone either way, it follows the `stored` spec.
        """
        head, records = peek((r for r in training or table if not r.error), lambda r: r.size)
        _refuse_wrapped(head, self.label)
        size = SampleSize(growth=1) if self.given else SampleSize()
        sample = Sample((record.row for record in records), self.label, size)
        spec = self.given or self._infer(table, sample, stored, _rewritten(head))
        table.wanted = Wanted.of(spec)
        if warn_of_labels:
            note_labels(table, sample.classes, spec.positive)
        for warning in review(sample, spec):
            table.note(warning)
        return spec

    def _infer(
        self, table: TableFile, sample: Sample, stored: Spec | None, rewritten: set[str]
    ) -> Spec:
        unwanted = [self.label, *self.ignore]
        copies = [c for c in sample.columns if any(is_copy(c, name) for name in unwanted)]
        try:
            found = infer(sample, self.label, [*self.ignore, *copies], self.adaptive)
        except NoSuchColumn as error:
            raise _with_advice(error) from None
        except InputError as error:
            raise FileError(str(error)) from None
        today = ENCODERS.trust(_embedded(found.spec, self.embed))
        embedded = {
            name for name, feature in today.features.items() if feature != found.spec.features[name]
        }
        found = replace(found, spec=today, debatable=(found.debatable | rewritten) - embedded)
        spec = found.agreeing_with(stored) if stored else today
        if stored and changes.differences(spec, changes.inherit(today, spec)):
            table.note("the stored spec is kept; `evaluate` shows what would be inferred today")
        else:
            for note in found.notes:
                table.note(note)
        if converted := [
            quote(n) for n, f in spec.features.items() if f.numeric and n in rewritten
        ]:
            table.note(
                f"the numbers in {', '.join(converted[:5])} are put in plain form, as `publish` "
                "and `predict --file` will do; any other producer must send them plain, as -1200.5"
            )
        return spec


def note_labels(table: TableFile, counts: Mapping[str, int], positive: str | None) -> None:
    for warning in [*misspelt(counts), *(() if positive else rare(counts))]:
        table.note(warning)


def check_columns(table: TableFile, head: list[Record], spec: Spec, labelled: bool) -> None:
    """Refuse a file that has nothing for this spec, and mention the features that it lacks."""
    if not head:
        raise FileError("it has no rows")
    found = dict.fromkeys(name for record in head for name, _ in flatten(record.row))
    if not found:
        raise FileError(f"line {head[0].line}: {head[0].error or 'it has no fields'}")
    folded = {*map(spec.fold, found)}
    lacking = [name for name in spec.enabled if spec.fold(name) not in folded]
    if labelled and not folded & {spec.fold(spec.label), "_label"}:
        raise _no_column(spec.label, found)
    if len(lacking) < len(spec.enabled):
        if lacking:
            table.note(f"no column for {', '.join(map(quote, lacking))}: counted as missing")
    elif not (labelled and spec.fold(spec.id_field or "") in folded):
        raise _no_column(lacking[0], found)


def _refuse_wrapped(head: list[Record], label: str) -> None:
    """Such as `{"data": [...]}`, or an object that holds the table by its columns."""
    if len(head) != 1 or not any(isinstance(value, list | dict) for value in head[0].row.values()):
        return
    found = {fold(name): value for name, value in flatten(head[0].row)}
    if isinstance(found.get(fold(label), found.get(LABEL_ALIAS, [])), list):
        raise FileError(
            f"it holds a single JSON object, with no one value for {quote(label)}; "
            "the rows must be an array of objects, or one object on each line"
        )


def _embedded(spec: Spec, encoder: str | None) -> Spec:
    if not encoder:
        return spec
    texts = {
        name: {k: v for k, v in feature.given().items() if not k.startswith("embed")}
        | {"kind": "text", "model": "weighted", "embed": encoder}
        for name, feature in spec.features.items()
        if isinstance(feature, TextSpec) and feature.model == "weighted"
    }
    if not texts:
        raise BadParameter('no feature is text with model = "weighted"', param_hint="--embed")
    return spec.but(features=spec.features | texts)


def _rewritten(head: list[Record]) -> set[str]:
    """The columns whose numbers the reader had to put in plain form."""
    pairs = [(record.row, record.original) for record in head if record.original]
    return {name for row, was in pairs for name in row if row[name].strip() != was[name].strip()}


def _no_column(name: str, columns: Collection[str]) -> FileError:
    return _with_advice(NoSuchColumn(name, columns))


def _with_advice(error: NoSuchColumn) -> FileError:
    advice = f"; {NO_HEADER}, and if those are split wrongly, pass --delimiter"
    return FileError(f"{error}{'' if error.close else advice}")
