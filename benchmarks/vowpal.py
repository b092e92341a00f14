"""Vowpal Wabbit as a peer: categories, 16 quantile buckets of each number, and standardised numbers."""

import bisect
import math
from collections.abc import Sequence
from operator import getitem
from typing import Any

import numpy as np
import polars as pl
from vowpalwabbit import pyvw

SETTINGS = (
    *("-l 0.1", "-l 0.5", "-l 2", "-l 8", "-l 0.1 -q cc -q cb -q bb"),
    *(f"--sgd --power_t 0 -l {rate}" for rate in (0.005, 0.02, 0.06, 0.2)),
)


class _Fragments(dict[Any, str]):
    """A column's values as VW text. A dictionary, so that a value seen before costs no Python call."""

    def __init__(self, index: int, column: pl.Series) -> None:
        self._index = index
        self._edges = None
        if column.dtype.is_numeric():
            present = column.cast(pl.Float64).drop_nulls().drop_nans().to_numpy()
            present = present if len(present) else np.zeros(1)
            self._edges = np.unique(np.quantile(present, np.arange(1, 16) / 16)).tolist()
            self._mean = float(present.mean())
            self._scale = float(present.std()) or 1.0

    def __missing__(self, value: Any) -> str:
        if self._edges is None:
            text = f" |c {self._index}={str(value).encode().hex()}"
        elif value is None or math.isnan(value):
            text = f" |b {self._index}=missing"
        else:
            standardised = min(5, max(-5, (value - self._mean) / self._scale))
            text = f" |b {self._index}={bisect.bisect(self._edges, value)} |n n{self._index}:{standardised:.3f}"
        if len(self) < 100_000:
            self[value] = text
        return text


class Vowpal:
    """It calls the C++ bindings directly, which is about twice as fast as the Python wrappers."""

    def __init__(self, offline: pl.DataFrame, label: str, binary: bool, setting: str) -> None:
        self.columns = [name for name, kind in offline.schema.items() if name != label and not kind.is_temporal()]
        self._fragments = [_Fragments(index, offline[name]) for index, name in enumerate(self.columns)]
        labels = offline[label].to_numpy()
        self._binary = binary
        self._mean, self._scale = (0.0, 1.0) if binary else (float(labels.mean()), float(labels.std()))
        loss = "--loss_function logistic --link logistic" if binary else ""
        self._vw: Any = pyvw.Workspace(f"--quiet -b 22 {loss} {setting}")
        self._calls: Any = pyvw.pylibvw.vw

    def features(self, row: Sequence[Any]) -> str:
        return "".join(map(getitem, self._fragments, row))

    def predict(self, features: str) -> float:
        return self._pass(features, self._calls.predict)

    def learn(self, features: str, label: float) -> float:
        """Returns the prediction from before the update."""
        text = ("1" if label else "-1") if self._binary else str((label - self._mean) / self._scale)
        return self._pass(text + features, self._calls.learn)

    def _pass(self, line: str, call: Any) -> float:
        [example] = self._vw._parse(line)
        call(self._vw, example)
        predicted = example.get_simplelabel_prediction()
        self._vw._finish_example(example)
        return predicted * self._scale + self._mean
