"""GBDT2NN and CatNN in NumPy, with their gradients written out.

The torch modules define the model and train it offline. These do the same sums for a live model at a
fraction of the cost, and the tests hold them to torch's results and to autograd.

GBDT2NN has a small network for each group of trees, on a few dense features each. CatNN is a factorisation machine
(FM) plus a deep network, on the embeddings of an event's fields; the deep network may read all dense features too.

In a backward pass, `upstream` is the gradient of the loss by the output of the step at hand. The arrays in `gradients`
have the names of the `weights`, and are overwritten.
"""

import math
from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, section, side_by_side
from ..compiled import compiled
from ..features.numbers import quantiles

_FEWEST_FOR_BLAS = 3  # rows; for fewer, calling it takes longer than the sums
_SMALLEST_HALF_WIDTH = 1e-30  # of a ramp, so that its slope fits a float32


class _Layer(NamedTuple):
    weight: Array  # [groups, inputs, outputs]
    bias: Array  # [groups, 1, outputs]
    weight_gradient: Array
    bias_gradient: Array
    has_relu: bool


class Layers:
    """Grouped linear layers, [groups, n, inputs] -> [groups, n, outputs], with ReLU between them."""

    def __init__(self, weights: State, gradients: State) -> None:
        count = len(weights) // 2
        self._layers = [
            _Layer(
                weight=weights[f"{depth}.weight"],
                bias=weights[f"{depth}.bias"],
                weight_gradient=gradients[f"{depth}.weight"],
                bias_gradient=gradients[f"{depth}.bias"],
                has_relu=depth < count - 1,
            )
            for depth in range(count)
        ]

    def forward(self, inputs: Array) -> list[Array]:
        """Run the layers. Returns each layer's input, and last the output."""
        values = [inputs]
        for layer in self._layers:
            if inputs.shape[1] < _FEWEST_FOR_BLAS:
                outputs = _apply_layer(values[-1], layer.weight, layer.bias, layer.has_relu)
            else:
                outputs = values[-1] @ layer.weight
                _activate(outputs, layer.bias, layer.has_relu)
            values.append(outputs)
        return values

    def backward(self, values: list[Array], upstream: Array) -> Array:
        """Fill in the gradients, given what `forward` returned. `upstream` may be overwritten.

        Returns the gradient by the first layer's output, before its ReLU.
        """
        for depth in reversed(range(len(self._layers))):
            layer = self._layers[depth]
            _back_through_activation(upstream, values[depth + 1], layer.bias_gradient, layer.has_relu)
            np.matmul(values[depth].mT, upstream, out=layer.weight_gradient)
            if depth:
                upstream = upstream @ layer.weight.mT
        return upstream


class Gbdt2nnPass(NamedTuple):
    """GBDT2NN's scores, and what its backward pass needs."""

    scores: Array  # [n, outputs]
    values: list[Array]  # each layer's input, and last the leaf embeddings [groups, n, leaf embedding]


class Gbdt2nnBranch:
    def __init__(self, weights: State, gradients: State, constants: State) -> None:
        self._weights = weights
        self._gradients = gradients
        self._constants = constants
        self._layers = Layers(section(weights, "layers"), section(gradients, "layers"))

    def forward(self, dense: Array) -> Gbdt2nnPass:
        """Encode the features `dense` [n, features], run each group's network, and add up the groups' scores."""
        constants = self._constants
        values = self._layers.forward(_encoded(dense, constants["feature_index"], constants))
        scores = _read_out(
            values[-1], self._weights["readout.weight"], self._weights["readout.bias"], constants["group_outputs"]
        )
        return Gbdt2nnPass(scores, values)

    def backward(self, forward: Gbdt2nnPass, upstream: Array) -> None:
        """Fill in the gradients of the readout and of the layers, for `upstream` [n, outputs]."""
        group_gradients = (self._constants["group_outputs"] @ upstream.T)[:, :, None]  # [groups, n, 1]
        self._gradients["readout.weight"][:] = forward.values[-1].mT @ group_gradients
        self._gradients["readout.bias"][:] = group_gradients.sum(axis=1, keepdims=True)
        self._layers.backward(forward.values, group_gradients * self._weights["readout.weight"].mT)


class CatnnPass(NamedTuple):
    """CatNN's scores, and what its backward pass needs."""

    scores: Array  # [n, outputs]
    embeddings: Array  # [n, fields, embedding]
    sums: Array  # [n, embedding]: of the embeddings, over the fields
    pairs: Array  # [n, embedding]: the FM's products, summed over the pairs of fields
    deep_values: list[Array]  # each deep layer's input, and last the output


class CatnnBranch:
    def __init__(self, weights: State, gradients: State, constants: State) -> None:
        """`constants` are the encoding of the dense features, or empty if the deep network reads none."""
        self._weights = weights
        self._gradients = gradients
        self._constants = constants
        self._deep = Layers(section(weights, "deep"), section(gradients, "deep"))
        self._outputs = len(weights["bias"])
        self._all_features = np.arange(len(constants.get("encoding.centres", ())))[None]  # as one group
        # With one output, each dimension of the FM's pairs weighs 1. The deep input's width is at least their number.
        deep_inputs = weights["deep.0.weight"].shape[1]
        self._pair_weights = weights.get("class_weights", np.ones((deep_inputs, 1), np.float32))

    def forward(self, dense: Array, table: Array, slots: Array) -> CatnnPass:
        """Look up `slots` [n, fields] in the embedding `table`, and score them by the FM and the deep network."""
        embeddings, linear, sums, pairs = _look_up(table, slots, self._outputs)
        count, fields, size = embeddings.shape
        deep_inputs = embeddings.reshape(1, count, fields * size)
        if self._constants:
            deep_inputs = np.concatenate([deep_inputs, _encoded(dense, self._all_features, self._constants)], axis=2)
        deep_values = self._deep.forward(deep_inputs)
        scores = _add_up(linear, self._weights["bias"], pairs, self._pair_weights, deep_values[-1])
        return CatnnPass(scores, embeddings, sums, pairs, deep_values)

    def backward(self, forward: CatnnPass, upstream: Array) -> Array:
        """Fill in the weights' gradients. Returns those of the looked-up rows: [n * fields, outputs + embedding]."""
        self._gradients["bias"][:] = upstream.sum(axis=0)
        if "class_weights" in self._gradients:
            self._gradients["class_weights"][:] = forward.pairs.T @ upstream
        first_layer_gradient = self._deep.backward(forward.deep_values, upstream[None].copy())
        _, fields, size = forward.embeddings.shape
        on_embeddings = self._weights["deep.0.weight"][:, : fields * size]
        deep_gradient = (first_layer_gradient @ on_embeddings.mT).reshape(forward.embeddings.shape)
        pair_gradient = upstream @ self._pair_weights[: forward.pairs.shape[1]].T
        return _row_gradients(forward.embeddings, forward.sums, upstream, pair_gradient, deep_gradient)


def fit_ramps(centres: Array, slopes: Array, column: Array, pieces: int) -> None:
    """Fit one feature's input encoding to its values in `column`, by writing its `centres` and `slopes` [ramps].

    Each ramp runs from -1 to 1 between two quantiles. With no `pieces`, a single one standardises the feature.
    """
    present = column[~np.isnan(column)].astype(np.float64)
    if pieces:
        edges = quantiles(present, pieces)
        middles = (edges[1:] + edges[:-1]) / 2
        half_widths = np.diff(edges) / 2
    elif len(present) and present.std():
        middles = present.mean(keepdims=True)
        half_widths = present.std(keepdims=True)
    else:
        return
    centres[: len(middles)] = middles
    slopes[: len(middles)] = 1 / np.maximum(half_widths, _SMALLEST_HALF_WIDTH)


def flat_views(shapes: dict[str, tuple[int, ...]], flat: Array) -> State:
    """Named arrays that share the memory of `flat`, so that an optimiser's step is one loop."""
    spans = side_by_side(math.prod(shape) for shape in shapes.values())
    return {name: flat[span].reshape(shape) for (name, shape), span in zip(shapes.items(), spans, strict=True)}


def _encoded(dense: Array, feature_index: Array, constants: State) -> Array:
    """`_encode`, with the input encoding in a branch's `constants`."""
    limit = constants["encoding.limit"]
    return _encode(dense, feature_index, constants["encoding.centres"], constants["encoding.slopes"], limit)


@compiled(nogil=True)
def _encode(dense: Array, feature_index: Array, centres: Array, slopes: Array, limits: Array) -> Array:
    """Each group's inputs [groups, n, (pieces + 1) * chosen], from the features that `feature_index` chooses for it.

    They are the first ramp of each chosen feature, then the second and so on, and last a flag for each missing value.
    A ramp is (value - centre) * slope, clipped to the size `limits[0]`, or 0 for a missing value.
    """
    groups, chosen = feature_index.shape
    pieces = centres.shape[1]
    limit = limits[0]
    encoded = np.empty((groups, len(dense), (pieces + 1) * chosen), np.float32)
    # One group's values and ramps are gathered, so that the innermost loop reads adjacent memory.
    values = np.empty(chosen, np.float32)
    group_centres = np.empty((pieces, chosen), centres.dtype)
    group_slopes = np.empty((pieces, chosen), slopes.dtype)
    for group in range(groups):
        for i in range(chosen):
            for piece in range(pieces):
                group_centres[piece, i] = centres[feature_index[group, i], piece]
                group_slopes[piece, i] = slopes[feature_index[group, i], piece]
        for event in range(len(dense)):
            for i in range(chosen):
                values[i] = dense[event, feature_index[group, i]]
                encoded[group, event, pieces * chosen + i] = np.isnan(values[i])
            for piece in range(pieces):
                start = np.uint64(piece * chosen)
                for i in range(chosen):
                    ramp = (values[i] - group_centres[piece, i]) * group_slopes[piece, i]
                    ramp = limit if ramp > limit else ramp
                    ramp = -limit if ramp < -limit else ramp
                    encoded[group, event, start + np.uint64(i)] = np.float32(0) if np.isnan(ramp) else ramp
    return encoded


@compiled(nogil=True)
def _activate(values: Array, bias: Array, rectify: bool) -> None:
    """Add the bias to `values` [groups, n, units] in place, and apply ReLU if `rectify`."""
    floor = np.float32(0 if rectify else -np.inf)
    for group in range(values.shape[0]):
        for event in range(values.shape[1]):
            for unit in range(values.shape[2]):
                value = values[group, event, unit] + bias[group, 0, unit]
                values[group, event, unit] = floor if value < floor else value


@compiled(nogil=True)
def _apply_layer(inputs: Array, weight: Array, bias: Array, rectify: bool) -> Array:
    """A layer's output [groups, n, units], by plain loops. For very few rows that is quicker than BLAS."""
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
    """GBDT2NN's scores [n, outputs]. Each group adds a linear function of its embedding to its own class's score."""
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
    """CatNN's scores [n, outputs]: add the bias, the FM's pairs and the deep output to `linear`, in place."""
    for event in range(len(linear)):
        for output in range(len(bias)):
            total = bias[output] + deep[0, event, output]
            for i in range(pairs.shape[1]):
                total += pairs[event, i] * pair_weights[i, output]
            linear[event, output] += total
    return linear


@compiled(nogil=True)
def _back_through_activation(upstream: Array, outputs: Array, bias_gradient: Array, rectified: bool) -> None:
    """The backward pass of `_activate`: zero `upstream` where ReLU was off, and sum it into `bias_gradient`."""
    floor = np.float32(0 if rectified else -np.inf)
    bias_gradient[:] = 0
    for group in range(upstream.shape[0]):
        for event in range(upstream.shape[1]):
            for unit in range(upstream.shape[2]):
                relu_slope = np.float32(outputs[group, event, unit] > floor)
                passed = upstream[group, event, unit] * relu_slope
                upstream[group, event, unit] = passed
                bias_gradient[group, 0, unit] += passed


@compiled(nogil=True)
def _look_up(table: Array, slots: Array, outputs: int) -> tuple[Array, Array, Array, Array]:
    """Read the rows at `slots` [n, fields], and take the FM's sums over the fields in the same pass.

    Returns the embeddings [n, fields, size], the sum of the linear weights [n, outputs], the sum of the embeddings
    [n, size], and their products summed over all pairs of fields [n, size].
    """
    count, fields = slots.shape
    size = table.shape[1] // 3 - outputs  # a row's first third is its weights, and the rest the optimiser's
    embeddings = np.empty((count, fields, size), np.float32)
    linear = np.zeros((count, outputs), np.float32)
    sums = np.zeros((count, size), np.float32)
    pairs = np.zeros((count, size), np.float32)
    for event in range(count):
        for field in range(fields):
            slot = slots[event, field]
            for output in range(outputs):
                linear[event, output] += table[slot, output]
            for i in range(size):
                value = table[slot, outputs + i]
                embeddings[event, field, i] = value
                pairs[event, i] += value * sums[event, i]
                sums[event, i] += value
    return embeddings, linear, sums, pairs


@compiled(nogil=True)
def _row_gradients(
    embeddings: Array, sums: Array, linear_gradient: Array, pair_gradient: Array, deep_gradient: Array
) -> Array:
    """The backward pass of `_look_up`: the gradient of each looked-up row, [n * fields, outputs + size].

    An embedding acts through the deep network, and through the FM, where it multiplies the sum of the other fields'.
    """
    count, fields, size = embeddings.shape
    outputs = linear_gradient.shape[1]
    gradients = np.empty((count * fields, outputs + size), np.float32)
    for event in range(count):
        for field in range(fields):
            use = event * fields + field
            for output in range(outputs):
                gradients[use, output] = linear_gradient[event, output]
            for i in range(size):
                others = sums[event, i] - embeddings[event, field, i]
                gradients[use, outputs + i] = pair_gradient[event, i] * others + deep_gradient[event, field, i]
    return gradients
