"""The Python API. A small input is one dictionary, or 10 candidates; a large one a frame, or 1,000 candidates."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from deepgbm.online import OnlineModel, Predictor

from ..vowpal import Vowpal
from . import plain_lightgbm
from .cases import SIZES, Case, Timing

_SINGLE_ROWS = 1000
_FRAME_ROWS = 5000
_FRAMES = 4
CANDIDATES = 10, 1000
_REQUESTS = 50
_LONGEST_SECONDS = 2.0  # after which the remaining inputs are left out
PEERS = {
    "`Predictor.predict`": "LightGBM's `predict`",
    "`OnlineModel.learn`": "Vowpal Wabbit's `learn`",
    "`OnlineModel.choose`": "LightGBM's `predict` on the candidates",
}


def _seconds_a_call(call: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """The first input only loads the compiled loops."""
    call(inputs[0])
    began = time.process_time()
    calls = 0
    while calls < len(inputs) - 1 and time.process_time() - began < _LONGEST_SECONDS:
        calls += 1
        call(inputs[calls])
    return (time.process_time() - began) / calls


def _inputs(rows: pl.DataFrame) -> dict[str, list[Any]]:
    """Lists of one dictionary as JSON would give it, and frames."""
    as_sent = rows[:_SINGLE_ROWS].with_columns(pl.selectors.temporal().cast(pl.String))
    frames = rows[_SINGLE_ROWS:][: _FRAMES * _FRAME_ROWS].iter_slices(_FRAME_ROWS)
    return {"small": [[row] for row in as_sent.to_dicts()], "large": list(frames)}


def time_feature(case: Case) -> Iterator[Timing]:
    feature = case.feature
    predictor = Predictor(case.model)
    for size, inputs in _inputs(case.stream.drop("label")).items():
        asked: dict[str, Any] = {"explain": feature.explains, "quantiles": feature.quantiles}
        seconds = _seconds_a_call(lambda rows, asked=asked: predictor.predict(rows, **asked), inputs)
        yield Timing("`Predictor.predict`", size, seconds)
    model = OnlineModel(case.model, **({"quantiles": feature.quantiles} if feature.quantiles else {}))
    if feature.chooses:
        for size, candidates in zip(SIZES, CANDIDATES, strict=True):
            requests = case.requests(candidates, _REQUESTS)
            seconds = _seconds_a_call(lambda request: model.choose(request, holdout=feature.holdout), requests)
            yield Timing("`OnlineModel.choose`", size, seconds)
    if not feature.explains:
        for size, inputs in _inputs(case.stream).items():
            yield Timing("`OnlineModel.learn`", size, _seconds_a_call(model.learn, inputs))


def time_peers(plain: Case) -> Iterator[Timing]:
    offline = plain.table[: len(plain.table) // 5]
    booster = plain_lightgbm.train(offline)
    vowpal = Vowpal(offline, "label", True, "--sgd --power_t 0 -l 0.005")

    def predict(rows: Any) -> None:
        if isinstance(rows, list):
            booster.predict(np.array([list(fields.values()) for fields in rows], np.float32), num_threads=1)
        else:
            booster.predict(plain_lightgbm.as_numbers(rows), num_threads=1)

    def learn(rows: Any) -> None:
        for row in [list(fields.values()) for fields in rows] if isinstance(rows, list) else rows.iter_rows():
            vowpal.learn(vowpal.features(row), row[-1])

    unlabelled = plain.stream.drop("label")
    for size, inputs in _inputs(unlabelled).items():
        yield Timing(PEERS["`Predictor.predict`"], size, _seconds_a_call(predict, inputs))
    for size, inputs in _inputs(plain.stream).items():
        yield Timing(PEERS["`OnlineModel.learn`"], size, _seconds_a_call(learn, inputs))
    for size, candidates in zip(SIZES, CANDIDATES, strict=True):
        requests = [unlabelled[:candidates].to_dicts()] * _REQUESTS
        yield Timing(PEERS["`OnlineModel.choose`"], size, _seconds_a_call(predict, requests))
