"""Trees on the columns as they came, with LightGBM's own splits on categories. No recent label reaches them.

They are the fallback: one of the floor's predictors. A category reaches them as a code: its place among the
commonest categories of its column, which are `known` by the low 32 bits of their hashes.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array, State, nest, section, without
from ..axes import Axes, carry
from ..compiled import compiled
from ..features.layout import Layout
from .forest import LEFT, RIGHT, Forest, branch

MOST_CATEGORIES = 255  # of a column; any other is read as missing, which goes right at every split
NO_CATEGORY = np.iinfo(np.uint32).max  # fills the unused places in `known`
SET_BYTES = 32  # of a set of codes, with a bit for each


@dataclass(frozen=True)
class PlainTrees:
    """Their inputs are the dense features, and then a code for each categorical column."""

    forest: Forest  # at a split on a category, the threshold is a row of `goes_left`
    hidden: Array  # bool [dense features]: read as missing
    known: Array  # [columns, MOST_CATEGORIES]: sorted. A category's code is its place here
    goes_left: Array  # uint8 [splits on categories, SET_BYTES]: a bit for each code

    @classmethod
    def from_lightgbm(cls, model_text: str, outputs: int, hidden: Array, known: Array) -> "PlainTrees":
        """Read `Booster.model_to_string()` of a model that was trained on `plain_inputs`."""
        forest = Forest.from_lightgbm(model_text, outputs)
        # Each tree lists the codes that go left as bit sets of 32-bit words, and the boundaries between the sets.
        sets: list[Array] = []
        for boundaries, words in re.findall("\ncat_boundaries=(.*)\ncat_threshold=(.*)", model_text):
            inner_boundaries = np.array(boundaries.split(), int)[1:-1]
            sets += np.split(np.array(words.split(), "<u4"), inner_boundaries)
        goes_left = np.zeros((len(sets), SET_BYTES // 4), "<u4")
        for row, words in zip(goes_left, sets, strict=True):
            row[: len(words)] = words
        on_category = forest.features >= len(hidden)
        # A tree lists its sets in the order of its splits.
        forest.thresholds[on_category] = np.arange(on_category.sum())
        return cls(forest, hidden, known, goes_left.view(np.uint8))

    @property
    def rounds(self) -> int:
        """How many rounds of boosting made them."""
        return int(np.count_nonzero(self.forest.outputs == 0))

    def state(self) -> State:
        return nest(forest=self.forest.state()) | without(vars(self), "forest")

    @classmethod
    def restore(cls, state: State) -> "PlainTrees":
        return cls(Forest(**section(state, "forest")), **without(state, "forest"))

    def with_columns(self, old: Layout, new: Layout) -> "PlainTrees":
        """These trees for a model whose layout has changed from `old` to `new`. They do not read what is added."""
        state = carry(self.state(), self._axes(old), self._axes(new))
        carried = PlainTrees.restore(state)
        return replace(carried, forest=carried.forest.without_dropped_splits())

    def _axes(self, layout: Layout) -> dict[str, Axes]:
        """The layout of `state` for a model with that layout."""
        coded = layout.blueprint.schema.category_names
        inputs = [*layout.features, *coded]
        return nest(forest=self.forest.axes(inputs, layout.blueprint.task.outputs)) | {
            "hidden": Axes(layout.features, fill=True),
            "known": Axes(coded, "codes", fill=NO_CATEGORY),
        }

    def scores(self, dense: Array, categories: Array) -> Array:
        """Raw scores [n, outputs], for the dense features and the categories' hashes [n, columns]."""
        forest = self.forest
        inputs = plain_inputs(dense, categories, self.hidden, self.known)
        nodes = forest.features, forest.thresholds, forest.children, forest.values
        return _scores(inputs, len(self.hidden), self.goes_left, forest.roots, forest.outputs, *nodes)


def commonest(categories: Array) -> tuple[Array, Array]:
    """Choose the `known` categories from hashes [n, columns]. Also returns whether each column has no others."""
    known = np.full((categories.shape[1], MOST_CATEGORIES), NO_CATEGORY, np.uint32)
    is_complete = np.zeros(len(known), bool)
    for column, hashes in enumerate(categories.T):
        distinct, counts = np.unique(hashes, return_counts=True)
        commonest_first = np.argsort(-counts, kind="stable")
        kept = np.sort(distinct[commonest_first[:MOST_CATEGORIES]])
        known[column, : len(kept)] = kept
        is_complete[column] = len(kept) == len(distinct)
    return known, is_complete


def plain_inputs(dense: Array, categories: Array, hidden: Array, known: Array) -> Array:
    """The trees' inputs, float32 [n, features + columns]: the dense features, and then the categories' codes."""
    return _inputs(np.ascontiguousarray(dense), categories.astype(np.uint32, order="C"), hidden, known)


@compiled(nogil=True)
def _inputs(dense: Array, categories: Array, hidden: Array, known: Array) -> Array:
    """Each row's dense features and then its categories' codes. A hidden feature or an unknown category is NaN."""
    inputs = np.empty((len(dense), len(hidden) + len(known)), np.float32)
    for row in range(len(dense)):
        for feature in range(len(hidden)):
            inputs[row, feature] = np.nan if hidden[feature] else dense[row, feature]
        for column in range(len(known)):
            place = min(np.searchsorted(known[column], categories[row, column]), MOST_CATEGORIES - 1)
            inputs[row, len(hidden) + column] = place if known[column, place] == categories[row, column] else np.nan
    return inputs


@compiled(inline="always")
def _category_branch(goes_left: Array, split: int, code: float) -> np.uint8:
    """LEFT if the code's bit is set in that split's row of `goes_left`. Any other code, or none, goes RIGHT."""
    if np.isnan(code):
        return np.uint8(RIGHT)
    byte = goes_left[split, int(code) >> 3]
    bit = (byte >> (int(code) & 7)) & 1
    return np.uint8(LEFT if bit else RIGHT)


@compiled(nogil=True)
def _scores(
    inputs: Array,
    first_code: int,
    goes_left: Array,
    roots: Array,
    outputs: Array,
    features: Array,
    thresholds: Array,
    children: Array,
    values: Array,
) -> Array:
    """Scores [n, outputs], by walking each row down each tree. The inputs from `first_code` on are categories."""
    scores = np.zeros((len(inputs), outputs.max() + 1))
    for tree in range(len(roots)):
        for row in range(len(inputs)):
            node = np.uint32(roots[tree])
            while children[node, LEFT] != node:
                value = inputs[row, features[node]]
                if features[node] < first_code:
                    side = branch(value, thresholds[node])
                else:
                    side = _category_branch(goes_left, int(thresholds[node]), value)
                node = children[node, side]
            scores[row, outputs[tree]] += values[node]
    return scores
