"""Chooses the related features that earn their cost, by what they do for rows that the trial trees have not seen.

The candidates are many, so they are first screened in batches, by the gain of small trees. The rest are judged by
permutation importance (Breiman, 2001): how much the loss of held-out rows rises when a feature is shuffled among them.
Each fold is a stretch of time, so a feature that only tells the date earns nothing.

The trees see a bounded sample of the events, and a related row is counted once for each aggregate that is tried.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...learner.training.teacher import trial_trees
from ...model.arrays import Array
from ...model.blueprint import Blueprint
from ...model.data.schema import RelatedSource, Rows, Schema
from ...model.examples import Examples
from ...model.features.layout import Layout
from ...model.parts.forest import Forest
from ...model.settings import ModelSettings
from ...model.task import Task
from ..arrivals import Arrivals
from ..encoding import block_size, blocks, encode
from ..replay import replay
from ..report import Observer

_STEP = "Related features"
_PLACE_IN_LIST = re.compile(r"\[\d+]")
_LATEST_ROWS = 200_000  # labelled ones, from which the sample is drawn
_SAMPLE_ROWS = 40_000  # more would tell smaller gains from chance, and slow the bootstrap
_BATCH = 400  # candidates that are screened together, which bounds the memory
_SCREENED = 120  # candidates that are judged on held-out rows
_COPY_CORRELATION = 0.985  # of two candidates' ranks, above which the trees have no use for both
_COMPARED_ROWS = 4000  # on which that is measured
_FOLDS = 4
_MOST_FEATURES = 40  # each costs CPU for every event, in every part of the model
_KEPT_SHARE = 0.6  # of the candidates, from one judging to the next, so that related ones can take over from each other
_FEATURE_COST = 0.0001  # the share of the loss that a feature must save
_SOURCE_ERRORS = 2.0  # standard errors by which a source must help at all
# Enough rounds to get past the strongest features, of which each tree sees only some, so that the others show too.
_TREES = {
    "num_iterations": 60,
    "learning_rate": 0.15,
    "feature_fraction": 0.4,
    "min_data_in_leaf": 40,
    "num_threads": 1,
}

Features = dict[
    str, Array
]  # by a candidate's name, or that of its unit: float32 [rows, the dense features that it gives the trees]


class Sample(NamedTuple):
    """Labelled events in time order."""

    rows: Rows
    arrivals: Arrivals


def sample_of(rows: Rows, arrivals: Arrivals, task: Task) -> Sample:
    """An even sample of the latest labelled rows, with all those of a rare class, and weights that make up for it."""
    labelled = np.flatnonzero(~np.isnan(rows.labels))[-_LATEST_ROWS:]
    is_rare = task.is_rare(rows.labels[labelled])
    share = min(1.0, _SAMPLE_ROWS / len(labelled))
    is_kept = is_rare | (np.random.default_rng(0).random(len(labelled)) < share)
    sample = rows[labelled[is_kept]]
    weights = sample.weights * np.where(is_rare[is_kept], share, 1.0)
    return Sample(sample.replace(weights=weights), arrivals[labelled[is_kept]])


class Search:
    def __init__(
        self,
        offered: Sequence[RelatedSource],
        computed: Callable[[Sequence[str]], tuple[Schema, Rows]],
        sample: Sample,
        task: Task,
        settings: ModelSettings,
    ) -> None:
        """`computed` gives the sample's rows with the features of some names, and their schema."""
        self._offered = offered
        self._computed = computed
        self._sample = sample
        self._task = task
        self._settings = settings
        self._targets = task.targets(sample.rows)
        self._weights = task.weights(sample.rows)
        self._random = np.random.default_rng(0)  # so that the user's seed does not change the schema
        self._unit_of: dict[str, str] = {}
        self._source_of: dict[str, str] = {}  # each unit's
        for source in offered:
            columns = {"", *source.schema.columns, *source.borrowed_numbers}
            for feature in source.features:
                # A feature of what is no column by itself, such as one number of a vector, goes with the others.
                unit = feature.name if feature.column in columns else _PLACE_IN_LIST.sub("", feature.name)
                self._unit_of[feature.name] = unit
                self._source_of[unit] = source.name
        self._usual, self._categories = self._encoded_categories()

    def chosen(self, observer: Observer) -> list[str]:
        """The names of the features to keep."""
        batches = list(self._batches())
        pool = self._categories
        for done, names in enumerate(batches, 1):
            pool = self._screened(pool | self._numbers(names))
            observer.advance(_STEP, done, len(batches) + 1)
        kept = self._judged(pool)
        observer.advance(_STEP, len(batches) + 1, len(batches) + 1)
        return [name for name, unit in self._unit_of.items() if unit in kept]

    def _encoded_categories(self) -> tuple[Array, Features]:
        """The dense features that the model has anyway, and those of each candidate that is a category."""
        names = [feature.name for source in self._offered for feature in source.features if feature.is_category]
        schema, rows = self._computed(names)
        layout = Layout.fit(Blueprint(schema, self._settings, self._task), rows)
        dense = np.empty((len(rows), len(layout.features)), np.float32)
        spans = blocks(len(rows), block_size(len(rows), self._settings.online_batch_size))
        encode(layout, rows, Examples(dense, self._targets, self._weights), replay(self._sample.arrivals, spans))
        columns = np.array([feature.column for feature in layout.features], object)
        is_usual = np.array([column not in schema.related_features for column in columns], bool)
        return dense[:, is_usual], {name: dense[:, columns == name] for name in names}

    def _batches(self) -> Iterator[list[str]]:
        """The numeric candidates' names. Those of one aggregate stay together, so that its rows are counted once."""
        batch: list[str] = []
        for aggregate in itertools.chain.from_iterable(source.aggregates for source in self._offered):
            names = [feature.name for feature in aggregate.features if not feature.is_category]
            if batch and len(batch) + len(names) > _BATCH:
                yield batch
                batch = []
            batch += names
        if batch:
            yield batch

    def _numbers(self, names: list[str]) -> Features:
        schema, rows = self._computed(names)
        places = {name: place for place, name in enumerate(schema.numeric)}
        of_unit: dict[str, list[int]] = {}
        for name in names:
            of_unit.setdefault(self._unit_of[name], []).append(places[name])
        return {unit: rows.numbers[:, columns] for unit, columns in of_unit.items()}

    def _dense(self, pool: Features) -> tuple[Array, dict[str, slice]]:
        """The usual features and the pool's side by side, and where each candidate's are."""
        edges = np.cumsum([self._usual.shape[1], *(values.shape[1] for values in pool.values())]).tolist()
        spans = dict(zip(pool, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        return np.hstack([self._usual, *pool.values()]), spans

    def _trees(self, dense: Array, chosen: Array | slice) -> Forest:
        examples = Examples(dense[chosen], self._targets[chosen], self._weights[chosen])
        return trial_trees(examples, self._task, self._settings, _TREES)

    def _screened(self, pool: Features) -> Features:
        """The candidates that small trees gain most from, without near copies of a better one."""
        dense, spans = self._dense(pool)
        forest = self._trees(dense, slice(None))
        gains = forest.gain_by_feature(np.arange(len(forest.roots)), dense.shape[1])
        ranked = sorted(pool, key=lambda name: -gains[spans[name]].sum())
        return {name: pool[name] for name in itertools.islice(_without_copies(ranked, pool), _SCREENED)}

    def _judged(self, pool: Features) -> Features:
        """Drop the weakest candidates, and judge the others again, until all that are left earn their cost."""
        while pool:
            savings, helpful = self._savings(pool)
            earning = [name for name in pool if savings[name] > _FEATURE_COST and self._source_of[name] in helpful]
            earning.sort(key=lambda name: -savings[name])
            if len(earning) <= _MOST_FEATURES:
                return {name: pool[name] for name in earning}
            kept = earning[: max(_MOST_FEATURES, math.ceil(_KEPT_SHARE * len(pool)))]
            pool = {name: pool[name] for name in kept}
        return pool

    def _savings(self, pool: Features) -> tuple[dict[str, float], set[str]]:
        """The share of the held-out loss that each candidate saves, and the names of the sources that clearly help."""
        dense, spans = self._dense(pool)
        of_source: dict[str, list[int]] = {}
        for name, span in spans.items():
            of_source.setdefault(self._source_of[name], []).extend(range(span.start, span.stop))
        savings = np.zeros(len(pool))
        source_rises = {name: np.zeros(len(dense)) for name in of_source}
        total_loss = 0.0
        for fold in np.array_split(np.arange(len(dense)), _FOLDS):
            forest = self._trees(dense, np.delete(np.arange(len(dense)), fold))
            held_out = _HeldOut(forest, dense[fold], self._targets[fold], self._weights[fold], self._task, self._random)
            total_loss += held_out.losses.sum()
            savings += [held_out.rises(list(range(span.start, span.stop))).sum() for span in spans.values()]
            for name, columns in of_source.items():
                source_rises[name][fold] = held_out.rises(columns)
        savings /= abs(total_loss)
        helpful = {name for name, rises in source_rises.items() if rises.sum() > _SOURCE_ERRORS * np.linalg.norm(rises)}
        return dict(zip(pool, savings.tolist(), strict=True)), helpful


def _without_copies(names: list[str], pool: Features) -> Iterator[str]:
    """`names`, but for each number that is missing where an earlier one is, and ranks the other rows nearly alike."""
    kept_ranks: dict[bytes, list[Array]] = {}  # by where they are missing
    for name in names:
        if pool[name].shape[1] == 1:
            values = pool[name][:: math.ceil(len(pool[name]) / _COMPARED_ROWS), 0]
            is_missing = np.isnan(values)
            ranks = _unit_ranks(values[~is_missing])
            alike = kept_ranks.setdefault(is_missing.tobytes(), [])
            if any(abs(ranks @ other) > _COPY_CORRELATION for other in alike):
                continue
            alike.append(ranks)
        yield name


def _unit_ranks(values: Array) -> Array:
    """The ranks, centred and of length 1, so that the product of two such is their Spearman correlation."""
    ranks = np.sort(values).searchsorted(values).astype(float)
    ranks -= ranks.sum() / max(len(ranks), 1)
    return ranks / (np.linalg.norm(ranks) or 1)


class _HeldOut:
    """Rows that the trees have not seen."""

    def __init__(
        self, forest: Forest, dense: Array, targets: Array, weights: Array, task: Task, random: np.random.Generator
    ) -> None:
        self._forest = forest
        self._dense = dense
        self._targets = targets
        self._weights = weights
        self._task = task
        self._shuffled = random.permutation(len(dense))
        self._is_used = forest.gain_by_feature(np.arange(len(forest.roots)), dense.shape[1]) > 0
        self.losses = self._losses()

    def _losses(self) -> Array:
        return self._weights * self._task.losses(self._forest.scores(self._dense), self._targets)

    def rises(self, columns: list[int]) -> Array:
        """[n]: by how much each row's loss rises if it gets another row's values in these columns."""
        if not self._is_used[columns].any():
            return np.zeros(len(self._dense))
        true_values = self._dense[:, columns]
        self._dense[:, columns] = true_values[self._shuffled]
        losses = self._losses()
        self._dense[:, columns] = true_values
        return losses - self.losses
