"""Fits the model's LightGBM trees: the teacher, at bootstrap and again as the stream goes on, and the fallback.

The teacher is a part of the model, and is distilled into its network. The fallback is plain trees that see no recent
label, as a nightly job would fit them: one of the floor's predictors. A quick fit takes fewer rounds with longer
steps, to save CPU.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.examples import Examples, ReplayExamples
from ...model.features.layout import Layout
from ...model.features.remembered import Remembered
from ...model.parts.forest import Forest
from ...model.parts.plain_trees import NO_CATEGORY, PlainTrees, commonest, plain_inputs
from ...model.settings import ModelSettings
from ...model.task import Task
from .lightgbm_import import lightgbm

_PATIENCE = 20  # rounds without a gain before early stopping: more get past a plateau, for more CPU
_RARE_TO_STOP_ON = 20  # validation rows of a rare class; with fewer, early stopping would go by chance
_ROUNDS_WITHOUT_STOPPING = 40  # then: more fit better, or overfit unseen
_QUICK_SHARE = 0.6  # of the rounds, whose steps are longer in proportion
_ROWS_FOR_THREADS = 200_000  # on a smaller table, further threads save a few seconds and mostly spin

_L2 = 5.0  # on the leaves' values, for a dispersion of 1: more shrinks small leaves further
_RARE_L2 = 20.0  # else a leaf that holds one or two rare events takes them for a rule
_BINS = 63  # for each feature: fewer are quicker, and coarser
_FINE_BINS = 255  # LightGBM's default
_BINNING_ROWS = 10_000  # from which the bins' edges are found: fewer are quicker, and coarser in the tails
_LEAF_ROWS = 20  # at least, as is LightGBM's default
_FEWEST_LEAVES = 20  # that a small table must have rows for, so its leaves may be smaller
_REFIT_FEATURE_SHARE = 0.6  # for each tree: fewer are quicker, and make each tree weaker

_HELD_OUT_BLOCKS = 15  # into which the fallback's rows are cut: more and shorter ones reward learning a regime by heart
_HELD_OUT_ONE_IN = 5  # of those blocks: holding out more gives a surer count of rounds, for trees of fewer rows
_ROWS_PER_LEAF = 1000  # of the table, for each leaf that a tree of the fallback may have
_FEWEST_FALLBACK_LEAVES = 15
_FALLBACK_LEAF_ROWS = 40  # at least. This and the next two keep it from learning rare categories by heart
_FALLBACK_L2 = 10.0
_CATEGORY_SMOOTHING = 30  # rows. LightGBM never splits off a category with far fewer
_LEAST_COVERED_SHARE = 0.6  # of the rows, by categories that it can split off. Else it gets the column's label means
_LASTING_SHARE = 0.5  # of the last third of the rows, whose category the first third must have had too
_FALLBACK_ROUNDS_FACTOR = 4  # times the teacher's rounds, shared among the outputs: more fit closer, and predict slower

_TRIAL_ROUNDS = 25  # these three make a trial quick rather than accurate
_TRIAL_LEARNING_RATE = 0.2
_TRIAL_LEAVES = 15


def train_teacher(
    training: Examples, validation: Examples, task: Task, settings: ModelSettings, on_round: Callable[[int], None]
) -> Forest:
    """The bootstrap's teacher, boosted until `validation` no longer improves. `on_round` hears each round's number."""
    rounds = settings.trees
    callbacks: list[Callable[..., Any]] = [lambda env: on_round(env.iteration + 1)]
    if _can_stop_early(task, validation.targets):
        callbacks.append(lightgbm.early_stopping(_PATIENCE, verbose=False))
    else:
        rounds = min(rounds, _ROUNDS_WITHOUT_STOPPING)
    training_set = _dataset(training)
    booster = lightgbm.train(
        _parameters(training.dense, task, settings),
        training_set,
        rounds,
        valid_sets=[_dataset(validation, binned_like=training_set)],
        callbacks=callbacks,
    )
    return Forest.from_lightgbm(booster.model_to_string(), task.outputs)


def _can_stop_early(task: Task, validation_targets: Array) -> bool:
    """Not if a class is rare, and too few of the validation rows have it."""
    if not task.rare_share:
        return True
    rare_rows = (task.of_common_class(validation_targets) == 0).sum()
    return bool(rare_rows >= _RARE_TO_STOP_ON)


def refit_teacher(examples: Examples, task: Task, settings: ModelSettings, quick: bool = False) -> Forest:
    """New trees for the teacher, fitted on one thread. The fit is also quick if there are fewer rows than usual.

    No rows are held out, as the latest matter most. The stacker decides how far to trust the late trees.
    """
    share_of_rounds = _QUICK_SHARE if quick or len(examples) < settings.refit_rows - 1 else 1.0
    parameters = _parameters(examples.dense, task, settings) | {
        "learning_rate": settings.refit_learning_rate / share_of_rounds,
        "num_threads": 1,
        "metric": "none",
        "feature_fraction": _REFIT_FEATURE_SHARE,
        "force_col_wise": False,
        "force_row_wise": True,  # faster on one thread
    }
    if task.rare_share:
        parameters["lambda_l2"] = _RARE_L2
    rounds = round(share_of_rounds * settings.refit_trees)
    booster = lightgbm.train(parameters, _dataset(examples), rounds, keep_training_booster=True)
    return Forest.from_lightgbm(booster.model_to_string(), task.outputs)


def fit_fallback(
    examples: ReplayExamples, layout: Layout, task: Task, settings: ModelSettings, rounds: int | None = None
) -> PlainTrees:
    """The bootstrap's fallback: LightGBM as one would fit it by hand. Without `rounds`, it stops early."""
    fit = _FallbackFit(examples, layout, task, settings, quick=False)
    return fit.stopped_early() if rounds is None else fit.on_all_rows(rounds)


def refit_fallback(
    examples: ReplayExamples, layout: Layout, task: Task, settings: ModelSettings, rival: PlainTrees | None, unseen: int
) -> PlainTrees:
    """A quick fit of the fallback, for a learner. It returns the `rival` if that does better on held-out rows.

    The rival is the present trees, which may know more rows than `examples`. They have not seen the latest `unseen`.
    """
    fit = _FallbackFit(examples, layout, task, settings, quick=True)
    trees = fit.stopped_early()
    is_unseen = np.arange(len(examples)) >= len(examples) - unseen
    judged = examples[fit.held_out & is_unseen]
    if rival and _total_loss(rival, judged, task) < _total_loss(trees, judged, task):
        return rival
    return fit.on_all_rows(trees.rounds)


def _total_loss(trees: PlainTrees, examples: ReplayExamples, task: Task) -> float:
    return float(examples.weights @ task.losses(trees.scores(examples.dense, examples.categories), examples.targets))


def _are_passing(categories: Array) -> Array:
    """bool [columns]: whether most of the latest rows have a value that no early row has, as a campaign's id does."""
    early, _, latest = np.array_split(categories, 3)
    shares = [np.isin(late, first).mean() for first, late in zip(early.T, latest.T, strict=True)]
    return np.array(shares) < _LASTING_SHARE


class _FallbackFit:
    """The rows and the parameters for fitting the fallback. The rows are binned once, however many fits follow."""

    def __init__(
        self, examples: ReplayExamples, layout: Layout, task: Task, settings: ModelSettings, quick: bool
    ) -> None:
        self._task = task
        self._known_values, covered_shares = commonest(examples.categories, least_rows=_CATEGORY_SMOOTHING // 2)
        self._hidden = layout.hidden_from_fallback(by_id=covered_shares >= _LEAST_COVERED_SHARE)
        if layout.blueprint.schema.related:
            # Its events are mostly ids, so it needs the entity features, and no ids that only tell the date.
            with suppress(LookupError):
                _, entity_features = layout.locate(Remembered)
                self._hidden[entity_features] = False
            self._known_values[_are_passing(examples.categories)] = NO_CATEGORY
        inputs = plain_inputs(examples.dense, examples.categories, self._hidden, self._known_values)
        self._parameters = _fallback_parameters(inputs, task, settings, quick)
        self._rows = _dataset(Examples(inputs, examples.targets, examples.weights))
        self._rows.set_categorical_feature(list(range(len(self._hidden), inputs.shape[1])))
        self._rows.params = self._parameters
        self._most_rounds = settings.trees * (1 if quick else max(1, _FALLBACK_ROUNDS_FACTOR // task.outputs))
        self._patience = _PATIENCE // 2 if quick else _PATIENCE
        # A few blocks, spread over time and ending with the latest. Single rows would reward trees that learn each
        # regime by heart, and the latest block alone may be one regime.
        block_of_row = np.arange(len(examples))[::-1] * _HELD_OUT_BLOCKS // len(examples)
        self.held_out = block_of_row % _HELD_OUT_ONE_IN == 0
        self._can_stop_early = _can_stop_early(task, examples.targets[self.held_out])

    def stopped_early(self) -> PlainTrees:
        """Trees on the rows that are not held out, boosted while they improve on those that are."""
        training = self._rows.subset(np.flatnonzero(~self.held_out).tolist())
        if not self._can_stop_early:
            return self._trees(lightgbm.train(self._parameters, training, _ROUNDS_WITHOUT_STOPPING))
        validation = self._rows.subset(np.flatnonzero(self.held_out).tolist())
        stopping = lightgbm.early_stopping(self._patience, verbose=False)
        return self._trees(
            lightgbm.train(self._parameters, training, self._most_rounds, [validation], callbacks=[stopping])
        )

    def on_all_rows(self, rounds: int) -> PlainTrees:
        return self._trees(lightgbm.train(self._parameters, self._rows, rounds))

    def _trees(self, booster: lightgbm.Booster) -> PlainTrees:
        return PlainTrees.from_lightgbm(booster.model_to_string(), self._task.outputs, self._hidden, self._known_values)


def _fallback_parameters(inputs: Array, task: Task, settings: ModelSettings, quick: bool) -> dict[str, Any]:
    """LightGBM's parameters for the fallback. Its trees grow with the table."""
    most_leaves = settings.leaves if quick else 2 * settings.leaves + 1
    parameters = _parameters(inputs, task, settings) | {
        "num_leaves": min(max(len(inputs) // _ROWS_PER_LEAF, _FEWEST_FALLBACK_LEAVES), most_leaves),
        "min_data_in_leaf": int(np.clip(len(inputs) // (2 * _FEWEST_LEAVES), 2, _FALLBACK_LEAF_ROWS)),
        "cat_smooth": _CATEGORY_SMOOTHING,
        "feature_fraction": _REFIT_FEATURE_SHARE,
    }
    if not task.loss.log_link:  # there, the teacher's grows with the dispersion
        parameters["lambda_l2"] = _RARE_L2 if task.rare_share else _FALLBACK_L2
    if quick:
        parameters["learning_rate"] = settings.refit_learning_rate
        parameters["num_threads"] = 1
    else:
        parameters["max_bin"] = _FINE_BINS
    return parameters


def trial_trees(
    examples: Examples, task: Task, settings: ModelSettings, changes: dict[str, Any] | None = None
) -> Forest:
    """A few small trees, to tell which features help. `changes` override LightGBM's parameters."""
    parameters = _parameters(examples.dense, task, settings) | {
        "learning_rate": _TRIAL_LEARNING_RATE,
        "num_leaves": _TRIAL_LEAVES,
        "seed": 0,  # so that the user's seed does not change the schema
    }
    booster = lightgbm.train(parameters | (changes or {}), _dataset(examples), _TRIAL_ROUNDS)
    return Forest.from_lightgbm(booster.model_to_string(), task.outputs)


def _dataset(examples: Examples, binned_like: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
    """The examples as LightGBM takes them: with a class's index in place of one-hot targets."""
    targets = examples.targets
    labels = targets[:, 0] if targets.shape[1] == 1 else targets.argmax(axis=1)
    # LightGBM cannot fit rows whose weights are all zero.
    weights = None if (examples.weights == 1).all() else examples.weights + 1e-9
    return lightgbm.Dataset(examples.dense, labels, binned_like, weights)


def monotone_constraints(task: Task, features: int) -> dict[str, Any]:
    """LightGBM's parameter that holds columns to their directions, for features that begin with the numeric columns."""
    if not task.directions:
        return {}
    unconstrained = [0] * (features - len(task.directions))
    return {"monotone_constraints": [*task.directions, *unconstrained]}


def _parameters(dense: Array, task: Task, settings: ModelSettings) -> dict[str, Any]:
    """LightGBM's parameters for the bootstrap's teacher on `dense` [rows, features]. The other fits start from them."""
    rows, features = dense.shape
    parameters = {
        "num_leaves": settings.leaves,
        "learning_rate": settings.teacher_learning_rate,
        "min_data_in_leaf": int(np.clip(rows // _FEWEST_LEAVES, 2, _LEAF_ROWS)),
        "lambda_l2": _L2 * task.dispersion,
        "max_delta_step": task.loss.largest_leaf,  # a pure leaf would else be sure of itself
        "max_bin": _FINE_BINS if task.rare_share else _BINS,  # a rare class lives in the tails, which few bins blur
        "bin_construct_sample_cnt": _BINNING_ROWS,
        "feature_pre_filter": False,  # else a table with nothing to split on is an error
        "seed": settings.seed,
        "num_threads": 1 if rows < _ROWS_FOR_THREADS else 0,  # 0 is all
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    return task.loss.objective(task.outputs) | monotone_constraints(task, features) | parameters
