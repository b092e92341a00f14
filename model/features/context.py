"""A request's context as a short vector, such that like contexts lie close together.

The context is the columns that do not describe the candidate. The vector is the Nyström map of a kernel (Williams and
Seeger, 2001): a row's likeness to some sampled rows, called landmarks, whitened and turned to its principal axes. The
kernel adds up each column's likeness, and a little of the likeness of all the columns at once. Three segments give two
axes, and sixteen numbers over a hundred.
"""

import numpy as np

from ..arrays import Array, State
from ..column_map import ColumnMap, destinations
from ..compiled import compiled
from ..data.schema import Rows, Schema

# More of each of these three tells finer contexts apart, and costs more CPU.
_SAMPLED_ROWS = 4096  # on which the map is fitted
_LANDMARKS = 256
_MOST_AXES = 127  # 128 with the constant
_MOST_VALUES = 64  # of a category. One with more, such as the user, is left to the Kalman factors
_JOINT_SHARE = 0.15  # of the kernel. More learns effects of several columns together sooner, and those of one later
_NUMBER_WIDTH = 8.0  # the squared gap, in variances, at which two numbers' likeness halves
_NUMBER_LIKENESS = 0.5  # of two equal numbers, beside 1 for two equal categories
_LEAST_AXIS = 1e-3  # a share of the first axis's variance. A weaker axis is dropped
_LEAST_EIGENVALUE = 1e-5  # a share of the largest. Whitening a smaller one would magnify float32's rounding
_FURTHEST_DEVIATIONS = 4.0  # of a number, so that an outlier is still like some landmark


class ContextEmbedding:
    """Its `state` has these arrays.

    numeric, categorical   the places of the context's columns among the rows' numbers and categories
    scales                 [(mean, standard deviation), numeric]
    numbers, categories    the landmarks' values, [columns, landmarks]
    width                  [1]: the squared distance over which the joint likeness falls by a factor of e
    centre, axes           the mean likeness [landmarks], and the map from there [landmarks, axes]
    """

    def __init__(self, state: State) -> None:
        self.state = state

    @classmethod
    def fit(cls, schema: Schema, rows: Rows) -> "ContextEmbedding":
        """Choose the context's columns, the landmarks and the axes, on a sample of `rows`."""
        shuffled = np.random.default_rng(0).permutation(len(rows))
        sample = rows[shuffled[:_SAMPLED_ROWS]]
        embedding = cls(_context_columns(schema, sample))
        numbers, categories = embedding._columns(sample)

        all_columns = np.hstack([numbers.view(np.uint32), categories])
        _, distinct_rows = np.unique(all_columns, axis=0, return_index=True)
        landmarks = np.sort(distinct_rows)[:_LANDMARKS]
        embedding.state["numbers"] = numbers[landmarks].T.copy()
        embedding.state["categories"] = categories[landmarks].T.copy()
        embedding.state["width"] = np.array([_total_variance(numbers, categories)], np.float32)

        likeness = embedding._likeness(numbers, categories).astype(np.float64)
        centre = likeness.mean(axis=0)
        axes = _principal_axes(likeness - centre, among_landmarks=likeness[landmarks])
        embedding.state["centre"] = centre.astype(np.float32)
        embedding.state["axes"] = axes.astype(np.float32, order="C")
        return embedding

    def state_with_columns(self, columns: ColumnMap) -> State:
        """The state after a change of columns. A dropped category is left out; a dropped number reads as its mean."""
        categorical = destinations(columns.categories, self.state["categorical"])
        kept = categorical >= 0
        return self.state | {
            "numeric": destinations(columns.numbers, self.state["numeric"]),
            "categorical": categorical[kept],
            "categories": self.state["categories"][kept],
        }

    @property
    def size(self) -> int:
        """The length of the vector: a constant, and the axes."""
        return 1 + self.state["axes"].shape[1]

    def __call__(self, rows: Rows) -> Array:
        """Embed each row's context: float32 [n, `size`], a 1 and then the axes, whose variances add up to 1."""
        numbers, categories = self._columns(rows)
        # A request's candidates follow each other, so each run of equal contexts is embedded once.
        starts_run = np.ones(len(rows), bool)
        starts_run[1:] = (numbers[1:] != numbers[:-1]).any(axis=1) | (categories[1:] != categories[:-1]).any(axis=1)
        likeness = self._likeness(numbers[starts_run], categories[starts_run])
        embedded = np.ones((len(likeness), self.size), np.float32)
        embedded[:, 1:] = (likeness - self.state["centre"]) @ self.state["axes"]
        run_of_row = starts_run.cumsum() - 1
        return embedded[run_of_row]

    def _columns(self, rows: Rows) -> tuple[Array, Array]:
        """The context's standardised numbers [n, numeric], and its categories [n, categorical]."""
        numbers = standardised(rows.numbers, self.state["numeric"], self.state["scales"], _FURTHEST_DEVIATIONS)
        return numbers, rows.categories.take(self.state["categorical"], axis=1)

    def _likeness(self, numbers: Array, categories: Array) -> Array:
        """The kernel between each row and each landmark, [n, landmarks]."""
        return _kernel(numbers, categories, self.state["numbers"], self.state["categories"], self.state["width"][0])


def _context_columns(schema: Schema, rows: Rows) -> State:
    """The places of the columns that vary in `rows` and are not the candidate's, and the scales of the numeric ones."""
    not_context = {*schema.candidates, schema.position}
    numeric = []
    for place, name in enumerate(schema.numeric):
        if name not in not_context and len(np.unique(rows.numbers[:, place])) > 1:
            numeric.append(place)
    categorical = []
    for place, name in enumerate(schema.category_names):
        if name not in not_context and 1 < len(np.unique(rows.categories[:, place])) <= _MOST_VALUES:
            categorical.append(place)
    numbers = rows.numbers[:, numeric].astype(np.float64)
    deviations = np.nanstd(numbers, axis=0) + 1e-30  # never 0
    return {
        "numeric": np.array(numeric, int),
        "categorical": np.array(categorical, int),
        "scales": np.array([np.nanmean(numbers, axis=0), deviations]),
    }


def _total_variance(numbers: Array, categories: Array) -> float:
    """The sum of the columns' variances, but never 0. A category's is that of its one-hot coding: its Gini impurity."""
    impurity = 0
    for column in categories.T:
        _, counts = np.unique(column, return_counts=True)
        impurity += 1 - ((counts / len(column)) ** 2).sum()
    return max(numbers.var(axis=0).sum() + impurity, 1e-6)


def _principal_axes(centred_likeness: Array, among_landmarks: Array) -> Array:
    """The matrix [landmarks, axes] that takes `centred_likeness` [n, landmarks] to its Nyström map's principal axes.

    The strongest axis comes first, and their variances add up to 1. `among_landmarks` is [landmarks, landmarks].
    """
    eigenvalues, eigenvectors = np.linalg.eigh(among_landmarks)  # in rising order
    kept = eigenvalues > _LEAST_EIGENVALUE * eigenvalues[-1]
    whitening = eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])
    mapped = centred_likeness @ whitening

    variances, directions = np.linalg.eigh(mapped.T @ mapped / len(mapped))
    variances = variances[::-1]
    directions = directions[:, ::-1]
    least_variance = max(_LEAST_AXIS * variances[0], 1e-9)  # a constant context has no axis
    count = min(_MOST_AXES, int((variances > least_variance).sum()))
    return whitening @ directions[:, :count] / np.sqrt(variances[:count].sum() or 1.0)


@compiled(nogil=True)
def standardised(numbers: Array, columns: Array, scales: Array, furthest: float) -> Array:
    """Some `columns` of `numbers` as standard scores, clipped to `furthest`: float32 [n, columns].

    `scales` is [(mean, standard deviation), columns]. A missing number gives 0, and so does a dropped column, -1.
    """
    scores = np.zeros((len(numbers), len(columns)), np.float32)
    for row in range(len(numbers)):
        for place, column in enumerate(columns):
            if column < 0:
                continue
            score = (numbers[row, column] - scales[0, place]) / scales[1, place]
            if not np.isnan(score):
                scores[row, place] = min(max(score, -furthest), furthest)
    return scores


@compiled(nogil=True, error_model="numpy")
def _kernel(
    numbers: Array, categories: Array, landmark_numbers: Array, landmark_categories: Array, width: float
) -> Array:
    """The likeness of each row to each landmark, float32 [n, landmarks]. The landmarks are [columns, landmarks].

    It is the mean of a kernel for each column (Cauchy for a number, equality for a category), mixed with a Gaussian
    kernel on all the columns at once.
    """
    landmarks = landmark_numbers.shape[1]
    columns = len(landmark_numbers) + len(landmark_categories)
    column_share = np.float32((1 - _JOINT_SHARE) / max(columns, 1))
    number_scale = column_share * np.float32(_NUMBER_LIKENESS * _NUMBER_WIDTH)
    one_hot_distance = np.float32(2)  # squared, between two different categories
    likeness = np.zeros((len(numbers), landmarks), np.float32)
    squared_distances = np.empty(landmarks, np.float32)
    for row in range(len(numbers)):
        squared_distances[:] = 0
        for column in range(len(landmark_numbers)):
            for landmark in range(landmarks):
                squared_gap = (numbers[row, column] - landmark_numbers[column, landmark]) ** 2
                squared_distances[landmark] += squared_gap
                likeness[row, landmark] += number_scale / (np.float32(_NUMBER_WIDTH) + squared_gap)
        for column in range(len(landmark_categories)):
            for landmark in range(landmarks):
                same = np.float32(categories[row, column] == landmark_categories[column, landmark])
                squared_distances[landmark] += one_hot_distance * (np.float32(1) - same)
                likeness[row, landmark] += column_share * same
        for landmark in range(landmarks):
            likeness[row, landmark] += np.float32(_JOINT_SHARE) * np.exp(-squared_distances[landmark] / width)
    return likeness
