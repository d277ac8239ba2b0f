"""Changing a spec: renamed and retired classes, and a new spec beside the stored one."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from tallybayes.errors import SpecError
from tallybayes.spec import KINDS, FeatureSpec, Spec, SpecTable, seconds
from tallybayes.values import join_tags, quote, tags_of

_NAMING_ONE = ("positive", "default_label")


class ClassRules:
    """What a spec says about classes: former names, retirements, and those that are allowed."""

    def __init__(self, spec: Spec) -> None:
        self._spec, fold = spec, spec.fold
        self._aliases = {fold(old): new for old, new in spec.aliases.items()}
        self._retired, self._allowed = {*map(fold, spec.retired)}, {*map(fold, spec.classes or ())}
        self.folded_aliases = {old: fold(new) for old, new in self._aliases.items()}
        self.of_names = self  # the rules for the name of one class
        self.are_set = bool(self._aliases or self._retired or self._allowed)

    def present(self, label: str) -> str:
        """The name that the class has now."""
        return self._aliases.get(self._spec.fold(label), label) if self._aliases else label

    def written(self, label: str) -> Any:
        """The present label as JSON has it."""
        return self.present(label)

    def is_retired(self, label: str) -> bool:
        return bool(self._retired) and self._spec.fold(self.present(label)) in self._retired

    def counted(self, label: str) -> str:
        """The class that holds the counts of a row learned with that label; empty if none does."""
        return "" if not label or self.is_retired(label) else self.present(label)

    def allows(self, label: str) -> bool:
        is_listed = not self._allowed or self._spec.fold(label) in self._allowed
        return is_listed and not self.is_retired(label)

    def refusal(self, label: str) -> str | None:
        """Why no event may have that label."""
        if self.is_retired(label):
            return f"the class {quote(label)} is retired"
        if self.allows(label):
            return None
        closest = nearest(self._spec, label, self._spec.classes or ())
        return f"{quote(label)} is not one of the spec's classes; the nearest is {closest!r}"


class TagRules(ClassRules):
    """The same for labels that are sets of tags. A set loses its retired tags, and still counts."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.of_names = ClassRules(spec)

    def joined(self, tags: Iterable[str]) -> str:
        by_folded: dict[str, str] = {}
        for tag in filter(None, map(self.of_names.counted, tags)):
            by_folded.setdefault(self._spec.fold(tag), tag)
        return join_tags(by_folded.values())

    def present(self, label: str) -> str:
        return self.joined(tags_of(label)) if label and self.are_set else label

    def written(self, label: str) -> list[str]:
        return tags_of(self.present(label))

    def is_retired(self, label: str) -> bool:
        return False


def label_rules(spec: Spec) -> ClassRules:
    """For the labels of rows, as opposed to the names of classes."""
    return (TagRules if spec.multilabel else ClassRules)(spec)


def nearest(spec: Spec, label: str, names: Iterable[str]) -> str:
    by_folded = {spec.fold(name): name for name in names}
    return by_folded[get_close_matches(spec.fold(label)[:100], by_folded, 1, 0)[0]]


def settings_naming(spec: Spec, label: str) -> list[str]:
    named: dict[str, Collection[str]] = {key: [getattr(spec, key) or ""] for key in _NAMING_ONE}
    named["prior"] = spec.prior if isinstance(spec.prior, dict) else ()
    named["classes"] = spec.classes or ()
    return [key for key, names in named.items() if spec.is_among(label, names)]


def with_alias(spec: Spec, old: str, new: str) -> Spec:
    """The spec once `old` has been renamed to `new`. No alias ever leads to another."""
    aliases = {
        former: new if spec.fold(present) == spec.fold(old) else present
        for former, present in {**spec.aliases, old: new}.items()
        if spec.fold(former) != spec.fold(new)
    }
    return _in_present_names(spec.model_copy(update={"aliases": aliases}))


def inherit_class_changes(given: Spec, stored: Spec) -> Spec:
    """Renames and retirements outlive a spec file that was written before them."""
    if not (stored.aliases or stored.retired):
        return given
    aliases, retired = given.aliases | stored.aliases, (*stored.retired, *given.retired)
    update = {"aliases": aliases, "retired": tuple(dict.fromkeys(retired))}
    return _in_present_names(given.model_copy(update=update))


def check_class_changes(old: Spec, new: Spec) -> None:
    if (old.aliases, old.retired) != (new.aliases, new.retired):
        raise SpecError("aliases and retired are changed by `tallybayes classes`; leave them out")
    for label in new.retired:
        if settings := settings_naming(new, label):
            raise SpecError(f"{settings[0]} names the class {quote(label)}, which is retired")


def _in_present_names(spec: Spec) -> Spec:
    present, fold = ClassRules(spec).present, spec.fold
    changes: dict[str, Any] = {k: present(v) for k in _NAMING_ONE if (v := getattr(spec, k))}
    if spec.classes:
        changes["classes"] = [*{fold(name): name for name in map(present, spec.classes)}.values()]
    if isinstance(spec.prior, dict):
        shown: dict[str, str] = {}
        changes["prior"] = Counter()
        for name, weight in spec.prior.items():
            changes["prior"][shown.setdefault(fold(present(name)), present(name))] += weight
    return spec.but(**changes)


def keep_former_defaults(given: Spec, stored: Spec) -> Spec:
    """A spec file means what it meant when the model was made, though a default has changed."""

    def kept(table: SpecTable, old: SpecTable) -> dict[str, Any]:
        formers = table.former_defaults().items()
        return {n: f.value for n, f in formers if getattr(old, n) == f.value} | table.given()

    features: dict[str, object] = dict(given.features)
    for name, feature in given.features.items():
        if type(old := stored.features.get(name)) is type(feature) and feature.former_defaults():
            features[name] = kept(feature, old) | {"kind": feature.kind}
    try:
        return given.but(**kept(given, stored) | {"features": features})
    except SpecError as error:
        hint = "what the spec leaves out is as the stored model has it"
        raise SpecError(f"{error}; {hint}") from None


def newer_defaults(spec: Spec, needing_recount: bool | None = None) -> dict[str, object]:
    """What a new model would get where this one has a former default that matters, by path."""
    tables: dict[str, SpecTable] = {f"features.{name}.": f for name, f in spec.enabled.items()}
    return {
        path + name: type(table).model_fields[name].default
        for path, table in ({"": spec} | tables).items()
        for name, former in table.former_defaults().items()
        if getattr(table, name) == former.value and former.matters(table)
        if needing_recount in (None, name in table.needing_recount())
    }


def inherit(given: Spec, stored: Spec) -> Spec:
    """Fill in what was fitted or recorded for the stored spec and is absent from the given one."""
    given = inherit_class_changes(keep_former_defaults(given, stored), stored)
    features = {n: f.inheriting(stored.features.get(n, f)) for n, f in given.features.items()}
    lengths = {*given.earlier_lengths, *stored.earlier_lengths, len(stored.features)}
    earlier = tuple(sorted(n for n in lengths if n < len(features)))
    pairs = stored.pairs if given.pairs is None and given.adaptive else given.pairs
    update = {"features": features, "pairs": pairs, "earlier_lengths": earlier}
    return given.model_copy(update=update)


def with_settings(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    """A copy with some settings replaced, or left out where the value is None.

    A feature's options go under `features`, or under a key such as `features.subject.ngrams`.
    """
    fields = spec.to_write() | {"earlier_lengths": None}  # `inherit` gives those that still hold
    edits: dict[str, dict[str, Any] | None] = {name: {} for name in spec.features}
    for key, value in settings.items():
        if key.startswith("features."):
            key, value = "features", _as_table(spec, key.removeprefix("features."), value)
        if key != "features":
            fields[key] = value
        elif not isinstance(value, dict):
            raise SpecError(f"features: must be a table, not {quote(value)}")
        else:
            for name, edit in value.items():
                options = edit if isinstance(edit, dict) else {"kind": edit}
                edits[name] = None if edit is None else (edits.get(name) or {}) | options
    kept = {name: options for name, options in edits.items() if options is not None}
    fields["features"] = {name: _with_options(spec.features.get(name), kept[name]) for name in kept}
    return Spec.of({k: v for k, v in fields.items() if v is not None or k not in Spec.model_fields})


def _as_table(spec: Spec, path: str, value: object) -> dict[str, Any]:
    """By feature. A feature's name may hold dots, and quotes round it settle any doubt."""
    if quoted := re.fullmatch(r'"(.+)"(?:\.(\w+))?', path):
        return {quoted[1]: {quoted[2]: value} if quoted[2] else value}
    name, _, option = path.rpartition(".")
    if path in spec.features or not (name in spec.features or (name and option in _all_options())):
        return {path: value}
    return {name: {option: value} if option else value}


def _with_options(old: FeatureSpec | None, options: dict[str, Any]) -> dict[str, Any]:
    if old and options.get("kind", old.kind) == old.kind:
        changed = [key for key, value in options.items() if value != getattr(old, key, None)]
        stale = dict.fromkeys(name for key in changed for name in old.settles.get(key, ()))
        options = old.to_write() | {"kind": old.kind} | stale | options
    return {k: v for k, v in options.items() if v is not None or k not in _all_options()}


def _all_options() -> set[str]:
    return {option for kind in KINDS.values() for option in kind.model_fields}


def differences(old: Spec, new: Spec) -> list[str]:
    """One phrase for each setting that differs."""
    found = _changed(old, new, set(Spec.model_fields) - {"features", "earlier_lengths"})
    for name in {**old.features, **new.features}:
        before, after = old.features.get(name), new.features.get(name)
        if before is None or after is None:
            found.append(f"features.{name} is {'added' if after else 'removed'}")
        else:
            found += _changed(before, after, type(after).model_fields, f"features.{name}.")
    shared = old.features.keys() & new.features.keys()
    if [n for n in old.features if n in shared] != [n for n in new.features if n in shared]:
        found.append("the features are in another order")
    return found


def losses(old: Spec, new: Spec) -> list[str]:
    """One phrase for each change that deletes something stored, at once or as workers trim."""
    found = []
    if old.history and not new.history:
        found.append("the history is deleted")
    if old.history and new.history and seconds(new.history) < seconds(old.history):
        found.append(f"the history's rows that are older than {new.history} are deleted")
    if old.history and new.history and new.max_history < old.max_history:
        found.append(f"all but the history's newest {new.max_history:,} rows are deleted")
    if old.id_field and seconds(new.remember) < seconds(old.remember):
        found.append(f"ids that are older than {new.remember} are deleted")
    if old.id_field and new.max_ids < old.max_ids:
        found.append(f"all but the newest {new.max_ids:,} ids are deleted")
    for name, feature in new.features.items():
        room = getattr(feature, "max_values", math.inf)
        if room < getattr(old.features.get(name), "max_values", 0):
            found.append(f"if {name} has over {room:,} values, the rarest are deleted")
    return found


def check_update(old: Spec, new: Spec, classes: Iterable[str]) -> None:
    """Refuse a change that would make the stored counters wrong."""
    if list(new.features)[: len(old.features)] != list(old.features):
        raise SpecError(
            "features can only be appended; to drop one, keep its place and set enabled = false, "
            "or use `tallybayes rebuild`"
        )
    found = _changed(old, new, Spec.needing_recount())
    for name, before in old.features.items():
        after = new.features[name]
        found += _changed(before, after, after.needing_recount(), f"features.{name}.")
    if found and old.history:
        check_rebuild(old, new)  # or the advice below could not be followed
    if found:
        raise SpecError(
            f"this needs a recount ({'; '.join(found)}): use `tallybayes rebuild`"
            + ("" if old.history else ", which needs a history, or create a new model")
        )
    check_class_changes(old, new)
    if isinstance(new.prior, dict) and (lacking := set(classes) - {*map(new.fold, new.prior)}):
        raise SpecError(f"the prior table lacks the learned class {min(lacking)!r}")


def check_rebuild(old: Spec, new: Spec) -> None:
    """Refuse a change that no recount of the history can make."""
    advice = "write the rows out with `tallybayes history`, and publish them to a new model"
    if old.multilabel != new.multilabel:
        raise SpecError(f"multilabel cannot change; {advice}")
    if old.id_field and not new.id_field:
        raise SpecError("the history holds rows by id, so the new spec needs an id_field too")
    if old.fold(new.label) in map(old.fold, (*old.features, *old.history_fields)):
        found = f"the labels in the history are {old.label}, not {new.label}"
        raise SpecError(f"{found}; to predict another field, {advice}")


def _changed(old: SpecTable, new: SpecTable, keys: Iterable[str], prefix: str = "") -> list[str]:
    """Features of two kinds differ in their kind alone."""
    keys = sorted(keys) if getattr(old, "kind", None) == getattr(new, "kind", None) else ["kind"]
    values = ((key, getattr(old, key), getattr(new, key)) for key in keys)
    return [f"{prefix}{key}: {was!r} -> {now!r}" for key, was, now in values if was != now]
