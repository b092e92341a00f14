"""--value: what each candidate of a request is worth, by a SQL expression of its prediction and its fields."""

import math
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.data.schema import Schema
from ...model.data.values import shown
from .choice_requests import ChoiceRequest

_PREDICTION = "prediction"  # its name in the expression


class Value:
    def __init__(self, sql: str | None, schema: Schema, flag: str = "--value") -> None:
        """Without `sql` a candidate is worth its prediction. Errors name `flag`."""
        self._flag = flag
        self._expression = None
        self.names: list[str] = []  # of the expression's arguments, in their order
        if sql is not None and sql.strip() != _PREDICTION:
            from ...model.data.expressions import Expression  # sqlglot is a slow import

            self._expression = Expression(flag, sql)
            self.names = [schema.present_name(".".join(path)) for path in self._expression.paths]

    def __call__(self, request: ChoiceRequest, predictions: Array) -> Array:
        """The values, shaped as `predictions`: [cases, candidates]. Raises `ValueError` with the reason."""
        expression = self._expression
        if expression is None:
            return predictions
        columns = {name: request.values(name) for name in self.names}
        values = np.empty(predictions.shape)
        for case, predicted in enumerate(predictions.tolist()):
            columns[_PREDICTION] = predicted
            argument_columns = [columns[name] for name in self.names]
            for candidate, index in enumerate(request.indices):
                arguments = [column[candidate] for column in argument_columns]
                try:
                    value = expression(arguments)
                except ValueError as error:
                    raise ValueError(f"candidate {index}: {error}") from None
                if not (isinstance(value, int | float) and math.isfinite(value)):
                    raise ValueError(f"candidate {index}: {self._why_no_number(arguments, value)}")
                values[case, candidate] = value
        return values

    def _why_no_number(self, arguments: list[Any], value: Any) -> str:
        """The reason to give when the expression made `value`, which is no number, of these arguments."""
        missing = [name for name, argument in zip(self.names, arguments, strict=True) if argument is None]
        cause = f"field {missing[0]!r} is missing" if missing else f"it gives {shown(value)}"
        return f"{self._flag} is not a number, as {cause}"
