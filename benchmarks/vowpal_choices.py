"""Vowpal Wabbit as a chooser: greedy logistic regression, and its contextual bandits."""

import itertools
from typing import Any

import numpy as np
import polars as pl
from vowpalwabbit import pyvw

from deepgbm.model.arrays import Array
from examples.worlds import Row, World

_PAIRS = "-q ua -q na"
_TRIPLES = "-q ua -q na --cubic nna"
_GREEDY = "-l 0.1", "-l 0.5", "-l 2", "--sgd --power_t 0 -l 0.02", "--sgd --power_t 0 -l 0.06"
_BANDITS = "--epsilon 0.05", "--squarecb", "--regcbopt --cb_type mtr"


class _Texts:
    """The namespaces: u has the context's categories and buckets, n its numbers, a the candidate, and p the slot."""

    def __init__(self, world: World) -> None:
        log = pl.DataFrame(world.log)
        self._candidate = world.columns["candidate"]
        self._context = [name for name in world.requests[0] if name != "candidates"]
        numbers = {name: log[name].drop_nulls().to_numpy() for name, kind in log.schema.items() if kind.is_numeric()}
        self._scales = {name: (values.mean(), values.std() or 1.0) for name, values in numbers.items()}
        self._edges = {
            name: np.quantile(values, np.arange(1, 16) / 16)
            for name, values in numbers.items()
            if len(set(values)) > 16
        }

    def _names(self, row: Row, columns: list[str]) -> str:
        values = (self._edges[name].searchsorted(row[name]) if name in self._edges else row[name] for name in columns)
        return " ".join(f"{place}={str(value).encode().hex()}" for place, value in enumerate(values))

    def _numbers(self, row: Row, columns: list[str]) -> str:
        scaled = (
            (name, (row[name] - self._scales[name][0]) / self._scales[name][1])
            for name in columns
            if name in self._scales
        )
        return " ".join(f"n{name.encode().hex()}:{min(5, max(-5, value)):.3f}" for name, value in scaled)

    def context(self, row: Row) -> str:
        return f"|u {self._names(row, self._context)} |n {self._numbers(row, self._context)}"

    def candidate(self, row: Row) -> str:
        return f"|a {self._names(row, self._candidate)} {self._numbers(row, self._candidate)}"


def _greedy(world: World, setting: str) -> Array:
    model: Any = pyvw.Workspace(f"--quiet -b 22 --loss_function logistic --link logistic {setting}")
    texts = _Texts(world)
    known = {}

    def learn(rows: list[Row]) -> None:
        for row in rows:
            model.learn(
                f"{2 * row['label'] - 1} {texts.context(row)} {texts.candidate(row)} |p {row.get('position', 1)}"
            )

    def choose(first: int, requests: list[Row]) -> Array:
        values = []
        for request in requests:
            context = texts.context(request)
            for candidate in request["candidates"]:
                known[id(candidate)] = text = known.get(id(candidate)) or texts.candidate(candidate)
                values.append(model.predict(f"{context} {text} |p 1"))
        worths = 1 if world.worths is None else world.worths[first : first + len(requests)]
        return np.argsort(-np.reshape(values, (len(requests), -1)) * worths)[:, : world.top]

    learn(world.log)
    return world.play(choose, learn)


def _bandit(world: World, setting: str) -> Array:
    """Its cost is the gain, negated and scaled to the largest."""
    model: Any = pyvw.Workspace(f"--quiet -b 22 --cb_explore_adf {setting}")
    texts = _Texts(world)
    random = np.random.default_rng(world.seed)
    worths = np.ones(world.chances.shape) if world.worths is None else world.worths / np.quantile(world.worths, 0.99)
    candidates = list(map(texts.candidate, world.requests[0]["candidates"]))
    logged = 1 / len(np.unique(world.old_choices))
    taken = [(number, int(index), logged) for number, index in enumerate(world.old_choices[:, 0])]

    def learn(rows: list[Row]) -> None:
        for row, (number, index, propensity) in zip(rows, taken, strict=True):
            lines = candidates.copy()
            lines[index] = f"0:{-row['label'] * worths[number, index]}:{propensity} {lines[index]}"
            model.learn([f"shared {texts.context(row)}", *lines])
        taken.clear()

    def choose(first: int, requests: list[Row]) -> list[list[int]]:
        for number, request in enumerate(requests, first):
            shares = np.array(model.predict([f"shared {texts.context(request)}", *candidates]))
            index = int(random.choice(len(shares), p=shares / shares.sum()))
            taken.append((number, index, shares[index]))
        return [[index] for _, index, _ in taken]

    learn(world.log)
    return world.play(choose, learn)


def regrets(world: World) -> dict[str, float]:
    """By setting. The bandits choose one of a fixed list, and get the interactions that served the greedy ones best."""
    numbers = sum(isinstance(value, int | float) for value in world.requests[0].values())
    settings = itertools.product(_GREEDY, (_PAIRS, _TRIPLES)[: 1 + (numbers > 1)])
    found = {setting: world.regret(_greedy(world, setting)) for setting in map(" ".join, settings)}
    if world.top == 1:
        interactions = _TRIPLES if min(found, key=found.__getitem__).endswith(_TRIPLES) else _PAIRS
        found |= {setting: world.regret(_bandit(world, f"{setting} {interactions}")) for setting in _BANDITS}
    return found
