"""Finds an event or a label in a record, by --root, --where and --labels-where, and computes its derived columns.

`Transform.shape` does that for one record, whose fields are nested dictionaries. `Transform.shape_columns` does the
same for a batch that has been read as columns. The root is the object that holds the columns, and the envelope is
what surrounds it.

A derivation is one `--derive NAME=SQL`, its formula is that SQL ready to be called, and its sources are the fields that
it reads. Here `places` are the dictionaries in which a field is looked for, in turn. `renamed` has a tuple for each
renamed column: its present name, and then its former ones. A `Coded` is a column as its distinct `values`, with the
index of each row's in `codes`. A request is a record that lists candidates to choose from.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np

from ...model.arrays import Array
from ...model.data.choices import CANDIDATES
from ...model.data.columns import Coded
from ...model.data.derivations import Derivations, FlagFormula, Formula, Renamed, combined, declared, sources_of
from ...model.data.json_objects import flatten, parse_object
from .codecs.cells import ABSENT
from .codecs.codec import Fields, TypedFields
from .codecs.logical_types import unwrapped
from .headers import DATA_BASE64
from .settings import TransformSettings

if TYPE_CHECKING:
    from ...model.data.expressions import Expression, Path

_NO_FIELD: Any = object()  # a record has no such field, which is not the same as a null
_AnyFormula = Formula | FlagFormula
Scanned = Mapping[str, tuple[Coded, Array]]  # by a field's dotted name: its values, and each cell's kind [n]


class Kind(Enum):
    EVENT = auto()
    LABEL = auto()
    SKIPPED = auto()


def _condition(flag: str, sql: str | None) -> "Expression | None":
    """The condition that `flag` gives as `sql`, or None if the flag is not given."""
    if not sql:
        return None
    from ...model.data.expressions import Expression  # sqlglot is a slow import

    return Expression(flag, sql, is_condition=True)


def _at(fields: Any, path: "Path") -> Any:
    """The value at `path` in nested `fields`, or `_NO_FIELD`. Whatever is inside a null is null."""
    for depth, name in enumerate(path):
        if not isinstance(fields, dict):
            return None if fields is None else _NO_FIELD
        if name not in fields:
            if name == "record_type" and isinstance(fields, TypedFields):
                return fields.record_type
            return fields.get(".".join(path[depth:]), _NO_FIELD)  # as `feed` sends a nested field
        fields = fields[name]
    return fields


def _look_up(path: "Path", *places: Any) -> Any:
    """The value at `path` in the first of `places` that has such a field, or None."""
    for place in places:
        value = _at(place, path)
        if value is not _NO_FIELD:
            return value
    return None


def _evaluate(expression: "Expression | _AnyFormula", *places: Any) -> Any:
    """The result of `expression`, with each field from the first of `places` that has it."""
    return expression([_look_up(path, *places) for path in expression.paths])


def _with(fields: Fields, path: "Path", value: Any) -> Fields:
    """A copy of nested `fields` that has `value` at `path`."""
    if len(path) == 1 or path[0] not in fields:
        return fields | {".".join(path): value}
    return fields | {path[0]: _with(fields[path[0]], path[1:], value)}


def _parent_of(fields: Fields, dotted_name: str) -> tuple[Any, str]:
    """The object that holds a nested field, and the field's key in it."""
    *path, key = dotted_name.split(".")
    return _at(fields, tuple(path)), key


def drop_unset(fields: Fields, names: Sequence[str]) -> None:
    """Set to None those of `names` that a Protobuf producer did not send.

    Their defaults are no label, id or weight of an event that waits for its label.
    """
    if not isinstance(fields, TypedFields):
        return
    for name in names:
        parent, key = _parent_of(fields, name)
        if isinstance(parent, TypedFields) and key in parent.unset:
            parent[key] = None


def drop_outranked_defaults(fields: Fields, renamed: Renamed, derived: Fields) -> None:
    """Where a producer has set one name of a renamed column, set to None the defaults under its other names.

    Avro and Protobuf do not tell a default from the same value that was set. A `derived` value counts as set.
    """
    if not (renamed and isinstance(fields, TypedFields)):
        return
    for names in renamed:
        defaults: list[tuple[Fields, str]] = []
        is_set = any(derived.get(name) is not None for name in names)
        for name in names:
            parent, key = _parent_of(fields, name)
            if name in derived or not isinstance(parent, dict) or parent.get(key) is None:
                continue
            if isinstance(parent, TypedFields) and parent[key] == parent.defaults.get(key):
                defaults.append((parent, key))
            else:
                is_set = True
        if is_set:
            for parent, key in defaults:
                parent[key] = None
    candidates = fields.get(CANDIDATES)
    if isinstance(candidates, list):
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
        saved: Derivations = (),
    ) -> None:
        """Compile the conditions, the `saved` derivations and those that `settings` add. A contradiction is refused.

        `late` says that labels come in records of their own, so that an event's is not derived.
        """
        self._id = id_column
        self._renamed = renamed
        self._must_be_sent = must_be_sent
        self._root_name = settings.root
        self._root = tuple(settings.root.split(".")) if settings.root else ()
        self.prefix = f"{settings.root}." if settings.root else ""
        self._is_event = _condition("--where", settings.where)
        self._is_label = _condition("--labels-where", settings.labels_where)

        derivations = combined(saved, declared(settings.derive, settings.root))
        formulas = [
            Formula(derivation, renamed, bool(settings.root)) if derivation in saved else FlagFormula(derivation)
            for derivation in derivations
        ]
        of_late_labels = {derivation.name for derivation in derivations if derivation.of_late_labels}
        if late and label:
            of_late_labels.add(label)
        self._of_events = [formula for formula in formulas if formula.derivation.name not in of_late_labels]
        label_needs = sources_of([id_column, label], derivations)  # another column's may well fail on a label
        self._of_labels = [formula for formula in formulas if formula.derivation.name in label_needs]
        self.derived_names = {name for formula in self._of_events for name in formula.names}

        # The renamed columns that a saved derivation reads, under all their names.
        saved_sources = {source for derivation in saved for source in derivation.sources}
        self.renamed_sources = [names for names in renamed if saved_sources.intersection(names)]

        read: set[str] = set()
        for expression in filter(None, [self._is_event, self._is_label, *formulas]):
            read.update(".".join(path) for path in expression.paths)
        # The fields that are no unknown keys, even if they are no columns.
        self.used = frozenset(read).union(
            (name.removeprefix(self.prefix) for name in read), (derivation.name for derivation in derivations)
        )
        # The fields that `shape_columns` needs: each name in the whole record, and in its root.
        self.paths: list[str] = []
        for name in sorted({*read, id_column} if id_column else read):
            self.paths += dict.fromkeys([name, self.prefix + name])

    def shape(
        self, record: Fields, attributes: Fields, events: bool, labels: bool, whole: frozenset[str]
    ) -> tuple[Kind, Fields]:
        """What one record is, and its flat fields with the derived ones. Raises `ValueError` with the reason.

        `attributes` are a binary CloudEvent's, and `events` and `labels` say what the record's topic holds. An object
        that `whole` names is not flattened.
        """
        record, root, envelope = self._opened(record, attributes)
        places = record, root, envelope
        if labels and (not self._is_label or _evaluate(self._is_label, *places)):
            kind = Kind.LABEL
            if root is _NO_FIELD:
                root = record
        elif events and (not self._is_event or _evaluate(self._is_event, *places)):
            kind = Kind.EVENT
        else:
            return Kind.SKIPPED, {}
        if root is None:  # a deleted row
            return Kind.SKIPPED, {}
        if root is _NO_FIELD and DATA_BASE64 in record:
            raise ValueError(f"its {DATA_BASE64} is not a JSON object in Base64")
        if not isinstance(root, dict):
            raise ValueError(f"it has no object at --root {self._root_name!r}")

        if kind is Kind.EVENT:
            drop_unset(root, self._must_be_sent)
        derived = self._derived(kind, root, places, whole)
        drop_outranked_defaults(root, self._renamed, derived)
        fields = flatten(root | derived, whole)
        if self._id and fields.get(self._id) is None and self._id not in derived:
            fields[self._id] = _look_up(tuple(self._id.split(".")), record)
        return kind, fields

    def _opened(self, record: Fields, attributes: Fields) -> tuple[Fields, Any, Fields]:
        """The record without Kafka Connect's wrapper, its root, and a binary CloudEvent in its structured form."""
        cloudevent = attributes
        if attributes and record:
            cloudevent = attributes | {"data": record}
        if attributes and self._root[:1] == ("data",) and "data" not in record:
            record = cloudevent
        payload = unwrapped(record)
        if payload is not record:
            record = {"payload": payload} | payload
        root = _at(record, self._root)
        if isinstance(root, str) and root.lstrip().startswith("{"):  # as an outbox table holds it
            root = parse_object(root.encode(errors="replace"))
            record = _with(record, self._root, root)
        return record, root, cloudevent

    def _derived(self, kind: Kind, root: Fields, places: tuple[Any, ...], whole: frozenset[str]) -> Fields:
        """A record's derived columns, from the fields in `places`.

        For a request to choose, also its candidates, each with the columns that rest on its own fields. They get the
        values that a row of the request's fields and the candidate's would.
        """
        formulas = self._of_events if kind is Kind.EVENT else self._of_labels
        drop_outranked_defaults(root, self.renamed_sources, {})
        candidates = _flat_candidates(root, whole) if formulas and kind is Kind.EVENT else []
        derived: Fields = {}
        for formula in formulas:
            if candidates:
                self._derive_for_candidates(formula, candidates, (derived, *places))
            value = _evaluate(formula, derived, *places)
            for name in formula.names:
                derived[name] = value
        if candidates:
            derived[CANDIDATES] = candidates
        return derived

    def _derive_for_candidates(self, formula: _AnyFormula, candidates: list[Fields], places: tuple[Any, ...]) -> None:
        """Add the column of `formula` to each candidate that has a field which it reads. `places` are the request's."""
        names = [".".join(path).removeprefix(self.prefix) for path in formula.paths]
        of_request = [_look_up(path, *places) for path in formula.paths]
        for candidate in candidates:
            if not candidate.keys().isdisjoint(names):
                value = formula(list(map(candidate.get, names, of_request)))
                candidate.update(dict.fromkeys(formula.names, value))

    def shape_columns(self, fields: Scanned, count: int, labels: bool) -> tuple[Array, Array, dict[str, Coded]]:
        """Tell the events among `count` records that were read as columns, and compute their derived columns.

        `fields` have the values at `paths`, and `labels` says whether the topic holds labels too. Returns which records
        are events and which are skipped, bool [count] each, and the derived columns. A record that is neither, such as
        a label or one on which an expression fails, is left to be read by itself.
        """
        batch = _Batch(fields, count, self.prefix)
        are_labels = batch.holds(self._is_label) if labels else np.zeros(count, bool)
        are_events = batch.holds(self._is_event)
        skipped = ~(are_labels | are_events | batch.failed)
        for formula in self._of_events:
            batch.derived.update(dict.fromkeys(formula.names, batch.evaluate(formula)))
        if self._id and self._id not in batch.derived and self.prefix:
            in_root, _ = fields[self.prefix + self._id]
            in_envelope, _ = fields[self._id]
            batch.derived[self._id] = _either(_marks(in_root, lambda value: value is not None), in_root, in_envelope)
        return are_events & ~(are_labels | batch.failed), skipped, batch.derived


class _Batch:
    """Evaluates expressions on the columns of `count` records, and notes the records on which any has failed."""

    def __init__(self, fields: Scanned, count: int, root_prefix: str) -> None:
        self._fields = fields
        self._count = count
        self._root_prefix = root_prefix
        self.derived: dict[str, Coded] = {}
        self.failed = np.zeros(count, bool)

    def holds(self, condition: "Expression | None") -> Array:
        """Where `condition` is true: bool [count]. Without one, everywhere."""
        return _marks(self.evaluate(condition), bool) if condition else np.ones(self._count, bool)

    def evaluate(self, expression: "Expression | _AnyFormula") -> Coded:
        """Each record's result, computed once for each distinct set of arguments. Where it fails, None."""
        arguments = [self._column(".".join(path)) for path in expression.paths]
        codes = np.zeros(self._count, np.int64)  # equal for the records whose arguments so far are equal
        first_rows = np.zeros(min(self._count, 1), int)  # of each code
        for column in arguments:
            pairs = codes * len(column.values) + column.codes
            _, first_rows, codes = np.unique(pairs, return_index=True, return_inverse=True)
        results = []
        failed_codes = []
        for code, row in enumerate(first_rows.tolist()):
            try:
                results.append(expression([column[row] for column in arguments]))
            except ValueError:
                failed_codes.append(code)
                results.append(None)
        self.failed |= np.isin(codes, failed_codes)
        return Coded(results, codes)

    def _column(self, name: str) -> Coded:
        """What a name in an expression stands for: a derived column, else a field of the record, else of its root."""
        if name in self.derived:
            return self.derived[name]
        in_record, kinds = self._fields[name]
        in_root, _ = self._fields[self._root_prefix + name]
        return _either(kinds != ABSENT, in_record, in_root)


def _flat_candidates(root: Fields, whole: frozenset[str]) -> list[Fields]:
    """Flat copies of a request's candidates. There are none if the record is no well-formed request."""
    candidates = root.get(CANDIDATES)
    if CANDIDATES in whole or not isinstance(candidates, list):
        return []
    if not all(isinstance(candidate, dict) for candidate in candidates):
        return []
    return [dict(flatten(candidate, whole)) for candidate in candidates]


def _marks(column: Coded, test: Callable[[Any], bool]) -> Array:
    """Which rows' values pass `test`: bool [n]."""
    return np.array([*map(test, column.values)], bool)[column.codes]


def _either(use_first: Array, first: Coded, second: Coded) -> Coded:
    """Row by row, the value of `first` where `use_first` is true, and else that of `second`."""
    codes = np.where(use_first, first.codes, len(first.values) + second.codes)
    return Coded([*first.values, *second.values], codes)
