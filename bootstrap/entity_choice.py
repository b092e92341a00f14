"""Chooses the keys to remember, their time scales, and the numbers to compare with their usual."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ..learner.training.teacher import trial_trees
from ..model.arrays import Array
from ..model.blueprint import Blueprint
from ..model.data.schema import Entity, Rows, Schema
from ..model.features.entities.activity import NO_ENTITY
from ..model.features.entities.entity_features import EntityFeatures
from ..model.features.entities.names import value_names
from ..model.features.entities.table import EntityReader
from ..model.features.layout import Layout
from ..model.parts.forest import Forest
from ..model.parts.trees import Examples
from ..model.scores import mean_loss
from ..model.settings import ModelSettings
from ..model.task import Task
from .arrivals import Arrivals
from .encoding import blocks, encode, remember

_DAY = 86_400
_SCALES = np.array([1, 10, 60, 600, 3600, 6 * 3600, _DAY, 7 * _DAY, 30 * _DAY, 180 * _DAY, 1000 * _DAY])
_RETURNING_SHARE = 0.05  # of the rows, whose key has been seen before
_MOST_KEYS, _MOST_NUMBERS, _MOST_PAIRS = 5, 6, 2  # each costs CPU for every event
_TRIED_KEYS, _TRIED_NUMBERS, _PAIRED_KEYS = 16, 8, 4
_USEFUL_PAIR, _LEAST_GAIN = 0.05, 0.01  # of all the keys' gain, and of all the gain
_FEW_VALUES = 32
_WORTHWHILE = 0.99  # a ratio of held-out losses
_FITTED_ROWS = 30_000


def half_lives(gaps: Array, whole_span: float) -> tuple[int, int, int]:
    """The shortest holds a key's last few events, and the longest some dozens. All are round numbers."""

    def nearest(seconds: float) -> int:
        return int(np.abs(np.log(_SCALES / seconds)).argmin())

    gaps = gaps[gaps > 0] if (gaps > 0).any() else np.array([whole_span])
    short = min(nearest(3 * float(np.median(gaps))), len(_SCALES) - 3)
    long = max(nearest(64 * float(gaps.clip(max=np.quantile(gaps, 0.999)).mean())), short + 2)
    return int(_SCALES[short]), int(_SCALES[(short + long) // 2]), int(_SCALES[long])


class KeyChoice:
    """Where there are more candidates than room, a few trees say which tell most about the label."""

    def __init__(self, schema: Schema, rows: Rows, arrivals: Arrivals, settings: ModelSettings) -> None:
        self._schema, self._rows, self._arrivals, self._settings = schema, rows, arrivals, settings
        self._labelled = np.flatnonzero(~np.isnan(rows.labels))
        self._spans = blocks(len(rows), max(1, min(settings.online_batch_size, len(rows) // 32)))
        self._task = None  # if the labels are all alike, they cannot tell
        if len(np.unique(labels := rows.labels[self._labelled])) > 1:
            self._task = Task.fit(schema, rows[self._labelled]).with_rarity(labels)

    def named(self, keys: Sequence[tuple[str, ...]]) -> list[Entity]:
        return self._with_numbers([self._key(columns) for columns in keys])

    def best(self) -> list[Entity]:
        """A column with many values is kept on trust, since its past may matter only once there is more of it.

        One with few, such as the weather, has a past that mostly tells the date, which trees learn by heart. So
        those are kept only if they predict later rows better.
        """
        count = len(self._rows)
        returns = {name: len(self._gaps((name,))) for name in self._schema.categorical if name != self._schema.position}
        values = {name: len(np.unique(EntityReader(self._schema, (name,))(self._rows))) for name in returns}
        names = [name for name, times in returns.items() if _RETURNING_SHARE * count <= times < count - 1]
        names = sorted(names, key=lambda name: -values[name])[:_TRIED_KEYS]
        keys = self._best_of(names)
        if any(values[name] <= _FEW_VALUES for key in keys for name in key.columns):
            entities = self._best_of([name for name in names if values[name] > _FEW_VALUES])
            if not self._predicts_better(keys, entities):
                keys = entities
        return keys + self._useful_pairs(keys)

    def _key(self, columns: tuple[str, ...]) -> Entity:
        spans = half_lives(self._gaps(columns), float(np.ptp(self._rows.times)))
        return Entity(columns=columns, half_lives=spans, cap=self._settings.max_keys, label_means=len(columns) > 1)

    def _best_of(self, names: list[str]) -> list[Entity]:
        """The most telling first, if there are many."""
        keys = [self._key((name,)) for name in names]
        if len(keys) > _PAIRED_KEYS:
            gains = self._gains(keys)
            keys.sort(key=lambda key: -gains[key.name])
        return self._with_numbers(keys[:_MOST_KEYS])

    def _with_numbers(self, keys: list[Entity]) -> list[Entity]:
        # A monotone column compared with its usual would be a second way for it into the prediction.
        names = [name for name in self._schema.numeric if name not in self._schema.monotone]
        single = [key for key in keys if len(key.columns) == 1]
        if single and len(names) > _TRIED_NUMBERS:
            gains = self._gains([])
            names = sorted(names, key=lambda name: -gains[name])[:_TRIED_NUMBERS]
        limits = {name: self._limit(name) for name in names}
        chosen = list(itertools.product((key.name for key in single), names))
        if len(chosen) > _MOST_NUMBERS:
            gains = self._gains([replace(key, numbers=limits) for key in single])
            chosen = sorted(chosen, key=lambda pair: -gains[pair])[:_MOST_NUMBERS]
        return [replace(key, numbers={n: limits[n] for n in names if (key.name, n) in chosen}) for key in keys]

    def _useful_pairs(self, keys: list[Entity]) -> list[Entity]:
        """Such as a customer and a device, where a pair that is new matters."""
        columns = [first.columns + second.columns for first, second in itertools.combinations(keys[:_PAIRED_KEYS], 2)]
        if not (pairs := [self._key(both) for both in columns]):
            return []
        gains = self._gains(keys + pairs)
        pairs.sort(key=lambda pair: -gains[pair.name])
        least = max(_USEFUL_PAIR * sum(gains[key.name] for key in keys + pairs), _LEAST_GAIN)
        return [pair for pair in pairs[:_MOST_PAIRS] if gains[pair.name] >= least]

    def _gaps(self, columns: tuple[str, ...]) -> Array:
        """The seconds from each event to the one before it with the same key."""
        keys = EntityReader(self._schema, columns)(self._rows)
        order = np.argsort(keys, kind="stable")
        order = order[keys[order] != NO_ENTITY]
        return np.diff(self._rows.times[order])[np.diff(keys[order]) == 0]

    def _limit(self, name: str) -> float:
        """One absurd value must not spoil a key's usual for months."""
        sizes = np.abs(self._rows.numbers[:, self._schema.numeric.index(name)])
        return 100 * float(np.quantile(sizes[sizes > 0], 0.999)) if (sizes > 0).any() else 1e30

    def _gains(self, keys: list[Entity]) -> Counter[object]:
        """The share of the gain of each number, of each key, and of each (key, number)."""
        gains: Counter[object] = Counter()
        if not (task := self._task):
            return gains
        # Labels count at once here: a table that is short beside their delay would else show none.
        dense = np.hstack([self._rows.numbers, self._remembered(keys, Arrivals.prompt(self._rows.labels), task)])
        forest = self._fit(dense, self._labelled, task)
        amounts = forest.gain_by_feature(np.arange(len(forest.roots)), dense.shape[1])
        owners: list[tuple[object, ...]] = [(name,) for name in self._schema.numeric]
        owners += [(key.name, (key.name, name.number)) for key in keys for name in value_names(self._schema, key)]
        for own, share in zip(owners, (amounts / (amounts.sum() or 1.0)).tolist(), strict=True):
            gains.update(dict.fromkeys(own, share))
        return gains

    def _predicts_better(self, keys: list[Entity], others: list[Entity]) -> bool:
        """Beside the features that a model has anyway, on each of the last three quarters of the rows."""
        if not (task := self._task) or len(self._labelled) < 4:
            return False
        rows, layout = self._rows, Layout.fit(Blueprint(self._schema, self._settings, task), self._rows)
        usual = np.empty((len(rows), len(layout.features)), np.float32)
        examples = Examples(usual, task.targets(rows), task.weights(rows))
        encode(layout, rows, self._arrivals, examples, self._spans)
        quarters, losses = np.array_split(self._labelled, 4), []
        for candidates in (keys, others):
            dense, predicted = np.hstack([usual, self._remembered(candidates, self._arrivals, task)]), []
            for past in range(1, len(quarters)):
                forest = self._fit(dense, np.concatenate(quarters[:past]), task)
                predicted.append(task.predictions(forest.scores(dense[quarters[past]]), rows[quarters[past]]))
            losses.append(mean_loss(task.loss, np.concatenate(predicted), rows.labels[np.concatenate(quarters[1:])]))
        return losses[0] < _WORTHWHILE * losses[1]

    def _remembered(self, keys: list[Entity], arrivals: Arrivals, task: Task) -> Array:
        if not keys:
            return np.empty((len(self._rows), 0), np.float32)
        entities = EntityFeatures(replace(self._schema, keys=tuple(keys)))
        return remember(entities, self._rows, arrivals, task, self._spans).remembered

    def _fit(self, dense: Array, rows: Array, task: Task) -> Forest:
        """On every rare one of `rows`, and on a sample of the others."""
        labels, step = self._rows.labels[rows], -(-len(rows) // _FITTED_ROWS)
        rare = task.is_rare(labels)
        kept = rare | (np.arange(len(rows)) % step == 0)
        weights, chosen = np.where(rare[kept] | (not task.rare_share), 1.0, step), self._rows[rows[kept]]
        weights = weights if chosen.exposures is None else task.weights(chosen)
        return trial_trees(Examples(dense[rows[kept]], task.targets(chosen), weights), task, self._settings)
