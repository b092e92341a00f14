"""Finds an event or a label in a record: --root, --where, --labels-where and --derive."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np

from ...model.arrays import Array
from ...model.data.choices import CANDIDATES
from ...model.data.columns import Coded
from ...model.data.json_objects import flatten, parse_object
from .codecs.cells import ABSENT
from .codecs.codec import Fields, TypedFields
from .codecs.logical_types import unwrapped
from .headers import DATA_BASE64
from .settings import TransformSettings

if TYPE_CHECKING:
    from .expressions import Expression, Path

Renamed = Sequence[tuple[str, ...]]  # as `Schema.renamed_columns`
_ABSENT: Any = object()


class Kind(Enum):
    EVENT = auto()
    LABEL = auto()
    SKIPPED = auto()


def _expression(flag: str, sql: str, is_condition: bool = False) -> "Expression":
    from .expressions import Expression  # sqlglot is a slow import

    return Expression(flag, sql, is_condition)


def _at(fields: Any, path: "Path") -> Any:
    for depth, name in enumerate(path):
        if not isinstance(fields, dict):
            return None if fields is None else _ABSENT
        if name not in fields:
            if name == "record_type" and isinstance(fields, TypedFields):
                return fields.record_type
            return fields.get(".".join(path[depth:]), _ABSENT)  # as `feed` sends a nested field
        fields = fields[name]
    return fields


def _with(fields: Fields, path: "Path", value: Any) -> Fields:
    if len(path) == 1 or path[0] not in fields:
        return fields | {".".join(path): value}
    return fields | {path[0]: _with(fields[path[0]], path[1:], value)}


def drop_unset(fields: Fields, names: Sequence[str]) -> None:
    """Protobuf's default for a field that was not sent is no label, id or weight of an event that waits for a label."""
    for name in names if isinstance(fields, TypedFields) else ():
        *path, last = name.split(".")
        if isinstance(parent := _at(fields, tuple(path)), TypedFields) and last in parent.unset:
            parent[last] = None


def drop_outranked_defaults(fields: Fields, renamed: Renamed, derived: Fields) -> None:
    """Where a producer has set one name of a renamed column, the defaults under its other names are no values.

    Avro and Protobuf do not tell a default from the same value that was set.
    """
    if not (renamed and isinstance(fields, TypedFields)):
        return
    for names in renamed:
        defaults: list[tuple[Fields, str]] = []
        is_set = any(derived.get(name) is not None for name in names)
        for name in names:
            *path, last = name.split(".")
            parent = _at(fields, tuple(path))
            if name in derived or not isinstance(parent, dict) or parent.get(last) is None:
                continue
            if isinstance(parent, TypedFields) and parent[last] == parent.defaults.get(last):
                defaults.append((parent, last))
            else:
                is_set = True
        for parent, last in defaults if is_set else ():
            parent[last] = None
    if isinstance(candidates := fields.get(CANDIDATES), list):
        for candidate in candidates:
            drop_outranked_defaults(candidate, renamed, {})


class Transform:
    def __init__(
        self,
        settings: TransformSettings,
        id_column: str | None,
        label: str | None,
        late: bool,
        must_be_sent: list[str],
        renamed: Renamed,
    ) -> None:
        """`late` says that labels come in records of their own, so that an event's is not derived."""
        self._renamed = renamed
        self._id, self._root_name, self._must_be_sent = id_column, settings.root, must_be_sent
        self._root = tuple(settings.root.split(".")) if settings.root else ()
        self._is_event = _expression("--where", settings.where, True) if settings.where else None
        self._is_label = _expression("--labels-where", settings.labels_where, True) if settings.labels_where else None
        derived = [(name, _expression(f"--derive {name}", sql)) for name, sql in settings.derived]
        self._derived = {Kind.EVENT: [pair for pair in derived if not (late and pair[0] == label)], Kind.LABEL: []}
        needed = {id_column, label}
        for name, expression in reversed(derived):  # another column's may well fail on a label
            if name in needed:
                self._derived[Kind.LABEL].insert(0, (name, expression))
                needed |= {".".join(path) for path in expression.paths}
        expressions = filter(None, [self._is_event, self._is_label, *(own for _, own in derived)])
        paths = {".".join(path) for own in expressions for path in own.paths}
        self.used = frozenset({*paths, *(own.removeprefix(f"{settings.root}.") for own in paths), *dict(derived)})
        self.prefix = f"{settings.root}." if settings.root else ""
        # Where `shape_columns` looks for each field.
        self.paths = [
            start + own for own in sorted({*paths, *filter(None, [id_column])}) for start in {"", self.prefix}
        ]

    def shape(
        self, record: Fields, attributes: Fields, events: bool, labels: bool, whole: frozenset[str]
    ) -> tuple[Kind, Fields]:
        """Raises `ValueError` with the reason.

        `attributes` are a binary CloudEvent's, and `events` and `labels` say what the record's topic holds.
        """
        envelope = attributes and attributes | ({"data": record} if record else {})
        if attributes and self._root[:1] == ("data",) and "data" not in record:
            record = envelope  # as its structured form has it
        if (payload := unwrapped(record)) is not record:
            record = {"payload": payload} | payload
        root, made = _at(record, self._root), {}
        if isinstance(root, str) and root.lstrip()[:1] == "{":  # as an outbox table holds it
            root = parse_object(root.encode(errors="replace"))
            record = _with(record, self._root, root)

        def value(expression: "Expression") -> Any:
            return expression([_look_up(path, made, record, root, envelope) for path in expression.paths])

        if labels and (not self._is_label or value(self._is_label)):
            kind, root = Kind.LABEL, record if root is _ABSENT else root
        elif events and (not self._is_event or value(self._is_event)):
            kind = Kind.EVENT
        else:
            return Kind.SKIPPED, made
        if root is None:  # a deleted row
            return Kind.SKIPPED, made
        if root is _ABSENT and DATA_BASE64 in record:
            raise ValueError(f"its {DATA_BASE64} is not a JSON object in Base64")
        if not isinstance(root, dict):
            raise ValueError(f"it has no object at --root {self._root_name!r}")
        if kind is Kind.EVENT:
            drop_unset(root, self._must_be_sent)
        for name, expression in self._derived[kind]:
            made[name] = value(expression)
        if kind is Kind.EVENT and CANDIDATES in root:  # `for_candidate` does not see the envelope
            paths = (path for _, own in self._derived[kind] for path in own.paths if _at(root, path) is _ABSENT)
            outer = {".".join(path): _look_up(path, record, envelope) for path in paths}
            made = {name: own for name, own in outer.items() if own is not None} | made
        drop_outranked_defaults(root, self._renamed, made)
        fields = flatten(root | made, whole)
        if self._id and fields.get(self._id) is None and self._id not in made:
            fields[self._id] = _look_up(tuple(self._id.split(".")), record)
        return kind, fields

    def shape_columns(
        self, fields: Mapping[str, tuple[Coded, Array]], count: int, labels: bool
    ) -> tuple[Array, Array, dict[str, Coded]]:
        """As `shape`, for many records on a topic of events. `fields` have the values at `paths`, and their kinds.

        Returns which are events, which are skipped, and the derived columns. The others are left to `shape`.
        """
        made, failed = dict[str, Coded](), np.zeros(count, bool)

        def field(name: str) -> Coded:
            return (
                made[name]
                if name in made
                else _either(fields[name][1] != ABSENT, fields[name][0], fields[self.prefix + name][0])
            )

        def evaluated(expression: "Expression") -> Coded:
            """Once for each distinct set of arguments."""
            arguments, codes = [field(".".join(path)) for path in expression.paths], np.zeros(count, np.int64)
            firsts, results, faults = np.zeros(min(count, 1), int), [], []
            for own in arguments:
                _, firsts, codes = np.unique(
                    codes * len(own.values) + own.codes, return_index=True, return_inverse=True
                )
            for row in firsts.tolist():
                try:
                    results.append(expression([own[row] for own in arguments]))
                except ValueError:
                    faults.append(len(results))
                    results.append(None)
            failed[np.isin(codes, faults)] = True
            return Coded(results, codes)

        def holds(condition: "Expression | None") -> Array:
            return _marks(evaluated(condition), bool) if condition else np.ones(count, bool)

        others, events = holds(self._is_label) if labels else np.zeros(count, bool), holds(self._is_event)
        skipped = ~(others | events | failed)
        for name, expression in self._derived[Kind.EVENT]:
            made[name] = evaluated(expression)
        if self._id and self._id not in made and self.prefix:
            inner = fields[self.prefix + self._id][0]
            made[self._id] = _either(_marks(inner, lambda own: own is not None), inner, fields[self._id][0])
        return events & ~(others | failed), skipped, made

    def for_candidate(self, request: Fields, candidate: Fields) -> Fields:
        """`candidate`, with the derived columns that rest on its fields. Both are flat."""
        for name, expression in self._derived[Kind.EVENT]:
            if any(".".join(path) in candidate for path in expression.paths):
                given = [candidate.get(own, request.get(own)) for own in map(".".join, expression.paths)]
                candidate = candidate | {name: expression(given)}
        return candidate


def _marks(column: Coded, test: Callable[[Any], bool]) -> Array:
    return np.array([*map(test, column.values)], bool)[column.codes]


def _either(first_holds: Array, first: Coded, second: Coded) -> Coded:
    return Coded([*first.values, *second.values], np.where(first_holds, first.codes, len(first.values) + second.codes))


def _look_up(path: "Path", *places: Any) -> Any:
    for place in places:
        if (found := _at(place, path)) is not _ABSENT:
            return found
    return None
