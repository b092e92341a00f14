"""What `deepgbm columns` does to a schema."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from ..errors import DeepGBMError
from .names import nearest
from .schema import LIST, MAX_CLASSES, TEXT, Entity, Schema
from .values import class_key, is_missing, shown

ENTITY, IGNORED, CLASS = "entity", "ignored", "class"
ROLES = "numeric", "categorical", TEXT, LIST, ENTITY, IGNORED, CLASS
_LEAST_TOKENS = {TEXT: 64, LIST: 16}
_HALF_LIVES = 3600, 86_400, 30 * 86_400  # of a model's first entity


class ColumnChange(msgspec.Struct, frozen=True, kw_only=True):
    """The renames come first, then the drops, and then the additions."""

    rename: tuple[tuple[str, str], ...] = ()  # the old name and the new
    drop: tuple[str, ...] = ()
    add: tuple[tuple[str, str], ...] = ()  # the name and the role


def renamed(schema: Schema, change: ColumnChange) -> Schema:
    for old, new in change.rename:
        _check_column(schema, old, "rename")
        formers = schema.former_names.get(old, ())
        if new == old or new not in formers:
            _check_free(schema, new)
        others = {name: own for name, own in schema.former_names.items() if name != old}
        schema = replace(_with_names(schema, {old: new}), former_names=others | {new: (*formers, old)})
    return schema


def renamed_as_in(schema: Schema, later: Schema) -> Schema:
    """`schema`, with every rename that has led to `later`."""
    names = {former: present for present, formers in later.former_names.items() for former in formers}
    return replace(_with_names(schema, names), former_names=later.former_names)


def as_first_named(schema: Schema) -> Schema:
    return replace(_with_names(schema, {new: old[0] for new, old in schema.former_names.items()}), former_names={})


def with_names_of(schema: Schema, old: Schema) -> Schema:
    """For a new bootstrap's: a column is still read under every name that it had in `old`."""
    histories = [(*formers, name) for name, formers in old.former_names.items()]
    named = ((schema.columns.intersection(names), names) for names in histories)
    return replace(schema, former_names={min(own): names for own, names in named if len(own) == 1})


def dropped_and_added(schema: Schema, change: ColumnChange, entity_cap: int) -> Schema:
    for name in change.drop:
        schema = _dropped(schema, name)
    for name, role in change.add:
        schema = _with_class(schema, name) if role == CLASS else _added(schema, name, role, entity_cap)
    if change.drop and not schema.feature_columns:
        raise DeepGBMError(f"{shown(change.drop[-1])} is the model's last feature, and cannot be dropped")
    return schema


def _with_names(schema: Schema, names: Mapping[str, str]) -> Schema:
    def within(own: object) -> object:
        if isinstance(own, dict):
            return {names.get(name, name): value for name, value in own.items()}
        return (
            tuple(map(within, own)) if isinstance(own, tuple) else names.get(own, own) if isinstance(own, str) else own
        )

    def of(struct: msgspec.Struct, *fields: str) -> dict[str, object]:
        return {name: within(getattr(struct, name)) for name in fields}

    return replace(
        schema,
        **of(schema, "numeric", "categorical", "ignored", "time", "weight", "baseline", "exposure"),
        **of(schema, "monotone", "candidates", "position", "added"),
        other={kind: within(own) for kind, own in schema.other.items()},
        keys=tuple(replace(key, **of(key, "columns", "numbers")) for key in schema.keys),
        reading=replace(schema.reading, **of(schema.reading, "missing_in", "flags", "amounts")),
    )


def _check_column(schema: Schema, name: str, verb: str) -> None:
    if name in (schema.label, schema.id):
        raise DeepGBMError(f"cannot {verb} {shown(name)}, which is the {'label' if name == schema.label else 'id'}")
    known = {*schema.inputs, *schema.ignored, *filter(None, (schema.weight, schema.baseline))}
    if name not in known:
        hint = f"; the nearest is {shown(near)}" if (near := nearest(name, known)) else ""
        raise DeepGBMError(f"cannot {verb} {shown(name)}, which is no column of the model{hint}")


def _check_free(schema: Schema, name: str) -> None:
    if not name or not name.isprintable():
        raise DeepGBMError(f"{shown(name)} cannot be the name of a column")
    if name in schema.columns or name in schema.category_names:
        what = {schema.label: "the label", schema.id: "the id"}.get(name, "a column of the model")
        raise DeepGBMError(f"the name {shown(name)} is taken: it is {what}")
    if (present := schema.present_name(name)) != name:
        raise DeepGBMError(f"the name {shown(name)} is taken: it is still read as {shown(present)}")


def check_addable(schema: Schema, name: str) -> None:
    if name not in schema.ignored:
        _check_free(schema, name)


def _dropped(schema: Schema, name: str) -> Schema:
    """It becomes an ignored column, as producers may go on sending it."""
    _check_column(schema, name, "drop")
    if name not in schema.feature_columns:
        raise DeepGBMError(f"cannot drop {shown(name)}, which is no feature")
    if name == schema.position or {*schema.candidates} & {*schema.feature_columns} == {name}:
        raise DeepGBMError(f"cannot drop {shown(name)}, which the model needs to choose by")

    def others(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(own for own in names if own != name)

    keys = (key for key in schema.keys if name not in key.columns)
    return replace(
        schema,
        numeric=others(schema.numeric),
        categorical=others(schema.categorical),
        other={kind: others(names) for kind, names in schema.other.items() if others(names)},
        ignored=(*schema.ignored, name),
        monotone={own: direction for own, direction in schema.monotone.items() if own != name},
        keys=tuple(replace(key, numbers={n: most for n, most in key.numbers.items() if n != name}) for key in keys),
    )


def _added(schema: Schema, name: str, role: str, entity_cap: int) -> Schema:
    if role not in ROLES:
        raise DeepGBMError(f"{shown(role)} is no role; give one of {', '.join(ROLES)}")
    if role == ENTITY and not schema.time:
        raise DeepGBMError(f"{shown(name)} cannot be an entity, as the model was bootstrapped without --time")
    if role == ENTITY and (name,) in (key.columns for key in schema.keys):
        raise DeepGBMError(f"{shown(name)} is an entity already")
    becomes_entity = role == ENTITY and name in schema.categorical
    if name in schema.ignored and role != IGNORED and name not in (schema.id, schema.time):
        schema = replace(schema, ignored=tuple(own for own in schema.ignored if own != name))
    elif not becomes_entity:
        _check_free(schema, name)
    if role != IGNORED and not becomes_entity:
        schema = replace(schema, added=(*schema.added, name))
    if role in _LEAST_TOKENS:
        other = schema.other | {role: (*schema.other.get(role, ()), name)}
        return replace(schema, other=other, max_tokens=max(schema.max_tokens, _LEAST_TOKENS[role]))
    if role != ENTITY:
        return replace(schema, **{role: (*getattr(schema, role), name)})
    key = Entity(columns=(name,), half_lives=schema.keys[0].half_lives if schema.keys else _HALF_LIVES, cap=entity_cap)
    return replace(schema, categorical=tuple(dict.fromkeys((*schema.categorical, name))), keys=(*schema.keys, key))


def _with_class(schema: Schema, name: str) -> Schema:
    if schema.task != "multiclass":
        raise DeepGBMError(f"only a multiclass model takes another class, and this one is {schema.task}")
    if is_missing(name) or not name.isprintable():
        raise DeepGBMError(f"{shown(name)} cannot be the name of a class")
    if class_key(name) in map(class_key, schema.classes):
        raise DeepGBMError(f"the name {shown(name)} is taken: it is a class of the model")
    if len(schema.classes) >= MAX_CLASSES:
        raise DeepGBMError(f"a model takes up to {MAX_CLASSES} classes")
    return replace(schema, classes=(*schema.classes, name))
