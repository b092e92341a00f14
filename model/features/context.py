"""A request's context as a short vector, such that like contexts lie close together.

It is the Nyström map of a kernel, turned to its principal axes. The kernel adds up each column's own likeness, and a
little of the likeness of all the columns at once. Three segments give two axes, and sixteen numbers over a hundred.
"""

import numpy as np

from ..arrays import Array, State
from ..column_map import ColumnMap, destinations
from ..compiled import compiled
from ..data.schema import Rows, Schema

_LANDMARKS, _MOST_AXES, _SAMPLED = 256, 127, 4096
_MOST_VALUES = 64  # of a category. One with more, such as the user, is left to the Kalman factors
_JOINT_SHARE = 0.15  # of the kernel
_LEAST_AXIS = 1e-3  # a share of the first axis's variance
_FURTHEST = 4.0  # in standard deviations


class ContextEmbedding:
    def __init__(self, state: State) -> None:
        self.state = state

    @classmethod
    def fit(cls, schema: Schema, rows: Rows) -> "ContextEmbedding":
        random, others = np.random.default_rng(0), {*schema.candidates, schema.position}
        rows = rows[random.permutation(len(rows))[:_SAMPLED]]
        numeric = [place for place, name in enumerate(schema.numeric) if name not in others]
        numeric = [place for place in numeric if len(np.unique(rows.numbers[:, place])) > 1]
        varieties = {
            name: len(np.unique(own)) for name, own in zip(schema.category_names, rows.categories.T, strict=True)
        }
        categorical = [
            p for p, name in enumerate(varieties) if name not in others and 1 < varieties[name] <= _MOST_VALUES
        ]
        numbers = rows.numbers[:, numeric].astype(np.float64)
        own = cls(
            {
                "numeric": np.array(numeric, int),
                "categorical": np.array(categorical, int),
                "scales": np.array([np.nanmean(numbers, axis=0), np.nanstd(numbers, axis=0) + 1e-30]),
            }
        )
        numbers, categories = own._columns(rows)
        distinct = np.unique(np.hstack([numbers.view(np.uint32), categories]), axis=0, return_index=True)[1]
        chosen = np.sort(distinct)[:_LANDMARKS]
        unlike = sum(1 - ((np.unique(column, return_counts=True)[1] / len(rows)) ** 2).sum() for column in categories.T)
        own.state |= {"numbers": numbers[chosen].T.copy(), "categories": categories[chosen].T.copy()}
        own.state["width"] = np.array([max(numbers.var(axis=0).sum() + unlike, 1e-6)], np.float32)
        likeness = own._likeness(numbers, categories).astype(np.float64)
        sizes, directions = np.linalg.eigh(likeness[chosen])
        whitening = directions[:, (kept := sizes > 1e-5 * sizes[-1])] / np.sqrt(sizes[kept])
        mapped = (likeness - (centre := likeness.mean(axis=0))) @ whitening
        sizes, directions = (own[..., ::-1] for own in np.linalg.eigh(mapped.T @ mapped / len(mapped)))
        count = min(_MOST_AXES, int((sizes > max(_LEAST_AXIS * sizes[0], 1e-9)).sum()))
        axes = whitening @ directions[:, :count] / np.sqrt(sizes[:count].sum() or 1.0)
        own.state |= {"centre": centre.astype(np.float32), "axes": axes.astype(np.float32, order="C")}
        return own

    def state_with_columns(self, columns: ColumnMap) -> State:
        categorical = destinations(columns.categories, self.state["categorical"])
        own = {"categorical": categorical[categorical >= 0], "categories": self.state["categories"][categorical >= 0]}
        return self.state | own | {"numeric": destinations(columns.numbers, self.state["numeric"])}

    @property
    def size(self) -> int:
        return 1 + self.state["axes"].shape[1]

    def __call__(self, rows: Rows) -> Array:
        """float32 [n, `size`]: a 1, and then the axes, whose variances add up to 1."""
        numbers, categories = self._columns(rows)
        new = np.ones(len(rows), bool)  # a request's candidates follow each other
        new[1:] = (numbers[1:] != numbers[:-1]).any(axis=1) | (categories[1:] != categories[:-1]).any(axis=1)
        likeness = self._likeness(numbers[new], categories[new])
        embedded = np.ones((len(likeness), self.size), np.float32)
        embedded[:, 1:] = (likeness - self.state["centre"]) @ self.state["axes"]
        return embedded[new.cumsum() - 1]

    def _columns(self, rows: Rows) -> tuple[Array, Array]:
        numbers = standardised(rows.numbers, self.state["numeric"], self.state["scales"], _FURTHEST)
        return numbers, rows.categories.take(self.state["categorical"], axis=1)

    def _likeness(self, numbers: Array, categories: Array) -> Array:
        return _kernel(numbers, categories, self.state["numbers"], self.state["categories"], self.state["width"][0])


@compiled(nogil=True)
def standardised(numbers: Array, columns: Array, scales: Array, furthest: float) -> Array:
    """float32 [n, columns]. A missing number is the mean, and so is that of the column -1, which was dropped."""
    found = np.zeros((len(numbers), len(columns)), np.float32)
    for row in range(len(numbers)):
        for place, column in enumerate(columns):
            value = (numbers[row, column] - scales[0, place]) / scales[1, place] if column >= 0 else np.nan
            if not np.isnan(value):
                found[row, place] = min(max(value, -furthest), furthest)
    return found


@compiled(nogil=True, error_model="numpy")
def _kernel(numbers: Array, categories: Array, their_numbers: Array, their_categories: Array, width: float) -> Array:
    """[n, landmarks]"""
    f, count = np.float32, their_numbers.shape[1]
    found, distances = np.zeros((len(numbers), count), f), np.empty(count, f)
    each = f((1 - _JOINT_SHARE) / max(len(their_numbers) + len(their_categories), 1))
    for row in range(len(numbers)):
        distances[:] = 0
        for column in range(len(their_numbers)):
            for landmark in range(count):
                squared = (numbers[row, column] - their_numbers[column, landmark]) ** 2
                distances[landmark] += squared
                found[row, landmark] += each * f(4) / (f(8) + squared)
        for column in range(len(their_categories)):
            for landmark in range(count):
                same = f(categories[row, column] == their_categories[column, landmark])
                distances[landmark] += f(2) - f(2) * same
                found[row, landmark] += each * same
        for landmark in range(count):
            found[row, landmark] += f(_JOINT_SHARE) * np.exp(-distances[landmark] / width)
    return found
