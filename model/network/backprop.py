"""GBDT2NN and CatNN in NumPy, with their gradients written out.

The torch modules define the model and train it offline. These do the same sums for a live model at a
fraction of the cost, and the tests hold them to torch's results and to autograd.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, section, side_by_side
from ..compiled import compiled
from ..features.numbers import quantiles

_FEWEST_FOR_BLAS = 3  # rows; for fewer, calling it takes longer than the sums


class Layers:
    """Grouped linear layers, [groups, n, inputs] -> [groups, n, outputs], with ReLU between them."""

    def __init__(self, weights: State, gradients: State) -> None:
        names = [(f"{depth}.weight", f"{depth}.bias") for depth in range(len(weights) // 2)]
        self._weights = [(weights[weight], weights[bias]) for weight, bias in names]
        self._gradients = [(gradients[weight], gradients[bias]) for weight, bias in names]

    def forward(self, inputs: Array) -> list[Array]:
        """Each layer's input, and last the output."""
        values = [inputs]
        for depth, (weight, bias) in enumerate(self._weights, 1):
            if inputs.shape[1] < _FEWEST_FOR_BLAS:
                values.append(_layer(values[-1], weight, bias, depth < len(self._weights)))
            else:
                values.append(values[-1] @ weight)
                _activate(values[-1], bias, depth < len(self._weights))
        return values

    def backward(self, values: list[Array], upstream: Array) -> Array:
        """Fill in the gradients. Returns the gradient at the first layer's output."""
        for depth in reversed(range(len(self._weights))):
            by_weight, by_bias = self._gradients[depth]
            _back_through_activation(upstream, values[depth + 1], by_bias, depth + 1 < len(self._weights))
            np.matmul(values[depth].mT, upstream, out=by_weight)
            if depth:
                upstream = upstream @ self._weights[depth][0].mT
        return upstream


class Pass(NamedTuple):
    """A branch's scores [n, outputs], and what its backward pass needs."""

    scores: Array
    values: list[Array]


class Gbdt2nnBranch:
    def __init__(self, weights: State, gradients: State, constants: State) -> None:
        self._weights, self._gradients, self._constants = weights, gradients, constants
        self._layers = Layers(section(weights, "layers"), section(gradients, "layers"))

    def forward(self, dense: Array) -> Pass:
        fixed, weights = self._constants, self._weights
        encoding = fixed["encoding.centres"], fixed["encoding.slopes"], fixed["encoding.limit"][0]
        values = self._layers.forward(_encode(dense, fixed["feature_index"], *encoding))
        return Pass(
            _read_out(values[-1], weights["readout.weight"], weights["readout.bias"], fixed["group_outputs"]), values
        )

    def backward(self, forward: Pass, upstream: Array) -> None:
        by_group = (self._constants["group_outputs"] @ upstream.T)[:, :, None]
        self._gradients["readout.weight"][:] = forward.values[-1].mT @ by_group
        self._gradients["readout.bias"][:] = by_group.sum(axis=1, keepdims=True)
        self._layers.backward(forward.values, by_group * self._weights["readout.weight"].mT)


class CatnnBranch:
    def __init__(self, weights: State, gradients: State) -> None:
        self._weights, self._gradients = weights, gradients
        self._deep = Layers(section(weights, "deep"), section(gradients, "deep"))
        self._outputs = len(weights["bias"])
        # With one output, each dimension of FM's pairs weighs 1. The deep input's width is at least their number.
        self._pair_weights = weights.get("class_weights", np.ones((weights["deep.0.weight"].shape[1], 1), np.float32))

    def forward(self, table: Array, slots: Array) -> Pass:
        embeddings, linear, sums, pairs = _look_up(table, slots, self._outputs)
        deep = self._deep.forward(embeddings.reshape(1, len(slots), slots.shape[1] * embeddings.shape[2]))
        scores = _add_up(linear, self._weights["bias"], pairs, self._pair_weights, deep[-1])
        return Pass(scores, [embeddings, sums, pairs, *deep])

    def backward(self, forward: Pass, upstream: Array) -> Array:
        """Returns the gradient of each looked-up row: [n * fields, outputs + embedding]."""
        embeddings, sums, pairs, *deep = forward.values
        self._gradients["bias"][:] = upstream.sum(axis=0)
        if "class_weights" in self._gradients:
            self._gradients["class_weights"][:] = pairs.T @ upstream
        by_deep = self._deep.backward(deep, upstream[None].copy()) @ self._weights["deep.0.weight"].mT
        by_pairs = upstream @ self._pair_weights[: pairs.shape[1]].T
        return _row_gradients(embeddings, sums, upstream, by_pairs, by_deep.reshape(embeddings.shape))


def fit_ramps(centres: Array, slopes: Array, column: Array, pieces: int) -> None:
    """One feature's. Each ramp runs from -1 to 1 between two quantiles. With no pieces, it is standardised."""
    present = column[~np.isnan(column)].astype(np.float64)
    if pieces:
        edges = quantiles(present, pieces)
        middles, half_widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges) / 2
    elif len(present) and present.std():
        middles, half_widths = present.mean(keepdims=True), present.std(keepdims=True)
    else:
        return
    centres[: len(middles)], slopes[: len(middles)] = middles, 1 / np.maximum(half_widths, 1e-30)


def flat_views(shapes: dict[str, tuple[int, ...]], flat: Array) -> State:
    """Named arrays that share the memory of `flat`, so that an optimiser's step is one loop."""
    spans = side_by_side(int(np.prod(shape)) for shape in shapes.values())
    return {name: flat[span].reshape(shape) for (name, shape), span in zip(shapes.items(), spans, strict=True)}


@compiled(nogil=True)
def _encode(dense: Array, feature_index: Array, centres: Array, slopes: Array, limit: float) -> Array:
    (groups, chosen), pieces = feature_index.shape, centres.shape[1]
    encoded = np.empty((groups, len(dense), (pieces + 1) * chosen), np.float32)
    values = np.empty(chosen, np.float32)
    own_centres, own_slopes = np.empty((pieces, chosen), centres.dtype), np.empty((pieces, chosen), slopes.dtype)
    for group in range(groups):
        for i in range(chosen):
            for piece in range(pieces):
                own_centres[piece, i] = centres[feature_index[group, i], piece]
                own_slopes[piece, i] = slopes[feature_index[group, i], piece]
        for event in range(len(dense)):
            for i in range(chosen):
                values[i] = dense[event, feature_index[group, i]]
                encoded[group, event, pieces * chosen + i] = np.isnan(values[i])
            for piece in range(pieces):
                start = np.uint64(piece * chosen)
                for i in range(chosen):
                    ramp = (values[i] - own_centres[piece, i]) * own_slopes[piece, i]
                    ramp = limit if ramp > limit else -limit if ramp < -limit else ramp
                    encoded[group, event, start + np.uint64(i)] = ramp if ramp == ramp else np.float32(0)
    return encoded


@compiled(nogil=True)
def _activate(values: Array, bias: Array, rectify: bool) -> None:
    floor = np.float32(0 if rectify else -np.inf)
    for group in range(values.shape[0]):
        for event in range(values.shape[1]):
            for unit in range(values.shape[2]):
                value = values[group, event, unit] + bias[group, 0, unit]
                values[group, event, unit] = floor if value < floor else value


@compiled(nogil=True)
def _layer(inputs: Array, weight: Array, bias: Array, rectify: bool) -> Array:
    values = np.zeros((len(weight), inputs.shape[1], weight.shape[2]), np.float32)
    for group in range(len(weight)):
        for event in range(inputs.shape[1]):
            for source in range(weight.shape[1]):
                if inputs[group, event, source]:  # after ReLU, many are 0
                    factor = inputs[group, event, source]
                    for unit in range(weight.shape[2]):
                        values[group, event, unit] += factor * weight[group, source, unit]
    _activate(values, bias, rectify)
    return values


@compiled(nogil=True)
def _read_out(embeddings: Array, weight: Array, bias: Array, group_outputs: Array) -> Array:
    scores = np.zeros((embeddings.shape[1], group_outputs.shape[1]), np.float32)
    for group in range(len(embeddings)):
        for event in range(len(scores)):
            total = bias[group, 0, 0]
            for unit in range(embeddings.shape[2]):
                total += embeddings[group, event, unit] * weight[group, unit, 0]
            for output in range(scores.shape[1]):
                scores[event, output] += total * group_outputs[group, output]
    return scores


@compiled(nogil=True)
def _add_up(linear: Array, bias: Array, pairs: Array, pair_weights: Array, deep: Array) -> Array:
    """CatNN's scores, in place of `linear`."""
    for event in range(len(linear)):
        for output in range(len(bias)):
            total = bias[output] + deep[0, event, output]
            for i in range(pairs.shape[1]):
                total += pairs[event, i] * pair_weights[i, output]
            linear[event, output] += total
    return linear


@compiled(nogil=True)
def _back_through_activation(upstream: Array, outputs: Array, by_bias: Array, rectified: bool) -> None:
    floor = np.float32(0 if rectified else -np.inf)
    by_bias[:] = 0
    for group in range(upstream.shape[0]):
        for event in range(upstream.shape[1]):
            for unit in range(upstream.shape[2]):
                passed = upstream[group, event, unit] * np.float32(outputs[group, event, unit] > floor)
                upstream[group, event, unit] = passed
                by_bias[group, 0, unit] += passed


@compiled(nogil=True)
def _look_up(table: Array, slots: Array, outputs: int) -> tuple[Array, Array, Array, Array]:
    """The embeddings, the linear terms' sum, the embeddings' sum, and FM's pairs in each dimension."""
    (count, fields), size = slots.shape, table.shape[1] // 3 - outputs
    embeddings, linear = np.empty((count, fields, size), np.float32), np.zeros((count, outputs), np.float32)
    sums, pairs = np.zeros((count, size), np.float32), np.zeros((count, size), np.float32)
    for event in range(count):
        for field in range(fields):
            slot = slots[event, field]
            for output in range(outputs):
                linear[event, output] += table[slot, output]
            for i in range(size):
                embeddings[event, field, i] = value = table[slot, outputs + i]
                pairs[event, i] += value * sums[event, i]
                sums[event, i] += value
    return embeddings, linear, sums, pairs


@compiled(nogil=True)
def _row_gradients(embeddings: Array, sums: Array, by_linear: Array, by_pairs: Array, by_deep: Array) -> Array:
    (count, fields, size), outputs = embeddings.shape, by_linear.shape[1]
    gradients = np.empty((count * fields, outputs + size), np.float32)
    for event in range(count):
        for field in range(fields):
            use = event * fields + field
            for output in range(outputs):
                gradients[use, output] = by_linear[event, output]
            for i in range(size):
                others = sums[event, i] - embeddings[event, field, i]
                gradients[use, outputs + i] = by_pairs[event, i] * others + by_deep[event, field, i]
    return gradients
