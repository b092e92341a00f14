"""What `deepgbm columns` does to a schema: it renames, drops and adds columns, and adds classes.

A renamed column is still read under its former names. A dropped one becomes an ignored one, as producers may go on
sending it. Each function returns a new schema, or raises `DeepGBMError` for a change that cannot be made.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from ..errors import DeepGBMError
from .names import nearest
from .schema import LIST, MAX_CLASSES, TEXT, VECTOR, Entity, RelatedSource, Schema, elements
from .values import class_key, is_missing, shown
from .vectors import MAX_LENGTH

T = TypeVar("T")
ENTITY = "entity"
IGNORED = "ignored"
CLASS = "class"
ROLES = "numeric", "categorical", TEXT, LIST, f"{VECTOR}-LENGTH", ENTITY, IGNORED, CLASS
_MIN_TOKENS = {TEXT: 64, LIST: 16}  # read of an added column; more would be cut less often, and take more room
_HALF_LIVES = 3600, 86_400, 30 * 86_400  # seconds, for a model's first entity: no table is at hand to suggest others


class ColumnChange(msgspec.Struct, frozen=True, kw_only=True):
    """The renames come first, then the drops, and then the additions."""

    rename: tuple[tuple[str, str], ...] = ()  # the old name and the new
    drop: tuple[str, ...] = ()
    add: tuple[tuple[str, str], ...] = ()  # the name and the role
    related: tuple[RelatedSource, ...] = ()  # sources to add
    related_state: bytes = b""  # their arrays, as NumPy's .npz


def renamed(schema: Schema, change: ColumnChange) -> Schema:
    """`schema` after the renames of `change`. A column may go back to a name that it had."""
    for old, new in change.rename:
        _check_column(schema, old, "rename")
        formers = schema.former_names.get(old, ())
        if new == old or new not in formers:
            _check_free(schema, new)
        former_names = _without_key(schema.former_names, old) | {new: (*formers, old)}
        schema = replace(_with_names(schema, {old: new}), former_names=former_names)
    return schema


def renamed_as_in(schema: Schema, later: Schema) -> Schema:
    """`schema`, with every rename that has led to `later`."""
    present_names: dict[str, str] = {}
    for present, formers in later.former_names.items():
        present_names.update(dict.fromkeys(formers, present))
    return replace(_with_names(schema, present_names), former_names=later.former_names)


def as_first_named(schema: Schema) -> Schema:
    """`schema`, with every rename undone."""
    first_names = {present: formers[0] for present, formers in schema.former_names.items()}
    return replace(_with_names(schema, first_names), former_names={})


def with_names_of(schema: Schema, old: Schema) -> Schema:
    """A new bootstrap's `schema`, in which a column is still read under every name that it had in `old`.

    If the new table has two of those names, they are now two columns.
    """
    former_names = {}
    for present, formers in old.former_names.items():
        names = (*formers, present)
        in_table = schema.columns.intersection(names)
        if len(in_table) == 1:
            former_names[min(in_table)] = names
    return replace(schema, former_names=former_names)


def dropped_and_added(schema: Schema, change: ColumnChange, entity_cap: int) -> Schema:
    """`schema` after the drops and the additions of `change`. An added entity may have `entity_cap` values."""
    for name in change.drop:
        is_source = name not in schema.columns and any(source.name == name for source in schema.related)
        schema = _without_source(schema, name) if is_source else _dropped(schema, name)
    for name, role in change.add:
        schema = _with_class(schema, name) if role == CLASS else _added(schema, name, role, entity_cap)
    for source in change.related:
        if any(source.name == other.name for other in schema.related):
            raise DeepGBMError(f"the model has a related table {shown(source.name)} already")
        for feature in source.features:
            _check_free(schema, feature.name)
        schema = with_related(schema, [source])
    if lost := set(schema.related_keys).difference(schema.columns):
        raise DeepGBMError(f"a related table that stays is found by {shown(min(lost))}; drop that table too")
    if change.drop and not (schema.feature_columns or schema.related):
        raise DeepGBMError(f"{shown(change.drop[-1])} is the model's last feature, and cannot be dropped")
    return schema


def with_related(schema: Schema, sources: Iterable[RelatedSource]) -> Schema:
    """`schema` with further related sources, whose features come after its other columns."""
    for source in sources:
        schema = replace(
            schema,
            numeric=(*schema.numeric, *(feature.name for feature in source.features if not feature.is_category)),
            categorical=(*schema.categorical, *(feature.name for feature in source.features if feature.is_category)),
            related=(*schema.related, source),
        )
    return schema


def _with_names(schema: Schema, new_names: Mapping[str, str]) -> Schema:
    """`schema`, with `new_names` wherever it names those columns. Derivations find them by `former_names` instead."""
    for vector, length in schema.vectors.items():
        new_elements = elements(new_names.get(vector, vector), length)
        new_names = {**new_names, **dict(zip(elements(vector, length), new_elements, strict=True))}

    def one(name: str | None) -> str | None:
        return None if name is None else new_names.get(name, name)

    def each(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new_names.get(name, name) for name in names)

    def in_keys(by_name: dict[str, T]) -> dict[str, T]:
        return {new_names.get(name, name): value for name, value in by_name.items()}

    def in_source(source: RelatedSource) -> RelatedSource:
        aggregates = tuple(replace(aggregate, key=each(aggregate.key)) for aggregate in source.aggregates)
        return replace(source, keys=in_keys(source.keys), aggregates=aggregates)

    reading = schema.reading
    return replace(
        schema,
        numeric=each(schema.numeric),
        categorical=each(schema.categorical),
        other={kind: each(names) for kind, names in schema.other.items()},
        vectors=in_keys(schema.vectors),
        ignored=each(schema.ignored),
        candidates=each(schema.candidates),
        added=each(schema.added),
        time=one(schema.time),
        weight=one(schema.weight),
        baseline=one(schema.baseline),
        init_score=one(schema.init_score),
        exposure=one(schema.exposure),
        position=one(schema.position),
        monotone=in_keys(schema.monotone),
        keys=tuple(replace(key, columns=each(key.columns), numbers=in_keys(key.numbers)) for key in schema.keys),
        related=tuple(map(in_source, schema.related)),
        reading=replace(
            reading, missing_in=in_keys(reading.missing_in), flags=each(reading.flags), amounts=each(reading.amounts)
        ),
    )


def _without(names: tuple[str, ...], unwanted: str) -> tuple[str, ...]:
    return tuple(name for name in names if name != unwanted)


def _without_key(by_name: dict[str, T], unwanted: str) -> dict[str, T]:
    return {name: value for name, value in by_name.items() if name != unwanted}


def _check_column(schema: Schema, name: str, verb: str) -> None:
    """Refuse to `verb` the label, the id, or a name that is no column."""
    if name in (schema.label, schema.id):
        raise DeepGBMError(f"cannot {verb} {shown(name)}, which is the {'label' if name == schema.label else 'id'}")
    known = {*schema.inputs, *schema.ignored, *filter(None, (schema.weight, schema.baseline))}
    if name not in known:
        near = nearest(name, known)
        hint = f"; the nearest is {shown(near)}" if near else ""
        raise DeepGBMError(f"cannot {verb} {shown(name)}, which is no column of the model{hint}")


def _check_free(schema: Schema, name: str) -> None:
    """Refuse a name that a column has or once had, or that none can have."""
    if not name or not name.isprintable():
        raise DeepGBMError(f"{shown(name)} cannot be the name of a column")
    if schema.column_of(name) in schema.columns or name in schema.category_names or name in schema.related_features:
        what = {schema.label: "the label", schema.id: "the id"}.get(name, "a column of the model")
        raise DeepGBMError(f"the name {shown(name)} is taken: it is {what}")
    present = schema.present_name(name)
    if present != name:
        raise DeepGBMError(f"the name {shown(name)} is taken: it is still read as {shown(present)}")


def check_addable(schema: Schema, name: str) -> None:
    """Refuse a name that is taken. An ignored column may be added, in a role."""
    if name not in schema.ignored:
        _check_free(schema, name)


def _dropped(schema: Schema, name: str) -> Schema:
    """`schema` with the feature `name` ignored, and without the entities that it is a key of."""
    _check_column(schema, name, "drop")
    if name not in schema.feature_columns:
        raise DeepGBMError(f"cannot drop {shown(name)}, which is no feature")
    candidate_features = set(schema.candidates).intersection(schema.feature_columns)
    if name == schema.position or candidate_features == {name}:
        raise DeepGBMError(f"cannot drop {shown(name)}, which the model needs to choose by")
    other = {kind: _without(names, name) for kind, names in schema.other.items()}
    numeric = tuple(number for number in schema.numeric if schema.column_of(number) != name)
    keys = []
    for key in schema.keys:
        if name not in key.columns:
            compared = {number: size for number, size in key.numbers.items() if number in numeric}
            keys.append(replace(key, numbers=compared))
    return replace(
        schema,
        numeric=numeric,
        vectors=_without_key(schema.vectors, name),
        categorical=_without(schema.categorical, name),
        other={kind: names for kind, names in other.items() if names},
        ignored=(*schema.ignored, name),
        init_score=None if name == schema.init_score else schema.init_score,
        monotone=_without_key(schema.monotone, name),
        keys=tuple(keys),
    )


def _without_source(schema: Schema, name: str) -> Schema:
    """`schema` without the related source `name`, its features, and the entities that rest on those."""
    staying = tuple(source for source in schema.related if source.name != name)
    gone = schema.related_features - replace(schema, related=staying).related_features
    for source in staying:
        if gone.intersection(source.borrowed_numbers):
            raise DeepGBMError(f"the related table {shown(source.name)} looks up {shown(name)}; drop it first")
    keys = []
    for key in schema.keys:
        if gone.isdisjoint(key.columns):
            keys.append(
                replace(key, numbers={number: size for number, size in key.numbers.items() if number not in gone})
            )
    return replace(
        schema,
        numeric=tuple(column for column in schema.numeric if column not in gone),
        categorical=tuple(column for column in schema.categorical if column not in gone),
        keys=tuple(keys),
        related=staying,
    )


def _added(schema: Schema, name: str, role: str, entity_cap: int) -> Schema:
    """`schema` with the column `name` in `role`. It is new or was ignored, or is a category that becomes an entity."""
    length = _vector_length(role)
    if not length and role not in ROLES:
        raise DeepGBMError(f"{shown(role)} is no role; give one of {', '.join(ROLES)}")
    if role == ENTITY:
        return _with_entity(schema, name, entity_cap)
    if role != IGNORED and name in schema.ignored and name not in (schema.id, schema.time):
        schema = replace(schema, ignored=_without(schema.ignored, name))
    else:
        _check_free(schema, name)
    if role != IGNORED:
        schema = replace(schema, added=(*schema.added, name))
    if length:
        numeric = (*schema.numeric, *elements(name, length))
        return replace(schema, numeric=numeric, vectors=schema.vectors | {name: length})
    if role in _MIN_TOKENS:
        other = schema.other | {role: (*schema.other.get(role, ()), name)}
        return replace(schema, other=other, max_tokens=max(schema.max_tokens, _MIN_TOKENS[role]))
    return replace(schema, **{role: (*getattr(schema, role), name)})  # the other roles are fields of the schema


def _vector_length(role: str) -> int:
    """The length in a role such as vector-16, or 0 for a role that is no vector."""
    if not role.startswith(VECTOR):
        return 0
    given = re.fullmatch(rf"{VECTOR}-([1-9][0-9]{{0,8}})", role)
    if not given or int(given[1]) > MAX_LENGTH:
        raise DeepGBMError(f"a vector's role has its length, from 1 to {MAX_LENGTH:,}, as in {VECTOR}-16")
    return int(given[1])


def _with_entity(schema: Schema, name: str, cap: int) -> Schema:
    """`schema` with entity features for the column `name`, which is added as a category unless it is one."""
    if not schema.time:
        raise DeepGBMError(f"{shown(name)} cannot be an entity, as the model was bootstrapped without --time")
    if any(key.columns == (name,) for key in schema.keys):
        raise DeepGBMError(f"{shown(name)} is an entity already")
    if name not in schema.categorical:
        schema = _added(schema, name, "categorical", cap)
    half_lives = schema.keys[0].half_lives if schema.keys else _HALF_LIVES
    return replace(schema, keys=(*schema.keys, Entity(columns=(name,), half_lives=half_lives, cap=cap)))


def _with_class(schema: Schema, name: str) -> Schema:
    """A multiclass `schema` with one more class."""
    if schema.task != "multiclass":
        raise DeepGBMError(f"only a multiclass model takes another class, and this one is {schema.task}")
    if is_missing(name) or not name.isprintable():
        raise DeepGBMError(f"{shown(name)} cannot be the name of a class")
    if class_key(name) in map(class_key, schema.classes):
        raise DeepGBMError(f"the name {shown(name)} is taken: it is a class of the model")
    if len(schema.classes) >= MAX_CLASSES:
        raise DeepGBMError(f"a model takes up to {MAX_CLASSES} classes")
    return replace(schema, classes=(*schema.classes, name))
