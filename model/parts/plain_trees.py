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
from .forest import BLOCK_ROWS, LEFT, RIGHT, Forest, branch

MOST_CATEGORIES = 1023  # of a column; any other is read as missing, which goes right at every split
NO_CATEGORY = np.iinfo(np.uint32).max  # fills the unused places in `known`


@dataclass(frozen=True)
class PlainTrees:
    """Their inputs are the dense features, and then a code for each categorical column."""

    forest: Forest  # at a split on a category, the threshold is a row of `goes_left`
    hidden: Array  # bool [dense features]: read as missing
    known: Array  # [columns, codes]: sorted. A category's code is its place here
    goes_left: Array  # uint8 [splits on categories, bytes]: a bit for each code

    @classmethod
    def from_lightgbm(cls, model_text: str, outputs: int, hidden: Array, known: Array) -> "PlainTrees":
        """Read `Booster.model_to_string()` of a model that was trained on `plain_inputs`."""
        forest = Forest.from_lightgbm(model_text, outputs)
        # Each tree lists the codes that go left as bit sets of 32-bit words, and the boundaries between the sets.
        sets: list[Array] = []
        for boundaries, words in re.findall("\ncat_boundaries=(.*)\ncat_threshold=(.*)", model_text):
            inner_boundaries = np.array(boundaries.split(), int)[1:-1]
            sets += np.split(np.array(words.split(), "<u4"), inner_boundaries)
        goes_left = np.zeros((len(sets), max(map(len, sets), default=1)), "<u4")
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
        goes_left = self.goes_left if len(self.goes_left) else np.zeros((1, 1), np.uint8)  # as every split reads it
        nodes = forest.features, forest.thresholds, forest.children
        leaves = _descend(inputs, len(self.hidden), goes_left, forest.roots, forest.depths, *nodes)
        return forest.scores_at(leaves)


def commonest(categories: Array, least_rows: int) -> tuple[Array, Array]:
    """Choose the `known` categories from hashes [n, columns]: the commonest of those that have `least_rows`.

    Also returns the share of the rows that they cover in each column.
    """
    known = np.full((categories.shape[1], MOST_CATEGORIES), NO_CATEGORY, np.uint32)
    covered_shares = np.zeros(len(known))
    for column, hashes in enumerate(categories.astype(np.uint32).T):
        distinct, counts = np.unique(hashes, return_counts=True)
        commonest_first = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
        kept = commonest_first[counts[commonest_first] >= least_rows]
        known[column, : len(kept)] = np.sort(distinct[kept])
        covered_shares[column] = counts[kept].sum() / len(hashes)
    return known, covered_shares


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
            place = min(np.searchsorted(known[column], categories[row, column]), known.shape[1] - 1)
            inputs[row, len(hidden) + column] = place if known[column, place] == categories[row, column] else np.nan
    return inputs


@compiled(nogil=True)
def _descend(
    inputs: Array,
    first_code: int,
    goes_left: Array,
    roots: Array,
    depths: Array,
    features: Array,
    thresholds: Array,
    children: Array,
) -> Array:
    """The leaves [trees, n] of the rows of `inputs`, whose columns from `first_code` on are the categories' codes.

    Many rows go down a tree level by level, and each step works out both kinds of split, so that nothing jumps.
    """
    codes = 8 * goes_left.shape[1]
    nodes = np.empty((len(roots), len(inputs)), np.uint32)
    for start in range(0, len(inputs), BLOCK_ROWS):
        block = inputs[start : start + BLOCK_ROWS]
        for tree in range(len(roots)):
            reached = nodes[tree, start : start + BLOCK_ROWS]
            for row in range(len(block)):
                reached[row] = roots[tree]
            for _ in range(depths[tree]):
                for row in range(len(block)):
                    node = reached[row]
                    value = block[row, features[node]]
                    on_category = features[node] >= first_code
                    has_bit = on_category & (value < codes)  # never for NaN
                    code = np.uint32(value if has_bit else 0)
                    split = np.uint32(thresholds[node] if on_category else 0)
                    is_in_set = has_bit & (goes_left[split, code >> 3] >> (code & 7) & 1 == 1)
                    side_of_category = np.uint8(LEFT if is_in_set else RIGHT)
                    reached[row] = children[node, side_of_category if on_category else branch(value, thresholds[node])]
    return nodes
