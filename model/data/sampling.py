"""Down-sampling of negatives."""

from typing import TypeVar

import numpy as np

from ..arrays import Array
from .schema import Rows

R = TypeVar("R", bound=Rows)

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no cycle in the stream


def sample_negatives(rows: R, rate: float, seen: int) -> tuple[R, Array]:
    """Keep every positive and `rate` of the negatives. Returns those rows, and which of `rows` they are.

    A kept negative weighs 1 / rate, so every part of the model still learns the true probability. The draw
    is a hash of a row's place after the `seen` before it, so it is the same however rows are batched.
    """
    mixed = np.arange(seen + 1, seen + 1 + len(rows), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    kept = (rows.labels == 1) | (mixed / 2.0**64 < rate)
    rows = rows[kept]
    return rows.replace(weights=np.where(rows.labels == 1, rows.weights, rows.weights / rate)), kept


def draws(numbers: Array) -> Array:
    """A number from 0 to 1 for each event, by which it is sampled."""
    multiples = numbers * _GOLDEN
    return multiples - np.floor(multiples)
