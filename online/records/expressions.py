"""SQL expressions over one record's fields. sqlglot parses them and SQLite runs them.

SQLite types each value by itself, so a result never depends on the other records of a batch.
"""

import json
import re
import sqlite3
from collections.abc import Callable
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from ...model.errors import DeepGBMError
from .sql_functions import FUNCTIONS

Path = tuple[str, ...]
_ARITHMETIC = exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.Pow, exp.Abs, exp.Round, exp.Ln
_ARITHMETIC += exp.Floor, exp.Ceil, exp.Sqrt, exp.Exp, exp.Log, exp.Sign
_COMPARISONS = exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.In, exp.Between, exp.NullSafeEQ, exp.NullSafeNEQ
_COMPARISONS += exp.Is, exp.Nullif, exp.Greatest, exp.Least
_RENAMED = {exp.TimeToUnix: "epoch", exp.Mod: "remainder", exp.IntDiv: "quotient", exp.Round: "rounded"}
_NOT_OF_ONE_RECORD = exp.Query, exp.AggFunc, exp.Window, exp.Star, exp.Placeholder, exp.Parameter, exp.Alias
_NOT_REPEATABLE = {"random", "randomblob", "current_date", "current_time", "current_timestamp"}
_TIME_CALL = r"(?i)\b(?:date|time|datetime|julianday|unixepoch|strftime|timediff)\("
_READS_THE_CLOCK = re.compile(_TIME_CALL + r"(\)|[^)]*'(now|localtime|utc)')|strftime\('[^']*'\)")
_BOUND_AS_IT_IS = {str, float, bool, type(None)}
_MOST_PARTS = 20_000


class Expression:
    def __init__(self, flag: str, sql: str, is_condition: bool = False) -> None:
        """Raises `DeepGBMError` for one that can never work."""
        self._flag, self._cause = flag, ""
        self.paths: list[Path] = []
        self._parameters: list[tuple[int, Callable[[Any], Any]]] = []  # a place in `paths`, and how it is bound
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute("PRAGMA case_sensitive_like = ON")
        self._database.set_authorizer(lambda _, __, name, *___: sqlite3.SQLITE_DENY * (name in _NOT_REPEATABLE))
        for name, function in FUNCTIONS.items():
            for count in _argument_counts(name):
                self._database.create_function(name, count, self._remembering(function), deterministic=True)
        try:
            [tree] = sqlglot.parse(sql, read="duckdb")
            if not isinstance(tree, exp.Condition) or tree.find(*_NOT_OF_ONE_RECORD):
                raise ValueError("it must be an expression of one record's fields")
            self.is_field = isinstance(tree, exp.Column) and not is_condition
            tree = exp.Not(this=exp.Not(this=exp.paren(tree))) if is_condition else exp.paren(tree)
            self._query = "SELECT " + self._translated(tree).sql("sqlite", unsupported_level=ErrorLevel.RAISE)
            if _READS_THE_CLOCK.search(self._query):
                raise ValueError("it depends on this machine's clock, and a replay must decide the same")
            for number in re.findall(r"\?(\d+)", " ".join(re.findall(_TIME_CALL + "[^)]*", self._query))):
                self._parameters[int(number) - 1] = self._parameters[int(number) - 1][0], _no_clock
            self._run = self._database.cursor().execute
            self._run("EXPLAIN " + self._query, [None] * len(self._parameters))
        except (SqlglotError, ValueError, sqlite3.Error, RecursionError) as error:
            raise DeepGBMError(f"{flag}: cannot use {sql!r}: {str(error).splitlines()[0]}") from None

    def __call__(self, arguments: list[Any]) -> Any:
        """`arguments` are the values at `paths`. Raises `ValueError` with the reason."""
        if self.is_field:
            return arguments[0]
        try:
            result = self._run(self._query, [bind(arguments[place]) for place, bind in self._parameters]).fetchone()[0]
        except (sqlite3.Error, UnicodeError) as error:
            cause, self._cause = self._cause, ""
            raise ValueError(f"{self._flag} fails: {f'a value {cause}' if cause else error}") from None
        return result.hex() if isinstance(result, bytes) else result

    def _remembering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """SQLite says only that a function raised."""

        def call(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except ValueError as error:
                self._cause = str(error)
                raise

        return call

    def _translated(self, tree: Any) -> Any:
        """Innermost first. A value is read as what it meets: SQLite would put the text '3.5' above every number."""
        for dot in list(tree.find_all(exp.Dot, bfs=False))[::-1]:  # a column has at most four parts
            if isinstance(dot.this, exp.Column):
                dot.this.meta["deeper"] = (*dot.this.meta.get("deeper", ()), dot.name)
                dot.replace(dot.this)
        nodes = list(tree.dfs())
        readings = {id(node): _reading(node) for node in nodes}
        for node in [node for node in nodes if isinstance(node, exp.Column)]:
            if (path := (*(part.name for part in node.parts), *node.meta.get("deeper", ()))) not in self.paths:
                self.paths.append(path)
            if (parameter := (self.paths.index(path), _binding(node))) not in self._parameters:
                self._parameters.append(parameter)
            node.meta["parameter"] = f"?{self._parameters.index(parameter) + 1}"
        for node in reversed(nodes):
            _read_alike([own for own in _compared(node) if not isinstance(own, exp.Null)])
            if reading := readings[id(node)]:
                node.replace(call := _call(reading))
                call.append("expressions", node)
                call.meta["is_read"] = True
            if (made := _as_in_duckdb(node)) is not node:
                node.replace(made)
        return tree


def _argument_counts(function: str) -> tuple[int, ...]:
    return {"as_the_others": (-1,), "remainder": (2,), "quotient": (2,), "rounded": (1, 2)}.get(function, (1,))


def _call(function: str, *arguments: Any) -> Any:
    return exp.Anonymous(this=function, expressions=list(arguments))


def _as_in_duckdb(node: Any) -> Any:
    if isinstance(node, exp.Column):
        return exp.var(node.meta["parameter"])
    if type(node) in _RENAMED:
        return _call(_RENAMED[type(node)], *node.iter_expressions())
    if isinstance(node, exp.Length) and isinstance(node.this, exp.Var):  # bound as its length
        return node.this
    if isinstance(node, exp.Boolean) and _type_wanted(node) == "as_text":
        return exp.Literal.string(str(node.this).lower())
    if not isinstance(node, exp.Cast):
        return node
    if isinstance(node, exp.TryCast):
        raise ValueError("TRY_CAST is not supported")
    if node.to.is_type(*exp.DataType.TEMPORAL_TYPES):
        raise ValueError("compare times as epoch(a) < epoch(b)")
    if node.to.is_type(*exp.DataType.INTEGER_TYPES):
        return _call("nearest_integer", node.this)
    if node.to.is_type("decimal"):
        _, scale, *_ = *(own.name for own in node.to.expressions), *(("0",) if node.to.expressions else ("18", "3"))
        return _call("rounded", node.this, exp.Literal.number(scale))
    return node


def _type_of(node: Any) -> str | None:
    """The function that reads a value as the type of `node`, if that type is the same for every record."""
    node = node.unnest()
    if isinstance(node, exp.Cast):
        is_number = node.to.is_type(*exp.DataType.NUMERIC_TYPES)
        return "as_flag" if node.to.is_type("boolean") else "as_number" if is_number else "as_text"
    if isinstance(node, exp.Boolean | exp.Predicate | exp.Connector | exp.Not):
        return "as_flag"
    if node.is_number or isinstance(node, (*_ARITHMETIC, exp.Length, exp.TimeToUnix)):
        return "as_number"
    return "as_text" if node.is_string or isinstance(node, exp.DPipe | exp.Lower | exp.Upper) else None


def _compared(node: Any) -> list[Any]:
    if isinstance(node, exp.Case) and node.this:
        return [node.this, *(branch.this for branch in node.args["ifs"])]
    return list(node.iter_expressions()) if isinstance(node, _COMPARISONS) else []


def _compared_with(node: Any) -> list[Any]:
    parent = node.parent
    operands = _compared(parent.parent if isinstance(parent, exp.If) else parent)
    return [own for own in operands if own is not node] if any(own is node for own in operands) else []


def _type_wanted(node: Any) -> str | None:
    parent = node.parent
    if others := _compared_with(node):
        types = set(map(_type_of, others)) | {_type_of(node)}
        return next((own for own in ("as_number", "as_flag", "as_text") if own in types), None)
    if isinstance(parent, exp.Cast) and node.arg_key == "this":
        return _type_of(parent)
    if isinstance(parent, exp.Connector | exp.Not) or (isinstance(parent, exp.If) and node.arg_key == "this"):
        return "as_flag"
    return "as_number" if isinstance(parent, _ARITHMETIC) else "as_text" if isinstance(parent, exp.DPipe) else None


def _reading(node: Any) -> str | None:
    """The function that the value of `node` must pass through."""
    if isinstance(node, exp.Null | exp.Boolean) or (wanted := _type_wanted(node)) == _type_of(node):
        return None
    if isinstance(node.parent, exp.DPipe):  # a text's spaces stay
        return None
    return wanted


def _read_alike(operands: list[Any]) -> None:
    """Where no operand's type is known beforehand, each record's own values decide."""
    if len(operands) < 2 or any(_type_of(own) or own.meta.get("is_read") for own in operands):
        return
    if len(operands) * sum(1 for own in operands for _ in own.dfs()) > _MOST_PARTS:
        raise ValueError("it compares too many fields at once")
    copies = [own.copy() for own in operands]
    for operand in operands:
        operand.replace(_call("as_the_others", operand.copy(), *(own.copy() for own in copies)))


def _binding(column: Any) -> Callable[[Any], Any]:
    """SQLite has no lists and no booleans, so what depends on them is settled before it sees the value."""
    if isinstance(column.parent, exp.Length):
        return _length
    while isinstance(column.parent, exp.Paren | exp.Coalesce):
        column = column.parent
    is_text = _type_wanted(column) == "as_text" and not any(own.name in ("0", "1") for own in _compared_with(column))
    return _spelled if is_text or isinstance(column.parent, exp.Lower | exp.Upper | exp.Like | exp.ILike) else _bindable


def _bindable(value: Any) -> Any:
    if type(value) in _BOUND_AS_IT_IS:
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)
    return json.dumps(value)


def _no_clock(value: Any) -> Any:
    """SQLite would take the text 'now' for this machine's time."""
    return None if isinstance(value, str) and value.strip().lower() == "now" else _bindable(value)


def _spelled(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else _bindable(value)


def _length(value: Any) -> int | None:
    return None if value is None else len(value if isinstance(value, str | list | dict) else str(_spelled(value)))
