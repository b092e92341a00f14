"""Sampling of events by their numbers in the stream, so that the draws are the same however events are batched."""

from typing import TypeVar

import numpy as np

from ..arrays import Array
from .schema import Rows

R = TypeVar("R", bound=Rows)

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no cycle in the stream
# The increment and the first multiplier of SplitMix64 (Steele, Lea and Flood, 2014).
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


def sample_negatives(rows: R, rate: float, seen: int) -> tuple[R, Array]:
    """Keep every positive and `rate` of the negatives. Returns those rows, and which of `rows` they are, bool [n].

    A kept negative weighs 1 / rate, so every part of the model still learns the true probability. The draw
    is a hash of a row's place after the `seen` before it.
    """
    places = np.arange(seen + 1, seen + 1 + len(rows), dtype=np.uint64)
    hashes = places * _INCREMENT
    hashes = (hashes ^ (hashes >> np.uint64(31))) * _MULTIPLIER
    kept = (rows.labels == 1) | (hashes / 2.0**64 < rate)
    rows = rows[kept]
    return rows.replace(weights=np.where(rows.labels == 1, rows.weights, rows.weights / rate)), kept


def draws(numbers: Array) -> Array:
    """For each event's number [n], an evenly spread draw from 0 to 1 by which it is sampled (a Weyl sequence)."""
    multiples = numbers * _GOLDEN
    return multiples - np.floor(multiples)
