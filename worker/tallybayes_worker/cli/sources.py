"""Where a command's spec comes from: a TOML file, or inference from a table."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Annotated

from typer import BadParameter, Option

from tallybayes.encoders import ENCODERS
from tallybayes.errors import InputError
from tallybayes.features.text import TextSpec
from tallybayes.inference.infer import infer, misspelt, rare, review
from tallybayes.inference.sample import NoSuchColumn, Sample, SampleSize, flatten
from tallybayes.spec import LABEL_ALIAS, Spec, changes
from tallybayes.values import fold, quote
from tallybayes_worker.cli import options as o
from tallybayes_worker.tables.delimited import NO_HEADER, is_copy
from tallybayes_worker.tables.reader import TableFile, chunks
from tallybayes_worker.tables.records import FileError, Record, Wanted, peek

Label = Annotated[str | None, o.option("COLUMN", "Infer a spec that predicts this column.")]
Ignore = Annotated[
    list[str] | None, o.option("COLUMNS", "Leave these out of an inferred spec: a,b,c.")
]
Adaptive = Annotated[bool, Option("--adaptive", help="Follow drift, and use pairs of features.")]

_SEPARATORS = ",;|"


@dataclass
class SpecSource:
    """The options that give a spec, or say how to infer one."""

    path: o.SpecFile = None
    label: Label = None
    ignore: Ignore = None
    adaptive: Adaptive = False
    multilabel: Annotated[
        bool, Option("--multilabel", help="A label holds any number of tags, as in a,b or a;b.")
    ] = False
    embed: Annotated[
        str | None, o.option("ENCODER", "Add a vector to each text: a model id or a folder.")
    ] = None

    def __post_init__(self) -> None:
        self.given: Spec | None = None
        if self.path:
            spec = Spec.load(self.path)
            if self.ignore or spec.fold(self.label or spec.label) != spec.fold(spec.label):
                raise BadParameter("--label and --ignore are for inferring a spec, not for --spec")
            spec = spec.but(multilabel=True) if self.multilabel else spec
            self.given = self._embedded(spec.but(adaptive=True) if self.adaptive else spec)

    @property
    def wanted(self) -> Wanted:
        if self.given:
            return Wanted.of(self.given)
        if not self.label:
            raise BadParameter("pass --label COLUMN to infer a spec, or --spec FILE")
        return Wanted([self.label])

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
        label, size = self.wanted.label, SampleSize(growth=1) if self.given else SampleSize()
        _refuse_wrapped(head, label)
        separator = _separator(head, label) if self.multilabel else ""
        if self.given and self.given.multilabel:
            separator = self.given.label_separator
        sample = Sample((record.row for record in records), label, size, separator)
        spec = self.given or self._infer(table, sample, stored, _rewritten(head))
        table.wanted = Wanted.of(spec)
        if not (self.given or spec.multilabel) and (joined := _joined(sample.classes)):
            table.note(f"labels such as {quote(joined)} look like several tags; pass --multilabel")
        if warn_of_labels and not spec.multilabel:
            note_labels(table, sample.classes, spec.positive)
        for warning in review(sample, spec):
            table.note(warning)
        return spec

    def _infer(
        self, table: TableFile, sample: Sample, stored: Spec | None, rewritten: set[str]
    ) -> Spec:
        ignored = [name for listed in self.ignore or () for name in o.names(listed)]
        unwanted = [sample.label, *ignored]
        copies = [c for c in sample.columns if any(is_copy(c, name) for name in unwanted)]
        try:
            plain, notes, debatable = infer(sample, [*ignored, *copies], self.adaptive)
        except NoSuchColumn as error:
            raise _with_advice(error) from None
        except InputError as error:
            raise FileError(str(error)) from None
        spec = today = self._embedded(plain)
        # Start-up scripts infer a spec again after an upgrade, when inference may have improved.
        embedded = {name for name, f in today.features.items() if f != plain.features[name]}
        in_doubt = {*(name for name in debatable if debatable[name]), *rewritten} - embedded
        if stored and in_doubt:
            chosen = {n: (stored if n in in_doubt else today).features.get(n) for n in debatable}
            if features := {name: feature for name, feature in chosen.items() if feature}:
                spec = today.but(features=features, missing=stored.missing)
        if stored and changes.differences(spec, changes.inherit(today, spec)):
            table.note("the stored spec is kept; `evaluate` shows what would be inferred today")
        else:
            for note in notes:
                table.note(note)
        converted = [quote(n) for n, f in spec.features.items() if f.numeric and n in rewritten]
        if converted:
            table.note(
                f"the numbers in {', '.join(converted[:5])} are put in plain form, as `publish` "
                "and `predict --file` will do; any other producer must send them plain, as -1200.5"
            )
        return spec

    def _embedded(self, spec: Spec) -> Spec:
        if self.embed:
            texts = {
                name: {k: v for k, v in feature.given().items() if not k.startswith("embed")}
                | {"kind": "text", "model": "weighted", "embed": self.embed}
                for name, feature in spec.features.items()
                if isinstance(feature, TextSpec) and feature.model == "weighted"
            }
            if not texts:
                message = 'no feature is text with model = "weighted"'
                raise BadParameter(message, param_hint="--embed")
            spec = spec.but(features=spec.features | texts)
        return ENCODERS.trust(spec)


def note_labels(table: TableFile, counts: Mapping[str, int], rare_is_meant: object) -> None:
    for warning in [*misspelt(counts), *(() if rare_is_meant else rare(counts))]:
        table.note(warning)


def _separator(head: list[Record], label: str) -> str:
    fields = (field for record in head for field in flatten(record.row))
    cells = "".join(v for name, v in fields if fold(name) == fold(label) and isinstance(v, str))
    return max(_SEPARATORS, key=cells.count)


def _joined(labels: Collection[str]) -> str | None:
    """A label of several parts, if the same parts turn up in other combinations."""
    for separator in _SEPARATORS:
        split = {label: [part.strip() for part in label.split(separator)] for label in labels}
        firsts = {parts[0] for parts in split.values()}
        recur = len({part for parts in split.values() for part in parts}) < len(split)
        for label, (_, *later) in split.items():
            if later and (recur or firsts.intersection(later)):
                return label
    return None


def check_columns(table: TableFile, records: Iterable[Record], spec: Spec, labelled: bool) -> None:
    """Refuse a file that has nothing for this spec, and mention the features that it lacks."""
    if not (head := next(chunks(records), [])):
        raise FileError("it has no rows")
    found = dict.fromkeys(name for record in head for name, _ in flatten(record.row))
    if not found:
        raise FileError(f"line {head[0].line}: {head[0].error or 'it has no fields'}")
    folded = {*map(spec.fold, found)}
    lacking = [name for name in spec.enabled if spec.fold(name) not in folded]
    if labelled and not folded & {spec.fold(spec.label), "_label"}:
        raise _with_advice(NoSuchColumn(spec.label, found))
    if len(lacking) < len(spec.enabled):
        if lacking:
            table.note(f"no column for {', '.join(map(quote, lacking))}: counted as missing")
    elif not (labelled and spec.fold(spec.id_field or "") in folded):
        raise _with_advice(NoSuchColumn(lacking[0], found))


def checked_chunks(
    table: TableFile, specs: Iterable[Spec], labelled: bool
) -> tuple[list[Record], Iterator[list[Record]]]:
    """For a table that is read only once: its first chunk, checked, and then all of them."""
    first = next(rest := chunks(table), [])
    for spec in specs:
        check_columns(table, first, spec, labelled)
    return first, chain([first], rest)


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


def _rewritten(head: list[Record]) -> set[str]:
    """The columns whose numbers the reader had to put in plain form."""
    pairs = [(record.row, record.original) for record in head if record.original]
    return {name for row, was in pairs for name in row if row[name].strip() != was[name].strip()}


def _with_advice(error: NoSuchColumn) -> FileError:
    advice = f"; {NO_HEADER}, and if those are split wrongly, pass --delimiter"
    return FileError(f"{error}{'' if error.close else advice}")
