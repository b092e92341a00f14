"""Ranks candidates, and gives those a chance whose values are uncertain.

A candidate's value is raised by part of its posterior standard deviation, as in UCB, and moved by some noise, as in
Thompson sampling. A request has a fixed number of such rankings, and its id picks one. So a propensity is an exact
count. A ranking lists, for each slot, the place of its candidate among the request's.

A request asks for a choice among candidates. A slot is a position in which one is shown, and a propensity is the chance
that a candidate had of being chosen for its slot.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

RANKINGS = 256  # for each request: more give finer propensities, for more CPU

# In posterior standard deviations. More finds a better candidate sooner, and shows worse ones more often.
_OPTIMISM = 0.5
_NOISE = 0.1
_WIDE_NOISE = 1.2
_WIDE_EVERY = 32  # rankings have one with the wide noise, whose choices find what the model is wrongly sure of

_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((byte + 0.5) / 256) for byte in range(256)])


class Ranking(NamedTuple):
    """Each array has an entry for each slot."""

    places: Array  # among the candidates
    propensities: Array  # the chance of that candidate in that slot
    explored: Array  # by its value alone, it would not have been chosen


def rankings(values: Array, deviations: Array, keys: Array, salt: int, top: int, explore: float) -> Array:
    """All of a request's rankings of its `top` candidates, [1 + RANKINGS, slots]. The first is by value alone.

    At most the share `explore` of the others differ from it. A candidate's noise follows its key, and not its place.
    """
    noises = np.full(RANKINGS, _NOISE)
    noises[_WIDE_EVERY // 2 :: _WIDE_EVERY] = _WIDE_NOISE
    slots = min(top, len(values))
    return _rankings(values, deviations, keys, np.uint64(salt), noises, slots, int(explore * RANKINGS))


def drawn(rankings: Array, draw: int) -> Ranking:
    """The ranking that the number `draw` picks among a request's `rankings`, with its propensities."""
    by_value = rankings[0]
    possible = rankings[1:]
    places = possible[draw % RANKINGS]
    return Ranking(
        places=places,
        propensities=(possible == places).sum(axis=0) / RANKINGS,
        explored=(places[:, None] != by_value).all(axis=1),
    )


def beside_control(rankings: Array, draw: int, share: float, is_control: bool) -> Ranking:
    """As `drawn`, where the `share` of the requests that is the control group gets the candidates in their own order.

    A propensity is the chance over both groups, since either may put a candidate in a slot.
    """
    own_order = np.arange(rankings.shape[1])
    if is_control:
        places = own_order
        explored = np.zeros(len(places), bool)
    else:
        places, _, explored = drawn(rankings, draw)
    by_model = (rankings[1:] == places).mean(axis=0)
    return Ranking(places, share * (places == own_order) + (1 - share) * by_model, explored)


@compiled(nogil=True)
def _rankings(
    values: Array, deviations: Array, keys: Array, salt: np.uint64, noises: Array, slots: int, most_exploring: int
) -> Array:
    """The ranking by value, and then one for each of `noises`. Once enough have differed, the rest copy the first."""
    places = np.zeros((1 + len(noises), slots), np.int64)
    if not slots:
        return places
    best_values = np.empty(slots)
    _select_best(values, places[0], best_values)
    noisy_values = np.empty(len(values))
    exploring = 0
    for ranking in range(1, len(places)):
        if exploring == most_exploring:
            places[ranking] = places[0]
            continue
        seed = (salt * np.uint64(len(places)) + np.uint64(ranking)) * np.uint64(0x9E3779B97F4A7C15)
        for place in range(len(values)):
            noise = noises[ranking - 1] * _normal_draw(keys[place] ^ seed)
            noisy_values[place] = values[place] + deviations[place] * (_OPTIMISM + noise)
        _select_best(noisy_values, places[ranking], best_values)
        for slot in range(slots):
            if places[ranking, slot] != places[0, slot]:
                exploring += 1
                break
    return places


@compiled(inline="always")
def _normal_draw(seed: np.uint64) -> float:
    """A standard normal number that depends only on `seed`. It is picked by the top byte of a SplitMix-like hash."""
    mixed = seed * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    return _NORMAL_QUANTILES[mixed >> np.uint64(56)]


@compiled(inline="always")
def _select_best(values: Array, best_places: Array, best_values: Array) -> None:
    """Fill the two arrays with the places and values of the highest `values`, best first, by an insertion sort."""
    slots = len(best_places)
    for place in range(len(values)):
        value = values[place]
        if place < slots or value > best_values[slots - 1]:
            slot = min(place, slots - 1)
            while slot and best_values[slot - 1] < value:
                best_values[slot] = best_values[slot - 1]
                best_places[slot] = best_places[slot - 1]
                slot -= 1
            best_values[slot] = value
            best_places[slot] = place
