"""--value: what a candidate is worth, by its prediction and its fields."""

import math

import numpy as np

from ...model.arrays import Array
from ...model.data.schema import Schema
from ...model.data.values import shown
from .choice_requests import ChoiceRequest

_PREDICTION = "prediction"


class Value:
    def __init__(self, sql: str | None, schema: Schema, flag: str = "--value") -> None:
        self._expression, self._flag = None, flag
        if sql is not None and sql.strip() != _PREDICTION:
            from .expressions import Expression  # sqlglot is a slow import

            self._expression = Expression(flag, sql)
        self.names = (
            [schema.present_name(".".join(path)) for path in self._expression.paths] if self._expression else []
        )

    def __call__(self, request: ChoiceRequest, predictions: Array) -> Array:
        """`predictions` are [cases, candidates], as the values are. Raises `ValueError` with the reason."""
        if not (expression := self._expression):
            return predictions
        names, found = self.names, np.empty(predictions.shape)
        columns = [request.values(name) for name in names]
        for case, predicted in enumerate(predictions.tolist()):
            given = [predicted if name == _PREDICTION else own for name, own in zip(names, columns, strict=True)]
            for place, index in enumerate(request.indices):
                try:
                    value = expression(arguments := [own[place] for own in given])
                except ValueError as error:
                    raise ValueError(f"candidate {index}: {error}") from None
                if not (isinstance(value, int | float) and math.isfinite(value)):
                    lacking = [name for name, own in zip(names, arguments, strict=True) if own is None]
                    why = f"field {lacking[0]!r} is missing" if lacking else f"it gives {shown(value)}"
                    raise ValueError(f"candidate {index}: {self._flag} is not a number, as {why}")
                found[case, place] = value
        return found
