"""Simulated streams of texts and lists. Each has a column `label`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[Any]


def _draws(random: Generator, lengths: Array, size: int, flatness: float = 3) -> list[Array]:
    """For each length, that many ranks below `size`, by Zipf's law."""
    shares = 1 / (flatness + np.arange(size))
    return np.split(random.choice(size, lengths.sum(), p=shares / shares.sum()), lengths.cumsum()[:-1])


def _vocabulary(random: Generator, size: int, alphabet: str, lengths: tuple[int, int]) -> Array:
    letters = np.array(list(alphabet))
    words = dict[str, None]()
    while len(words) < size:
        words["".join(letters[random.integers(len(letters), size=random.integers(*lengths))])] = None
    return np.array(list(words))


def _texts(random: Generator, ranks: list[Array], size: int) -> list[str]:
    words = _vocabulary(random, size, "abcdefghijklmnopqrstuvwxyz", (4, 10))
    return [" ".join(words[row_ranks]).capitalize() + "." for row_ranks in ranks]


def _effects(random: Generator, size: int, share: float, spread: float) -> Array:
    return random.normal(0, spread, size) * (random.random(size) < share)


def _sums(effects: Array, ranks: list[Array]) -> Array:
    sums = np.array([effects[row_ranks].sum(axis=0) for row_ranks in ranks])
    return sums - sums.mean(axis=0)


def _binary(random: Generator, scores: Array, **columns: Any) -> pl.DataFrame:
    chances = 1 / (1 + np.exp(-scores))
    return pl.DataFrame(columns | {"label": (random.random(len(scores)) < chances).astype(int)})


def short_texts(random: Generator, count: int) -> pl.DataFrame:
    """4 to 15 of 30,000 words, a fifth of which have an effect."""
    ranks = _draws(random, random.integers(4, 16, count), 30_000)
    return _binary(random, _sums(_effects(random, 30_000, 0.2, 1.5), ranks), text=_texts(random, ranks, 30_000))


def negations(random: Generator, count: int) -> pl.DataFrame:
    """A quarter of the words follow "not", which reverses their effect."""
    words = _vocabulary(random, 3000, "абвгдежзиклмнопрстуфхя", (3, 9))
    effects = _effects(random, 3000, 0.4, 1.5)
    ranks = _draws(random, random.integers(3, 10, count), 3000)
    negated = [random.random(len(row_ranks)) < 0.25 for row_ranks in ranks]
    texts = [
        " ".join(np.where(no, "не " + words[row_ranks], words[row_ranks]))
        for row_ranks, no in zip(ranks, negated, strict=True)
    ]
    scores = np.array([effects[row_ranks] @ (1 - 2 * no) for row_ranks, no in zip(ranks, negated, strict=True)])
    return _binary(random, scores, text=texts)


def unspaced(random: Generator, count: int) -> pl.DataFrame:
    """Words of one to three Han characters, with no spaces between them."""
    words = _vocabulary(random, 5000, "".join(map(chr, range(0x4E00, 0x5100))), (1, 4))
    ranks = _draws(random, random.integers(4, 14, count), 5000)
    return _binary(random, _sums(_effects(random, 5000, 0.3, 1.3), ranks), text=["".join(words[r]) for r in ranks])


def drifting_words(random: Generator, count: int) -> pl.DataFrame:
    """New words keep coming, and the effects of all turn into others."""
    ranks = _draws(random, random.integers(4, 13, count), 4000)
    lives = random.integers(count, size=4000)
    ranks = [row_ranks + 4000 * (lives[row_ranks] < row) for row, row_ranks in enumerate(ranks)]
    turn = np.linspace(0, np.pi, count)
    first, second = (_sums(_effects(random, 8000, 0.5, 1.0), ranks) for _ in range(2))
    return _binary(random, np.cos(turn) * first + np.sin(turn) * second, text=_texts(random, ranks, 8000))


def long_texts(random: Generator, count: int) -> pl.DataFrame:
    """About 100 words, whose mean effect counts."""
    lengths = random.lognormal(4.3, 0.7, count // 2).astype(int) + 1
    ranks = _draws(random, lengths, 20_000)
    scores = 20 * _sums(_effects(random, 20_000, 0.2, 1.5), ranks) / (lengths + 20)
    return _binary(random, scores, text=_texts(random, ranks, 20_000))


def topics(random: Generator, count: int) -> pl.DataFrame:
    """Eight classes, each of which writes a quarter of its words from a ranking of its own."""
    labels = random.integers(8, size=count)
    rankings = np.array([random.permutation(10_000) for _ in range(8)])
    ranks = _draws(random, random.integers(4, 14, count), 10_000)
    ranks = [np.where(random.random(len(r)) < 0.25, rankings[c, r], r) for r, c in zip(ranks, labels, strict=True)]
    return pl.DataFrame({"text": _texts(random, ranks, 10_000), "label": [f"topic {label}" for label in labels]})


def tags(random: Generator, count: int, size: int = 2000) -> pl.DataFrame:
    """Up to 7 of `size` tags; some lists are empty."""
    ranks = [np.unique(drawn) for drawn in _draws(random, random.integers(0, 8, count), size, 10)]
    lists = [[f"tag-{rank}" for rank in random.permutation(row_ranks)] for row_ranks in ranks]
    return _binary(random, _sums(random.normal(0, 0.8, size), ranks), tags=lists)


def baskets(random: Generator, count: int) -> pl.DataFrame:
    """Numbered products, some more than once. Pairs of them have effects too."""
    ranks = _draws(random, random.integers(1, 9, count), 300)
    together = _effects(random, 300**2, 0.1, 2.0)
    pairs = [
        np.add.outer(300 * products, products)[np.triu_indices(len(products), 1)] for products in map(np.unique, ranks)
    ]
    scores = _sums(random.normal(0, 0.4, 300), ranks) + _sums(together, pairs)
    return _binary(random, scores, basket=[basket.tolist() for basket in ranks])


def listings(random: Generator, count: int, words_matter: bool = True) -> pl.DataFrame:
    """A regression on a title and tags beside a seller, a city and two numbers."""
    words = _draws(random, random.integers(3, 10, count), 10_000)
    labels = _draws(random, random.integers(4, size=count), 200)
    seller = random.zipf(1.3, count) % 3000
    city = random.integers(20, size=count)
    (size, age) = random.normal(size=(2, count))
    truth = random.normal(0, 0.6, 3000)[seller] + random.normal(0, 0.5, 20)[city] + size + 0.5 * np.sin(2 * age)
    if words_matter:
        truth += _sums(_effects(random, 10_000, 0.3, 0.5), words) + _sums(random.normal(0, 0.3, 200), labels)
    columns = {"title": _texts(random, words, 10_000), "tags": [[f"t{tag}" for tag in row_tags] for row_tags in labels]}
    columns |= {"seller": [f"s{n}" for n in seller], "city": [f"City {n}" for n in city], "size": size, "age": age}
    return pl.DataFrame(columns | {"label": truth + random.normal(0, 0.5, count)})


STREAMS: dict[str, Callable[[Generator, int], pl.DataFrame]] = {
    "short texts": short_texts,
    "negations": negations,
    "no spaces": unspaced,
    "drifting words": drifting_words,
    "long texts": long_texts,
    "topics": topics,
    "tags": tags,
    "few tags": functools.partial(tags, size=100),
    "baskets": baskets,
    "listings": listings,
    "useless text": functools.partial(listings, words_matter=False),
}
