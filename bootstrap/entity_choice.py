"""Chooses the entities to keep features for, their half-lives, and the numbers to compare with an entity's usual.

An entity is given by one categorical column, such as a customer, or by a pair. Each costs CPU for every event, so where
there are more candidates than room, a few small trees are fitted, and the features' shares of their gain decide.

An entity's usual is the typical value of a numeric column in its past events. A half-life is the time in which a past
event loses half of its weight. `steps` replay the rows in time order, with each label coming when it is due.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..learner.training.teacher import trial_trees
from ..model.arrays import Array
from ..model.blueprint import Blueprint
from ..model.data.schema import Entity, Rows, Schema
from ..model.examples import Examples
from ..model.features.entities.entity_features import EntityFeatures
from ..model.features.entities.keys import NO_ENTITY
from ..model.features.entities.names import value_names
from ..model.features.entities.table import EntityReader
from ..model.features.layout import Layout
from ..model.parts.forest import Forest
from ..model.scores import mean_loss
from ..model.settings import ModelSettings
from ..model.task import Task
from .arrivals import Arrivals
from .encoding import block_size, blocks, encode, with_entity_features
from .replay import Step, replay

_DAY = 86_400
_ROUND_SECONDS = np.array([1, 10, 60, 600, 3600, 6 * 3600, _DAY, 7 * _DAY, 30 * _DAY, 180 * _DAY, 1000 * _DAY])
_GAPS_IN_SHORTEST = 3  # median gaps between an entity's events, so that this half-life holds its last few
_GAPS_IN_LONGEST = 64  # mean gaps, so that this one holds some dozens
_OUTLIER_LEVEL = 0.999  # the quantile beyond which a gap or a number may be an error
_BELIEVED_MULTIPLE = 100  # of that quantile: the largest number that counts in full

# What a model may have. Each one more costs CPU for every event.
_MAX_ENTITIES = 5
_MAX_PAIRS = 2
_MAX_COMPARED_NUMBERS = 6  # over all entities

# What is tried. Each one more slows the bootstrap.
_TRIED_ENTITIES = 16
_TRIED_NUMBERS = 8
_PAIRED_ENTITIES = 4  # the best, which make 6 pairs
_FITTED_ROWS = 30_000
_FOLDS = 4  # stretches of time, of which each but the first is predicted from those before it

_MIN_RETURNING_SHARE = 0.05  # of the rows, whose entity has been seen before. The others have no past to read
_MIN_PAIR_SHARE = 0.05  # of all the entities' gain, for a pair to be worth its CPU
_MIN_PAIR_GAIN = 0.01  # and of the whole gain, for a table in which no entity matters
_FEW_VALUES = 32  # the past of a column with no more values, such as the weather, mostly tells the date
_WORTHWHILE_LOSS_RATIO = 0.99  # so such a column must lower the loss on later rows by 1%


def half_lives(gaps: Array, whole_span: float) -> tuple[int, int, int]:
    """Three distinct, round half-lives for an entity, from the `gaps` between its events. All is in seconds.

    The shortest holds its last few events, and the longest some dozens. With no gap above 0, the table's
    `whole_span` stands in for one.
    """

    def nearest_round(seconds: float) -> int:
        return int(np.abs(np.log(_ROUND_SECONDS / seconds)).argmin())

    gaps = gaps[gaps > 0]
    if not len(gaps):
        gaps = np.array([whole_span])
    mean_gap = float(gaps.clip(max=np.quantile(gaps, _OUTLIER_LEVEL)).mean())
    # These are places in `_ROUND_SECONDS`, with room for the middle one between them.
    short = min(nearest_round(_GAPS_IN_SHORTEST * float(np.median(gaps))), len(_ROUND_SECONDS) - 3)
    long = max(nearest_round(_GAPS_IN_LONGEST * mean_gap), short + 2)
    middle = (short + long) // 2
    return int(_ROUND_SECONDS[short]), int(_ROUND_SECONDS[middle]), int(_ROUND_SECONDS[long])


class _Gains(NamedTuple):
    """Shares of the trial trees' gain."""

    by_name: Counter[str]  # of each numeric column, and of all the features of each entity
    by_comparison: Counter[tuple[str, str | None]]  # of the features that compare a number with an entity's usual


class EntityChoice:
    def __init__(self, schema: Schema, rows: Rows, arrivals: Arrivals, settings: ModelSettings) -> None:
        """`rows` are those to try the entities on. They are in time order, and have their times."""
        self._schema = schema
        self._rows = rows
        self._settings = settings
        self._labelled = np.flatnonzero(~np.isnan(rows.labels))
        spans = blocks(len(rows), block_size(len(rows), settings.online_batch_size))
        self._real_steps = replay(arrivals, spans)
        self._prompt_steps = replay(Arrivals.prompt(rows.labels), spans)
        self._task = None  # if the labels are all alike, they cannot tell what helps
        labels = rows.labels[self._labelled]
        if len(np.unique(labels)) > 1:
            self._task = Task.fit(schema, rows[self._labelled]).with_rarity(labels)

    def named(self, entities: Sequence[tuple[str, ...]]) -> list[Entity]:
        """The entities that the user has named by their columns, with half-lives and numbers that suit them."""
        return self._with_numbers([self._entity(columns) for columns in entities])

    def best(self) -> list[Entity]:
        """The entities and pairs of them that tell most about the label.

        A column with many values is kept on trust, since its past may matter only once there is more of it. One with
        few, such as the weather, has a past that mostly tells the date, which trees learn by heart. So those are kept
        only if they predict later rows better.
        """
        candidates = [name for name in self._schema.categorical if self._is_candidate(name)]
        value_counts = {name: len(np.unique(self._hashes((name,)))) for name in candidates}
        candidates = sorted(candidates, key=lambda name: -value_counts[name])[:_TRIED_ENTITIES]
        with_many_values = [name for name in candidates if value_counts[name] > _FEW_VALUES]

        chosen = self._best_of(candidates)
        if any(entity.name not in with_many_values for entity in chosen):
            trusted = self._best_of(with_many_values)
            if not self._predicts_better(chosen, trusted):
                chosen = trusted
        return chosen + self._useful_pairs(chosen)

    def _is_candidate(self, column: str) -> bool:
        """Whether enough rows repeat an earlier value of `column`, while it has more than one value."""
        if column == self._schema.position:
            return False
        returning = len(self._gaps((column,)))
        return _MIN_RETURNING_SHARE * len(self._rows) <= returning < len(self._rows) - 1

    def _entity(self, columns: tuple[str, ...]) -> Entity:
        """The entity of these columns, with half-lives that suit it, and no numbers yet."""
        seconds = half_lives(self._gaps(columns), whole_span=float(np.ptp(self._rows.times)))
        return Entity(columns=columns, half_lives=seconds, cap=self._settings.max_keys, label_means=len(columns) > 1)

    def _best_of(self, columns: list[str]) -> list[Entity]:
        """An entity for as many of `columns` as a model may have. If they are many, the most telling come first."""
        entities = [self._entity((column,)) for column in columns]
        if len(entities) > _PAIRED_ENTITIES:
            gains = self._gains(entities).by_name
            entities.sort(key=lambda entity: -gains[entity.name])
        return self._with_numbers(entities[:_MAX_ENTITIES])

    def _with_numbers(self, entities: list[Entity]) -> list[Entity]:
        """`entities`, each with the numeric columns that are most worth comparing with its usual. Pairs get none."""
        # A monotone column compared with its usual would be a second way for it into the prediction.
        numbers = [name for name in self._schema.numeric if name not in self._schema.monotone]
        singles = [entity for entity in entities if len(entity.columns) == 1]
        if singles and len(numbers) > _TRIED_NUMBERS:
            column_gains = self._gains([]).by_name
            numbers = sorted(numbers, key=lambda name: -column_gains[name])[:_TRIED_NUMBERS]
        limits = {name: self._largest_believed(name) for name in numbers}

        comparisons = list(itertools.product([entity.name for entity in singles], numbers))
        if len(comparisons) > _MAX_COMPARED_NUMBERS:
            gains = self._gains([replace(entity, numbers=limits) for entity in singles]).by_comparison
            comparisons = sorted(comparisons, key=lambda comparison: -gains[comparison])[:_MAX_COMPARED_NUMBERS]

        completed = []
        for entity in entities:
            compared = {name: limits[name] for name in numbers if (entity.name, name) in comparisons}
            completed.append(replace(entity, numbers=compared))
        return completed

    def _useful_pairs(self, entities: list[Entity]) -> list[Entity]:
        """The pairs of the first `entities` that add enough gain, such as a customer and a device."""
        combinations = itertools.combinations(entities[:_PAIRED_ENTITIES], 2)
        pairs = [self._entity(first.columns + second.columns) for first, second in combinations]
        if not pairs:
            return []
        gains = self._gains(entities + pairs).by_name
        pairs.sort(key=lambda pair: -gains[pair.name])
        gain_of_all = sum(gains[entity.name] for entity in entities + pairs)
        least = max(_MIN_PAIR_SHARE * gain_of_all, _MIN_PAIR_GAIN)
        return [pair for pair in pairs[:_MAX_PAIRS] if gains[pair.name] >= least]

    def _hashes(self, columns: tuple[str, ...]) -> Array:
        """[rows]: each row's entity by these columns, or NO_ENTITY where a value is missing."""
        return EntityReader(self._schema, columns)(self._rows)

    def _gaps(self, columns: tuple[str, ...]) -> Array:
        """For each row whose entity by these columns has come before, the seconds since then."""
        hashes = self._hashes(columns)
        by_entity = np.argsort(hashes, kind="stable")
        by_entity = by_entity[hashes[by_entity] != NO_ENTITY]
        same_entity = np.diff(hashes[by_entity]) == 0
        return np.diff(self._rows.times[by_entity])[same_entity]

    def _largest_believed(self, column: str) -> float:
        """A bound on the size of a numeric column, so that one absurd value cannot spoil an entity's usual."""
        sizes = np.abs(self._rows.numbers[:, self._schema.numeric.index(column)])
        sizes = sizes[sizes > 0]
        if not len(sizes):
            return 1e30  # as good as no bound
        return _BELIEVED_MULTIPLE * float(np.quantile(sizes, _OUTLIER_LEVEL))

    def _gains(self, entities: list[Entity]) -> _Gains:
        """Fit trial trees on the numeric columns and the features of `entities`, and share out their gain."""
        gains = _Gains(Counter(), Counter())
        if self._task is None:
            return gains
        # Labels count at once here: a table that is short beside their delay would else show none.
        dense = np.hstack([self._rows.numbers, self._entity_features(entities, self._prompt_steps, self._task)])
        forest = self._fit_trial_trees(dense, self._labelled, self._task)
        by_feature = forest.gain_by_feature(np.arange(len(forest.roots)), dense.shape[1])
        shares = iter((by_feature / (by_feature.sum() or 1.0)).tolist())  # in the order of the columns of `dense`
        for name in self._schema.numeric:
            gains.by_name[name] += next(shares)
        for entity in entities:
            for feature in value_names(self._schema, entity):
                share = next(shares)
                gains.by_name[entity.name] += share
                gains.by_comparison[entity.name, feature.number] += share
        return gains

    def _predicts_better(self, entities: list[Entity], others: list[Entity]) -> bool:
        """Whether `entities` predict later rows clearly better than `others`, beside a model's usual features."""
        task = self._task
        if task is None or len(self._labelled) < _FOLDS:
            return False
        rows = self._rows
        layout = Layout.fit(Blueprint(self._schema, self._settings, task), rows)
        usual = np.empty((len(rows), len(layout.features)), np.float32)
        encode(layout, rows, Examples(usual, task.targets(rows), task.weights(rows)), self._real_steps)

        def loss_with(candidates: list[Entity]) -> float:
            dense = np.hstack([usual, self._entity_features(candidates, self._real_steps, task)])
            return self._loss_on_later_rows(dense, task)

        return loss_with(entities) < _WORTHWHILE_LOSS_RATIO * loss_with(others)

    def _loss_on_later_rows(self, dense: Array, task: Task) -> float:
        """The mean loss of trial trees on `dense` [rows, features], each fold predicted from the earlier ones."""
        folds = np.array_split(self._labelled, _FOLDS)
        predictions = []
        for number, fold in enumerate(folds[1:], 1):
            forest = self._fit_trial_trees(dense, np.concatenate(folds[:number]), task)
            predictions.append(task.predictions(forest.scores(dense[fold]), self._rows[fold]))
        return mean_loss(task.loss, np.concatenate(predictions), self._rows.labels[np.concatenate(folds[1:])])

    def _entity_features(self, entities: list[Entity], steps: list[Step], task: Task) -> Array:
        """[rows, features] of `entities`, where the labels come as `steps` say."""
        if not entities:
            return np.empty((len(self._rows), 0), np.float32)
        features = EntityFeatures(replace(self._schema, keys=tuple(entities)))
        return with_entity_features(features, self._rows, task, steps).remembered

    def _fit_trial_trees(self, dense: Array, numbers: Array, task: Task) -> Forest:
        """Fit on the rows with these `numbers`: on all of a rare class, and on an even sample of the others."""
        stride = math.ceil(len(numbers) / _FITTED_ROWS)
        rare = task.is_rare(self._rows.labels[numbers])
        kept = rare | (np.arange(len(numbers)) % stride == 0)
        rows = self._rows[numbers[kept]]
        if rows.exposures is not None:
            weights = task.weights(rows)
        elif task.rare_share:
            weights = np.where(rare[kept], 1.0, stride)  # a sampled row stands for those that were left out
        else:
            weights = np.ones(len(rows))
        return trial_trees(Examples(dense[numbers[kept]], task.targets(rows), weights), task, self._settings)
