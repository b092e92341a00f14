"""Ranks candidates, and gives those a chance whose values are in doubt.

A candidate's value is raised by part of its doubt, as in UCB, and moved by some noise, as in Thompson sampling.
A request has a fixed number of such rankings, and its id picks one. So a propensity is an exact count.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

RANKINGS = 256
_OPTIMISM = 0.5  # these three are in standard deviations
_NOISE, _WIDE_NOISE = 0.1, 1.2
_WIDE_EVERY = 32  # rankings. Their choices find what the model is wrongly sure of
_NORMAL = np.array([NormalDist().inv_cdf((place + 0.5) / 256) for place in range(256)])


class Ranking(NamedTuple):
    """Each array has an entry for each slot."""

    places: Array  # among the candidates
    propensities: Array  # the chance of that candidate in that slot
    explored: Array  # by its value alone, it would not have been chosen


def rankings(values: Array, doubts: Array, keys: Array, salt: int, top: int, explore: float) -> Array:
    """[1 + RANKINGS, slots]. The first is by value alone. A candidate's noise follows its key, and not its place."""
    noises = np.full(RANKINGS, _NOISE)
    noises[_WIDE_EVERY // 2 :: _WIDE_EVERY] = _WIDE_NOISE
    given = values, doubts, keys, np.uint64(salt), _OPTIMISM, noises, _NORMAL
    return _rankings(*given, min(top, len(values)), int(explore * RANKINGS))


def drawn(rankings: Array, draw: int) -> Ranking:
    places = rankings[1 + draw % RANKINGS]
    return Ranking(
        places, (rankings[1:] == places).sum(axis=0) / RANKINGS, (places[:, None] != rankings[0]).all(axis=1)
    )


@compiled(nogil=True)
def _rankings(
    values: Array,
    doubts: Array,
    keys: Array,
    salt: np.uint64,
    optimism: float,
    noises: Array,
    normal: Array,
    top: int,
    most: int,
) -> Array:
    u = np.uint64
    found, best = np.zeros((1 + len(noises), top), np.int64), np.empty(top)
    for ranking in range(len(found) if top else 0):
        own, filled = found[ranking], 0
        if ranking and not most:
            own[:] = found[0]
            continue
        seed = (salt * u(len(found)) + u(ranking)) * u(0x9E3779B97F4A7C15)
        for place in range(len(values)):
            value = values[place]
            if ranking:
                mixed = (keys[place] ^ seed) * u(0xBF58476D1CE4E5B9)
                mixed = (mixed ^ (mixed >> u(29))) * u(0x94D049BB133111EB)
                value += doubts[place] * (optimism + noises[ranking - 1] * normal[mixed >> u(56)])
            if filled < top or value > best[top - 1]:
                slot, filled = min(filled, top - 1), min(filled + 1, top)
                while slot and best[slot - 1] < value:
                    best[slot], own[slot], slot = best[slot - 1], own[slot - 1], slot - 1
                best[slot], own[slot] = value, place
        for slot in range(top):
            if own[slot] != found[0, slot]:
                most -= 1
                break
    return found
