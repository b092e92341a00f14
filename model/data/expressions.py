"""SQL expressions over one record's fields, written as for DuckDB. sqlglot parses them and SQLite runs them.

SQLite types each value by itself, so a result never depends on the other records of a batch. But it converts no types:
it would put the text '3.5' above every number. So sqlglot's tree is rewritten first. Each field becomes a parameter,
and each value is wrapped in a reader from `sql_functions.py`, such as `as_number`, for the type that its place wants.
A type is named by its reader here.

Import this file only where an expression is used, as sqlglot is slow to load.
"""

import json
import re
import sqlite3
from collections.abc import Callable
from typing import Any, NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from ..errors import DeepGBMError
from .sql_functions import ARGUMENT_COUNTS, FUNCTIONS, coerced_by_spelling

Path = tuple[str, ...]  # of a field: ("data", "price") for data.price
_NUMBER = "as_number"
_FLAG = "as_flag"
_TEXT = "as_text"
_ARITHMETIC = (
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.Pow),
    *(exp.Abs, exp.Round, exp.Ln, exp.Floor, exp.Ceil, exp.Sqrt, exp.Exp, exp.Log, exp.Sign),
)
_COMPARISONS = (
    *(exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.In, exp.Between, exp.NullSafeEQ, exp.NullSafeNEQ),
    *(exp.Is, exp.Nullif, exp.Greatest, exp.Least),
)
_OUR_FUNCTIONS = {exp.TimeToUnix: "epoch", exp.Mod: "remainder", exp.IntDiv: "quotient", exp.Round: "rounded"}
_NOT_OF_ONE_RECORD = exp.Query, exp.AggFunc, exp.Window, exp.Star, exp.Placeholder, exp.Parameter, exp.Alias
_NOT_REPEATABLE = {"random", "randomblob", "current_date", "current_time", "current_timestamp"}
_TIME_CALL = r"(?i)\b(?:date|time|datetime|julianday|unixepoch|strftime|timediff)\("
_READS_THE_CLOCK = re.compile(_TIME_CALL + r"(\)|[^)]*'(now|localtime|utc)')|strftime\('[^']*'\)")
_BOUND_AS_IT_IS = {str, float, bool, type(None)}
_DEFAULT_DECIMAL_SCALE = "3"  # digits; DuckDB's bare DECIMAL is DECIMAL(18, 3)
_MAX_COPIED_NODES = 20_000  # `_read_alike` copies every operand for each operand, so nesting multiplies a tree's size


class _Parameter(NamedTuple):
    """A `?` in the query. A field has one for each way in which it is bound."""

    place: int  # of its field in `Expression.paths`
    bind: Callable[[Any], Any]  # from the field's value to what SQLite is given


class Expression:
    """One compiled expression. Call it with the values of the fields at `paths`, from one thread at a time."""

    def __init__(self, flag: str, sql: str, is_condition: bool = False, *, numbers_in_text: bool = False) -> None:
        """Raises `DeepGBMError`, naming `flag`, for an expression that can never work.

        A condition gives 1, 0 or None. With `numbers_in_text`, two fields that hold "10" and "9" compare as numbers.
        """
        self._flag = flag
        self._cause = ""  # why one of our functions has just raised
        self.paths: list[Path] = []
        self._parameters: list[_Parameter] = []
        functions = FUNCTIONS | {"coerced_by_type": coerced_by_spelling} if numbers_in_text else FUNCTIONS
        self._database = self._connect(functions)
        self._run = self._database.cursor().execute
        try:
            tree = _parsed(sql)
            self.is_field = isinstance(tree, exp.Column) and not is_condition  # it only copies a field
            tree = exp.paren(tree)
            if is_condition:
                tree = exp.Not(this=exp.Not(this=tree))
            self.query = "SELECT " + self._translated(tree).sql("sqlite", unsupported_level=ErrorLevel.RAISE)
            self._shut_out_the_clock()
            self._run("EXPLAIN " + self.query, [None] * len(self._parameters))
        except (SqlglotError, ValueError, sqlite3.Error, RecursionError) as error:
            raise DeepGBMError(f"{flag}: cannot use {sql!r}: {str(error).splitlines()[0]}") from None

    def __call__(self, arguments: list[Any]) -> Any:
        """The result for the values at `paths`. Raises `ValueError` with the reason."""
        if self.is_field:
            return arguments[0]
        try:
            bound = [bind(arguments[place]) for place, bind in self._parameters]
            result = self._run(self.query, bound).fetchone()[0]
        except (sqlite3.Error, UnicodeError) as error:
            reason = f"a value {self._cause}" if self._cause else error
            self._cause = ""
            raise ValueError(f"{self._flag} fails: {reason}") from None
        return result.hex() if isinstance(result, bytes) else result

    def _connect(self, functions: dict[str, Callable[..., Any]]) -> sqlite3.Connection:
        """An empty database that has our `functions`, and refuses those whose results cannot be repeated."""

        def authorize(_action: int, _table: str | None, function: str | None, *_: str | None) -> int:
            return sqlite3.SQLITE_DENY if function in _NOT_REPEATABLE else sqlite3.SQLITE_OK

        database = sqlite3.connect(":memory:", check_same_thread=False)
        database.execute("PRAGMA case_sensitive_like = ON")
        database.set_authorizer(authorize)
        for name, function in functions.items():
            for count in ARGUMENT_COUNTS.get(name, (1,)):
                database.create_function(name, count, self._noting_cause(function), deterministic=True)
        return database

    def _noting_cause(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, keeping the text of its error for our message. SQLite says only that a function raised."""

        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except ValueError as error:
                self._cause = str(error)
                raise

        return call

    def _shut_out_the_clock(self) -> None:
        """Refuse a query that reads the clock, and keep a field that holds 'now' from making it do so."""
        if _READS_THE_CLOCK.search(self.query):
            raise ValueError("it depends on this machine's clock, and a replay must decide the same")
        time_calls = " ".join(re.findall(_TIME_CALL + "[^)]*", self.query))
        for number in re.findall(r"\?(\d+)", time_calls):
            index = int(number) - 1
            self._parameters[index] = self._parameters[index]._replace(bind=_never_now)

    def _translated(self, tree: Any) -> Any:
        """Rewrite `tree` in place for SQLite, from its leaves up, and fill in `paths` and the parameters."""
        _fold_long_paths(tree)
        nodes = list(tree.dfs())
        readers = {id(node): _reader_needed(node) for node in nodes}  # while the tree is still as it was written
        for node in nodes:
            if isinstance(node, exp.Column):
                node.meta["parameter"] = self._parameter_for(node)
        for node in reversed(nodes):
            _read_alike([operand for operand in _operands_compared_by(node) if not isinstance(operand, exp.Null)])
            if reader := readers[id(node)]:
                call = _call(reader)
                node.replace(call)
                call.append("expressions", node)
                call.meta["is_read"] = True
            replacement = _as_in_duckdb(node)
            if replacement is not node:
                node.replace(replacement)
        return tree

    def _parameter_for(self, column: Any) -> str:
        """The placeholder, such as `?2`, that stands for a field in the query. It is registered if it is new."""
        path = (*(part.name for part in column.parts), *column.meta.get("deeper", ()))
        if path not in self.paths:
            self.paths.append(path)
        parameter = _Parameter(self.paths.index(path), _binding(column))
        if parameter not in self._parameters:
            self._parameters.append(parameter)
        return f"?{self._parameters.index(parameter) + 1}"


def _parsed(sql: str) -> Any:
    """The tree of a single expression. Raises `ValueError` for a query, an aggregate and the like."""
    [tree] = sqlglot.parse(sql, read="duckdb")
    if not isinstance(tree, exp.Condition) or tree.find(*_NOT_OF_ONE_RECORD):
        raise ValueError("it must be an expression of one record's fields")
    return tree


def _fold_long_paths(tree: Any) -> None:
    """Make each dotted name one node. sqlglot's column has up to four parts, so the rest go in its `deeper`."""
    for dot in reversed(list(tree.find_all(exp.Dot, bfs=False))):
        column = dot.this
        if isinstance(column, exp.Column):
            column.meta["deeper"] = (*column.meta.get("deeper", ()), dot.name)
            dot.replace(column)


def _call(function: str, *arguments: Any) -> Any:
    return exp.Anonymous(this=function, expressions=list(arguments))


def _as_in_duckdb(node: Any) -> Any:
    """The node that makes SQLite compute what DuckDB would for `node`. That is often `node` itself."""
    if isinstance(node, exp.Column):
        return exp.var(node.meta["parameter"])
    if type(node) in _OUR_FUNCTIONS:
        return _call(_OUR_FUNCTIONS[type(node)], *node.iter_expressions())
    if isinstance(node, exp.Length) and isinstance(node.this, exp.Var):  # the field is bound as its length
        return node.this
    if isinstance(node, exp.Boolean) and _type_wanted(node) == _TEXT:
        return exp.Literal.string(str(node.this).lower())
    if isinstance(node, exp.Cast):
        return _cast_as_in_duckdb(node)
    return node


def _cast_as_in_duckdb(cast: Any) -> Any:
    """DuckDB rounds when it casts to an integer or a decimal, and SQLite does not."""
    if isinstance(cast, exp.TryCast):
        raise ValueError("TRY_CAST is not supported")
    if cast.to.is_type(*exp.DataType.TEMPORAL_TYPES):
        raise ValueError("compare times as epoch(a) < epoch(b)")
    if cast.to.is_type(*exp.DataType.INTEGER_TYPES):
        return _call("nearest_integer", cast.this)
    if not cast.to.is_type("decimal"):
        return cast
    match [size.name for size in cast.to.expressions]:
        case [_, scale, *_]:
            pass
        case [_]:
            scale = "0"
        case _:
            scale = _DEFAULT_DECIMAL_SCALE
    return _call("rounded", cast.this, exp.Literal.number(scale))


def _type_of(node: Any) -> str | None:
    """The type that `node` has in every record, or None if that depends on the record, as a field's does."""
    node = node.unnest()
    if isinstance(node, exp.Cast):
        if node.to.is_type("boolean"):
            return _FLAG
        return _NUMBER if node.to.is_type(*exp.DataType.NUMERIC_TYPES) else _TEXT
    if isinstance(node, exp.Boolean | exp.Predicate | exp.Connector | exp.Not):
        return _FLAG
    if node.is_number or isinstance(node, (*_ARITHMETIC, exp.Length, exp.TimeToUnix)):
        return _NUMBER
    if node.is_string or isinstance(node, exp.DPipe | exp.Lower | exp.Upper):
        return _TEXT
    return None


def _operands_compared_by(node: Any) -> list[Any]:
    """The operands of a comparison, or the subject and the WHEN values of a CASE. Any other node has none."""
    if isinstance(node, exp.Case) and node.this:
        return [node.this, *(branch.this for branch in node.args["ifs"])]
    return list(node.iter_expressions()) if isinstance(node, _COMPARISONS) else []


def _compared_with(node: Any) -> list[Any]:
    """The other operands, if `node` is an operand of a comparison."""
    comparison = node.parent.parent if isinstance(node.parent, exp.If) else node.parent
    operands = _operands_compared_by(comparison)
    others = [operand for operand in operands if operand is not node]
    return others if len(others) < len(operands) else []


def _type_wanted(node: Any) -> str | None:
    """The type that the place of `node` calls for, if any. In a comparison, a number beats a flag, and that a text."""
    parent = node.parent
    if others := _compared_with(node):
        known = {_type_of(operand) for operand in (node, *others)}
        return next((kind for kind in (_NUMBER, _FLAG, _TEXT) if kind in known), None)
    if isinstance(parent, exp.Cast) and node.arg_key == "this":
        return _type_of(parent)
    is_condition_of_branch = isinstance(parent, exp.If) and node.arg_key == "this"
    if is_condition_of_branch or isinstance(parent, exp.Connector | exp.Not):
        return _FLAG
    if isinstance(parent, _ARITHMETIC):
        return _NUMBER
    if isinstance(parent, exp.DPipe):
        return _TEXT
    return None


def _reader_needed(node: Any) -> str | None:
    """The reader that the value of `node` must pass through, or None if it fits its place as it is."""
    if isinstance(node, exp.Null | exp.Boolean):
        return None
    if isinstance(node.parent, exp.DPipe):  # `as_text` would trim the texts that are joined
        return None
    wanted = _type_wanted(node)
    return None if wanted == _type_of(node) else wanted


def _read_alike(operands: list[Any]) -> None:
    """Wrap a comparison's operands in `coerced_by_type` if none has a known type, so that the values decide."""
    if len(operands) < 2 or any(_type_of(operand) or operand.meta.get("is_read") for operand in operands):
        return
    node_count = sum(len(list(operand.dfs())) for operand in operands)
    if len(operands) * node_count > _MAX_COPIED_NODES:
        raise ValueError("it compares too many fields at once")
    originals = [operand.copy() for operand in operands]
    for operand in operands:
        operand.replace(_call("coerced_by_type", operand.copy(), *(original.copy() for original in originals)))


def _binding(column: Any) -> Callable[[Any], Any]:
    """How to hand a field to SQLite. It has no lists and no booleans, so what depends on them is settled first."""
    if isinstance(column.parent, exp.Length):
        return _length
    node = column
    while isinstance(node.parent, exp.Paren | exp.Coalesce):
        node = node.parent
    if isinstance(node.parent, exp.Lower | exp.Upper | exp.Like | exp.ILike):
        return _spelled
    meets_digit = any(operand.name in ("0", "1") for operand in _compared_with(node))  # true equals '1'
    return _spelled if _type_wanted(node) == _TEXT and not meets_digit else _bindable


def _bindable(value: Any) -> Any:
    """`value` as SQLite can take it: an integer beyond 64 bits is text, and a list or an object is JSON."""
    if type(value) in _BOUND_AS_IT_IS:
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)
    return json.dumps(value)


def _never_now(value: Any) -> Any:
    """`value` as SQLite can take it, with 'now' as NULL: its time functions would take that for this machine's time."""
    if isinstance(value, str) and value.strip().lower() == "now":
        return None
    return _bindable(value)


def _spelled(value: Any) -> Any:
    """`value` as SQLite can take it, with a boolean as the word true or false."""
    return str(value).lower() if isinstance(value, bool) else _bindable(value)


def _length(value: Any) -> int | None:
    """The items of a list or an object, or the characters of any other value."""
    if value is None:
        return None
    if isinstance(value, str | list | dict):
        return len(value)
    return len(str(_spelled(value)))
