"""SQL expressions over one record's fields. sqlglot parses them and SQLite runs them.

SQLite types each value by itself, so a result never depends on the other records of a batch.
"""

import json
import sqlite3
from collections.abc import Callable
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from ..model.data import values
from ..model.errors import DeepGBMError

Path = tuple[str, ...]
_ARITHMETIC = exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.Pow, exp.Abs, exp.Round, exp.Ln
_COMPARISONS = exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE, exp.In, exp.Between, exp.NullSafeEQ, exp.NullSafeNEQ
_NOT_OF_ONE_RECORD = exp.Query, exp.AggFunc, exp.Window, exp.Star, exp.Placeholder, exp.Parameter, exp.Alias
_NOT_REPEATABLE = {"random", "randomblob", "current_date", "current_time", "current_timestamp"}
_BOUND_AS_IT_IS = {str, float, bool, type(None)}


def _number(value: Any) -> float | None:
    if not isinstance(value, str):
        return value
    return int(value) if value.strip().removeprefix("-").isdecimal() and len(value) < 19 else values.number(value)


def _flag(value: Any) -> float | None:
    if (flag := values.binary_word(value)) is None and not values.is_missing(value):
        raise ValueError(f"is not true or false: {values.shown(value)}")
    return flag


_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "as_number": _number,
    "as_text": lambda value: None if value is None else values.exact_spelling(value),
    "as_flag": _flag,
    "epoch": values.epoch_seconds,
}


class Expression:
    def __init__(self, flag: str, sql: str, is_condition: bool = False) -> None:
        """Raises `DeepGBMError` for one that can never work."""
        self._flag, self._cause, self.paths = flag, "", []
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute("PRAGMA case_sensitive_like = ON")
        self._database.set_authorizer(lambda _, __, name, *___: sqlite3.SQLITE_DENY * (name in _NOT_REPEATABLE))
        for name, function in _FUNCTIONS.items():
            self._database.create_function(name, 1, self._remembering(function), deterministic=True)
        try:
            [tree] = sqlglot.parse(sql, read="duckdb")
            if not isinstance(tree, exp.Condition) or tree.find(*_NOT_OF_ONE_RECORD):
                raise ValueError("it must be an expression of one record's fields")
            self.is_field = isinstance(tree, exp.Column) and not is_condition
            tree = self._bound(exp.Not(this=exp.Not(this=exp.paren(tree))) if is_condition else exp.paren(tree))
            self._query = "SELECT " + tree.sql("sqlite", unsupported_level=ErrorLevel.RAISE)
            self._run = self._database.cursor().execute
            self._run("EXPLAIN " + self._query, [None] * len(self.paths))
        except (SqlglotError, ValueError, sqlite3.Error, RecursionError) as error:
            raise DeepGBMError(f"{flag}: cannot use {sql!r}: {str(error).splitlines()[0]}") from None

    def __call__(self, arguments: list[Any]) -> Any:
        """`arguments` are the values at `paths`. Raises `ValueError` with the reason."""
        if self.is_field:
            return arguments[0]
        try:
            bound = [value if type(value) in _BOUND_AS_IT_IS else _bindable(value) for value in arguments]
            result = self._run(self._query, bound).fetchone()[0]
        except (sqlite3.Error, UnicodeError) as error:
            cause, self._cause = self._cause, ""
            raise ValueError(f"{self._flag} fails: {f'a value {cause}' if cause else error}") from None
        return result.hex() if isinstance(result, bytes) else result

    def _remembering(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """SQLite says only that a function raised."""

        def call(value: Any) -> Any:
            try:
                return function(value)
            except ValueError as error:
                self._cause = str(error)
                raise

        return call

    def _bound(self, tree: Any) -> Any:
        """Fields become parameters, read as what they meet: SQLite would put the text '3.5' above every number."""
        for node in list(tree.find_all(exp.TimeToUnix, bfs=False))[::-1]:
            node.replace(exp.Anonymous(this="epoch", expressions=[node.this]))
        for node in list(tree.find_all(exp.Cast)):
            if node.to.is_type(*exp.DataType.TEMPORAL_TYPES):
                raise ValueError("compare times as epoch(a) < epoch(b)")
            kind = "as_flag" if node.to.is_type("boolean") else "as_text"
            kind = "as_number" if node.to.is_type(*exp.DataType.NUMERIC_TYPES) else kind
            if isinstance(node, exp.TryCast):
                raise ValueError("TRY_CAST is not supported")
            node.set("this", exp.Anonymous(this=kind, expressions=[node.this]))
        for node in list(tree.find_all(exp.Column)):
            if (path := tuple(part.name for part in node.parts)) not in self.paths:
                self.paths.append(path)
            parameter, kind = exp.var(f"?{self.paths.index(path) + 1}"), _meets(node)
            node.replace(exp.Anonymous(this=kind, expressions=[parameter]) if kind else parameter)
        return tree


def _meets(node: Any) -> str | None:
    while isinstance(parent := node.parent, exp.Paren):
        node = parent
    if isinstance(parent, _ARITHMETIC):
        return "as_number"
    if isinstance(parent, exp.And | exp.Or | exp.Not) or (isinstance(parent, exp.If) and node.arg_key == "this"):
        return "as_flag"
    for other in parent.iter_expressions() if isinstance(parent, (*_COMPARISONS, exp.Is)) else ():
        if isinstance(other, exp.Boolean):
            return "as_flag"
        if other.is_number or isinstance(other, _ARITHMETIC):
            return "as_number"
        if other.is_string:
            return "as_text"
    return None


def _bindable(value: Any) -> Any:
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)
    return json.dumps(value)
