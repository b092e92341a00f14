"""Columns that are computed from other fields, by --derive NAME=SQL.

A `Derivation` is the declaration, which a model saves in its schema. A `Formula` computes one, for a table's row and
for an event alike. Derivations apply in order, so each sees the columns of those before it.

sqlglot is loaded only once there is something to compute.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import DeepGBMError

if TYPE_CHECKING:
    from .expressions import Expression, Path

Renamed = Sequence[tuple[str, ...]]  # for each renamed column, all its names, from the present one back
_DECLARATION = re.compile(r"(?s)[^=]*[^=<>!\s]\s*=.+")
_WHOLE_DECIMAL = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_TRUTH = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_MAX_EXACT_FLOAT = 2**53  # up to here, a float holds every whole number


class Derivation(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    sql: str
    sources: tuple[str, ...] = ()  # the fields that the SQL reads, named as columns are: without the root
    root: str | None = None  # the --root that it was written for, with which a name in the SQL may begin
    of_late_labels: bool = False  # it is the label of a label's own record, and says nothing of an event or a row

    def __str__(self) -> str:
        return f"{self.name}={self.sql}"


Derivations = tuple[Derivation, ...]


def checked_declarations(given: object) -> object:
    """Validate the setting `derive`: one NAME=SQL, or a list of them. An empty text declares nothing."""
    declarations = [given] if isinstance(given, str) else given
    if not isinstance(declarations, list | tuple):
        return given  # pydantic names its type
    declarations = [text for text in declarations if text != ""]
    for text in declarations:
        if not _DECLARATION.fullmatch(str(text)):
            raise ValueError(f"{text!r} is not NAME=SQL")
    return declarations


def declared(declarations: Iterable[str], root: str | None = None, label: str | None = None) -> Derivations:
    """Parse each NAME=SQL. A `label` that reads no field, as `bought=1` does, can only be that of late labels."""
    derivations = []
    for text in declarations:
        name, _, sql = (part.strip() for part in text.partition("="))
        paths = _compiled(name, sql).paths
        sources = tuple(_without_root(".".join(path), root) for path in paths)
        is_constant_label = name == label and not sources
        derivations.append(Derivation(name=name, sql=sql, sources=sources, root=root, of_late_labels=is_constant_label))
    return tuple(derivations)


def with_late_label(derivations: Derivations, label: str | None) -> Derivations:
    """The derivations for labels that come in separate records. The one named `label` reads those, and not events."""
    marked = []
    for derivation in derivations:
        is_label = derivation.name == label
        marked.append(msgspec.structs.replace(derivation, of_late_labels=is_label))
    return tuple(marked)


def combined(saved: Derivations, given: Derivations) -> Derivations:
    """A model's `saved` derivations, and those of the `given` ones that add a column. A contradiction is refused.

    Added ones come first, so that they can mend a field that the saved ones read. From the first that repeats or reads
    a saved one, they come last.
    """
    refuse_contradictions(saved, given, "the model")
    saved_names = {derivation.name for derivation in saved}
    before: list[Derivation] = []
    after: list[Derivation] = []
    added = before
    for derivation in given:
        if saved_names.intersection((derivation.name, *derivation.sources)):
            added = after
        if derivation.name not in saved_names:
            added.append(derivation)
    return (*before, *saved, *after)


def refuse_contradictions(settled: Derivations, given: Derivations, settled_by: str) -> None:
    """Refuse a column that both derive, in different ways. Spaces and the case of SQL's words do not count."""
    for name in dict.fromkeys(derivation.name for derivation in given):
        old = [derivation for derivation in settled if derivation.name == name]
        new = [derivation for derivation in given if derivation.name == name]
        if old and old != new and list(map(_meaning, old)) != list(map(_meaning, new)):
            raise DeepGBMError(
                f"--derive {_listed(new)} contradicts {settled_by}, which was made with --derive {_listed(old)}. "
                f"Leave the setting out, or make {settled_by} again with it"
            )


def refuse_rooted_rereads(derivations: Derivations) -> None:
    """Refuse to save a derivation that reads `data.x` after `x` has been derived.

    That is the raw value in an envelope, but a table or a flat request has only one `x`.
    """
    derived: set[str] = set()
    for derivation in derivations:
        for path in _compiled(derivation.name, derivation.sql).paths:
            field = ".".join(path)
            column = _without_root(field, derivation.root)
            if column != field and column in derived:
                raise DeepGBMError(
                    f"--derive {derivation.name} reads {field!r} after {column!r} has been derived, and a table has "
                    f"only one of the two; put it before --derive {column}, or write {column} for the derived value"
                )
        derived.add(derivation.name)


def sources_of(names: Iterable[str | None], derivations: Derivations) -> set[str]:
    """`names`, and every field or derived column that goes into them."""
    needed = {name for name in names if name}
    for derivation in reversed(derivations):
        if derivation.name in needed:
            needed.update(derivation.sources)
    return needed


def derived_from(names: Collection[str], derivations: Derivations) -> list[str]:
    """The derived columns that rest on any of `names`, directly or through others."""
    found: list[str] = []
    for derivation in derivations:
        if any(source in names or source in found for source in derivation.sources):
            found.append(derivation.name)
    return found


class Formula:
    """Computes a derivation as a model does, whatever format its fields came in. For one thread at a time.

    Call it with the values at `paths`, and store the result under each of `names`.
    """

    def __init__(self, derivation: Derivation, renamed: Renamed = (), in_envelopes: bool = False) -> None:
        """Unless the records come `in_envelopes`, a name in the SQL loses the root that it was written with."""
        self.derivation = derivation
        self.names = _names_of(derivation.name, renamed)
        self._expression = _compiled(derivation.name, derivation.sql, numbers_in_text=True)
        self.paths: list[Path] = []
        self._spans: list[slice] = []  # for each source, where its names are among `paths`
        for path, source in zip(self._expression.paths, derivation.sources, strict=True):
            prefix = ".".join(path).removesuffix(source) if in_envelopes else ""
            self._spans.append(self._add_paths(prefix + name for name in _names_of(source, renamed)))
        self._ready_made = self._add_paths(self.names)

    def _add_paths(self, names: Iterable[str]) -> slice:
        """Append dotted names to `paths`, and say where they are."""
        start = len(self.paths)
        self.paths += [tuple(name.split(".")) for name in names]
        return slice(start, len(self.paths))

    def __call__(self, values: Sequence[Any]) -> Any:
        """The column's value. A record that has it, and none of its sources, keeps it. Raises `ValueError`."""
        arguments = [_first_value(values[span]) for span in self._spans]
        if arguments and arguments.count(None) == len(arguments):
            ready_made = _first_value(values[self._ready_made])
            if ready_made is not None:
                return ready_made
        if self._expression.is_field:
            return arguments[0]
        return self._expression(list(map(_in_one_form, arguments)))


class FlagFormula:
    """As `Formula`, for a derivation that is only a flag of this run: it reads names and values just as they come."""

    def __init__(self, derivation: Derivation) -> None:
        self.derivation = derivation
        self.names = (derivation.name,)
        self._expression = _compiled(derivation.name, derivation.sql)
        self.paths = self._expression.paths

    def __call__(self, values: list[Any]) -> Any:
        return self._expression(values)


def _in_one_form(value: Any) -> Any:
    """Undo what formats do to a value: 7.0 is 7, "7.0" is "7", "True" is true, and NaN or an empty text is NULL."""
    if isinstance(value, float):
        if value.is_integer() and abs(value) <= _MAX_EXACT_FLOAT:
            return int(value)
        return None if value != value else value
    if not isinstance(value, str):
        return value
    if whole := _WHOLE_DECIMAL.fullmatch(value):
        return whole[1]
    return _TRUTH.get(value, value) if value else None


def _first_value(values: Sequence[Any]) -> Any:
    """The first that is not None, NaN or the empty text. Else None."""
    for value in values:
        if value is not None and value != "" and value == value:
            return value
    return None


def _names_of(name: str, renamed: Renamed) -> tuple[str, ...]:
    """Every name under which the column `name` is read, from the present one back."""
    return next((names for names in renamed if name in names), (name,))


def _without_root(field: str, root: str | None) -> str:
    return field.removeprefix(f"{root}.") if root else field


def _compiled(name: str, sql: str, numbers_in_text: bool = False) -> "Expression":
    from .expressions import Expression  # sqlglot is a slow import

    return Expression(f"--derive {name}", sql, numbers_in_text=numbers_in_text)


def _meaning(derivation: Derivation) -> tuple[str, list[str]]:
    """What two spellings of one derivation have in common: the compiled query, and the fields that it reads."""
    expression = _compiled(derivation.name, derivation.sql)
    return expression.query, [".".join(path) for path in expression.paths]


def _listed(derivations: Iterable[Derivation]) -> str:
    return " and ".join(repr(str(derivation)) for derivation in derivations)
