"""Trees on the columns as they came, with LightGBM's own splits on categories. No recent label reaches them."""

import re
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, State, nest, section, without
from ..column_map import ADDED, ColumnMap, taken
from ..compiled import compiled
from .forest import Forest

MOST_CATEGORIES = 255  # of a column; any other is read as missing, which goes right at every split
_NO_CATEGORY = np.iinfo(np.uint32).max


@dataclass(frozen=True)
class PlainTrees:
    """Their inputs are the dense features, and then a code for each categorical column."""

    forest: Forest  # at a split on a category, the threshold is a row of `goes_left`
    hidden: Array  # bool [dense features]: read as missing
    known: Array  # [columns, MOST_CATEGORIES]: sorted. A category's code is its place here
    goes_left: Array  # uint8 [splits, 32]: a bit for each code

    @classmethod
    def from_lightgbm(cls, model_text: str, outputs: int, hidden: Array, known: Array) -> "PlainTrees":
        forest, sets = Forest.from_lightgbm(model_text, outputs), []
        for edges, words in re.findall("\ncat_boundaries=(.*)\ncat_threshold=(.*)", model_text):
            sets += np.split(np.array(words.split(), "<u4"), np.array(edges.split(), int)[1:-1])
        goes_left = np.zeros((len(sets), 8), "<u4")
        for row, words in zip(goes_left, sets, strict=True):
            row[: len(words)] = words
        on_category = forest.features >= len(hidden)
        # A tree lists its sets in the order of its splits.
        forest.thresholds[on_category] = np.arange(on_category.sum())
        return cls(forest, hidden, known, goes_left.view(np.uint8))

    def state(self) -> State:
        return nest(forest=self.forest.state()) | without(vars(self), "forest")

    @classmethod
    def restore(cls, state: State) -> "PlainTrees":
        return cls(Forest(**section(state, "forest")), **without(state, "forest"))

    def with_columns(self, columns: ColumnMap) -> "PlainTrees":
        categories = np.where(columns.categories < len(self.known), columns.categories, ADDED)
        features = np.append(columns.features, np.where(categories == ADDED, ADDED, len(self.hidden) + categories))
        hidden, known = (
            taken(self.hidden, columns.features, fill=True),
            taken(self.known, categories, fill=_NO_CATEGORY),
        )
        return PlainTrees(self.forest.with_columns(features, columns), hidden, known, self.goes_left)

    def scores(self, dense: Array, categories: Array) -> Array:
        """Raw scores [n, outputs]."""
        forest, inputs = self.forest, plain_inputs(dense, categories, self.hidden, self.known)
        nodes = forest.features, forest.thresholds, forest.children, forest.values
        return _scores(inputs, len(self.hidden), self.goes_left, forest.roots, forest.outputs, *nodes)


def commonest(categories: Array) -> tuple[Array, Array]:
    """The `known` categories of each column, and whether those are all that it has."""
    known = np.full((categories.shape[1], MOST_CATEGORIES), _NO_CATEGORY, np.uint32)
    whole = np.zeros(len(known), bool)
    for column, own in enumerate(categories.T):
        values, counts = np.unique(own, return_counts=True)
        kept = np.sort(values[np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]])
        known[column, : len(kept)], whole[column] = kept, len(kept) == len(values)
    return known, whole


def plain_inputs(dense: Array, categories: Array, hidden: Array, known: Array) -> Array:
    return _inputs(np.ascontiguousarray(dense), categories.astype(np.uint32, order="C"), hidden, known)


@compiled(nogil=True)
def _inputs(dense: Array, categories: Array, hidden: Array, known: Array) -> Array:
    """A category's code is its place among its column's `known` ones, or NaN."""
    inputs = np.empty((len(dense), len(hidden) + len(known)), np.float32)
    for row in range(len(dense)):
        for feature in range(len(hidden)):
            inputs[row, feature] = np.nan if hidden[feature] else dense[row, feature]
        for column in range(len(known)):
            place = min(np.searchsorted(known[column], categories[row, column]), MOST_CATEGORIES - 1)
            inputs[row, len(hidden) + column] = place if known[column, place] == categories[row, column] else np.nan
    return inputs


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
    scores = np.zeros((len(inputs), outputs.max() + 1))
    for tree in range(len(roots)):
        for row in range(len(inputs)):
            node = np.uint32(roots[tree])
            while children[node, 0] != node:
                value = inputs[row, features[node]]
                if features[node] < first_code:
                    side = (value > thresholds[node]) + 2 * (value != value)
                elif value != value:
                    side = 1
                else:
                    side = 1 - (goes_left[int(thresholds[node]), int(value) >> 3] >> (int(value) & 7) & 1)
                node = children[node, side]
            scores[row, outputs[tree]] += values[node]
    return scores
