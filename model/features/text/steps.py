"""The compiled loops of `TokenFilter`: look an event's terms up, step their weights, and step the priors."""

from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from ...losses import Loss
from . import table as tables
from .table import EVIDENCE, STEPPED_AT
from .terms import FAMILIES, MOST_PER_TOKEN, Terms, add_terms, room_for_terms, term_key

_OWN_SHARE = 0.75  # of a weight's own size in its prior: most words mean nothing, and a few mean much
_CAUTION = 0.2  # half of the usual pi / 8, since a sum of variances overstates that of terms which overlap
_SURPRISE = 4.0  # standard deviations; a label farther from its prediction counts as this far
_LOG_VARIANCES, _POWERS = (-11.0, 4.0), (0.0, 1.0)  # the least and the greatest
_VARIANCE_RATE, _POWER_RATE = 0.3, 0.05
_SLOPES_KEPT = 1 - 1 / 2000  # at each event, of AdaGrad's sums, so that the priors never stop moving
_VALUE, _SQUARES = range(2)


class Filter(NamedTuple):
    """The filter as the compiled loops take it. What is tuned has a row of its value and its sum of squared slopes."""

    table: Array
    priors: Array  # tuned, for each group: the logarithm of a weight's prior variance
    repeat_powers: Array  # tuned, for each column
    length_powers: Array  # tuned, for each column
    noise: Array  # tuned: the logarithm of a regression's own variance
    time_constants: Array  # for each group
    usual_lengths: Array  # for each column
    salts: Array  # for each group: its place when it was made, which is part of its terms' keys
    is_text: Array  # for each column
    loss: Loss


class _Event(NamedTuple):
    """Room for what the table says of one event's terms."""

    terms: Terms
    rows: Array  # [terms]
    values: Array  # [terms]
    means: Array  # [terms, outputs]
    variances: Array  # [terms, outputs]
    log_lengths: Array  # [columns], over the usual length
    priors: Array  # [groups]: variances
    own_priors: Array  # [terms, outputs]: variances


@compiled()
def _room(model: Filter, width: int) -> _Event:
    columns, outputs = len(model.is_text), (model.table.shape[1] - EVIDENCE) // 2
    terms = room_for_terms(columns, width, len(model.priors))
    most, priors = len(terms.keys), np.exp(model.priors[:, _VALUE])
    means, variances, own_priors = np.empty((most, outputs)), np.empty((most, outputs)), np.empty((most, outputs))
    rows, values = np.empty(most, np.int64), np.empty(most)
    return _Event(terms, rows, values, means, variances, np.zeros(columns), priors, own_priors)


@compiled(nogil=True, error_model="numpy")
def _add_column(model: Filter, event: _Event, count: int, column: int, tokens: Array) -> int:
    length, values, repeats = np.count_nonzero(tokens), event.values, event.terms.repeats
    end = add_terms(event.terms, count, tokens[:length], model.is_text[column], column * FAMILIES, model.salts)
    event.log_lengths[column] = np.log(max(length, 1) / model.usual_lengths[column])
    scale = np.exp(-model.length_powers[column, _VALUE] * event.log_lengths[column])
    power = model.repeat_powers[column, _VALUE]
    for term in range(count, end):
        values[term] = scale if repeats[term] == 1 else scale * repeats[term] ** power
    return end


@compiled(nogil=True)
def _add_context(model: Filter, event: _Event, count: int, context: Array) -> int:
    first = len(model.is_text) * FAMILIES
    for group in range(first, len(model.priors)):
        value = context[group - first] if group - first < len(context) else np.uint64(0)
        event.terms.keys[count], event.terms.groups[count] = term_key(model.salts[group], value), group
        event.values[count] = event.terms.repeats[count] = 1
        count += 1
    return count


@compiled(nogil=True, error_model="numpy")
def _look_up(model: Filter, event: _Event, count: int, now: float, mean: Array, variance: Array) -> None:
    """Each weight as it has drifted by `now`, and the `mean` and `variance` of the score that they make."""
    table, (terms, rows, values, means, variances, _, priors, own_priors) = model.table, event
    keys, groups, time_constants = terms.keys, terms.groups, model.time_constants
    mean[:], variance[:] = 0, 0
    for term in range(count):
        rows[term] = tables.find(table, keys[term])
    for term in range(count):
        row, shared, value = rows[term], priors[groups[term]], values[term]
        elapsed = max(np.float32(now) - table[row, STEPPED_AT], 0) / time_constants[groups[term]]
        left = 1 / (1 + elapsed * (1 + 0.5 * elapsed))  # close to exp(-elapsed)
        for output in range(len(mean)):
            precision = (row >= 0) * table[row, EVIDENCE + 2 * output]
            weighted_sum = (row >= 0) * table[row, EVIDENCE + 2 * output + 1]
            doubt = shared / (1 + shared * precision)
            prior = own_priors[term, output] = shared + _OWN_SHARE * ((doubt * weighted_sum) ** 2 + doubt - shared)
            doubt = prior / (1 + prior * precision)
            means[term, output] = left * doubt * weighted_sum
            variances[term, output] = prior - left * left * (prior - doubt)
            mean[output] += value * means[term, output]
            variance[output] += value * value * variances[term, output]


@compiled(inline="always")
def _estimates_noise(loss: Loss) -> bool:
    return loss.free_variance and not loss.log_link


@compiled(inline="always")
def _caution(variance: float, loss: Loss) -> float:
    """An uncertain score makes a probability nearer to even, about as if it were multiplied by this."""
    return 1.0 if loss.free_variance else 1 / np.sqrt(1 + _CAUTION * variance)


@compiled(nogil=True, error_model="numpy")
def scores(model: Filter, tokens: Array, now: float) -> Array:
    event = _room(model, tokens.shape[2])
    mean, variance = np.empty(event.means.shape[1]), np.empty(event.means.shape[1])
    result = np.empty((len(tokens), tokens.shape[1], len(mean) + 1), np.float32)
    for row in range(len(tokens)):
        for column in range(tokens.shape[1]):
            _look_up(model, event, _add_column(model, event, 0, column, tokens[row, column]), now, mean, variance)
            for output in range(len(mean)):
                result[row, column, output] = mean[output]
            result[row, column, -1] = variance.mean()
    return result


@compiled(nogil=True, error_model="numpy")
def with_context(model: Filter, of_tokens: Array, context: Array, now: float) -> Array:
    event = _room(model, 0)
    mean, variance = np.empty(event.means.shape[1]), np.empty(event.means.shape[1])
    result = np.empty((len(context), 2, len(mean)))
    for row in range(len(context)):
        _look_up(model, event, _add_context(model, event, 0, context[row]), now, mean, variance)
        caution = _caution(of_tokens[row, -1] + variance.mean(), model.loss)
        for output in range(len(mean)):
            result[row, 0, output], result[row, 1, output] = caution * of_tokens[row, output], caution * mean[output]
    return result


@compiled(nogil=True, error_model="numpy")
def learn(model: Filter, tokens: Array, context: Array, targets: Array, weights: Array, clock: float) -> Array:
    """Returns the rows of the table that changed."""
    event, outputs = _room(model, tokens.shape[2]), targets.shape[1]
    mean, variance, slope, hessian = np.empty(outputs), np.empty(outputs), np.empty(outputs), np.empty(outputs)
    stepped, steps = np.empty(MOST_PER_TOKEN * np.count_nonzero(tokens) + len(tokens) * len(model.priors), np.int64), 0
    for row in range(len(tokens)):
        if weights[row] <= 0:
            continue
        count = _add_context(model, event, 0, context[row])
        for column in range(tokens.shape[1]):
            count = _add_column(model, event, count, column, tokens[row, column])
        _look_up(model, event, count, clock + row, mean, variance)
        _surprise(model, mean, variance, targets[row], weights[row], slope, hessian)
        _step_weights(model.table, event, count, clock + row, slope, hessian)
        _step_priors(model, event, count, slope, hessian, weights[row])
        stepped[steps : steps + count] = event.rows[:count]
        steps += count
    return stepped[:steps]


@compiled(nogil=True, error_model="numpy")
def _surprise(
    model: Filter, mean: Array, variance: Array, target: Array, weight: float, slope: Array, hessian: Array
) -> None:
    """The `slope` of the label's log likelihood in the score's mean, and minus its second derivative."""
    caution = _caution(variance.mean(), model.loss)
    mean *= caution
    model.loss.link(mean)
    for output in range(len(mean)):
        error = -model.loss.gradient(mean[output], target[output])
        if not _estimates_noise(model.loss):
            curvature = caution**2 * model.loss.curvature(mean[output], target[output])
            trust = weight / (1 + max(weight - 1, 0) * curvature * variance[output])
            slope[output], hessian[output] = trust * caution * error, min(trust * curvature, 0.999 / variance[output])
        else:
            hessian[output] = 1 / (np.exp(model.noise[0, _VALUE]) / weight + variance[output])
            farthest = _SURPRISE / np.sqrt(hessian[output])
            slope[output] = min(max(error, -farthest), farthest) * hessian[output]


@compiled(nogil=True, error_model="numpy")
def _step_weights(table: Array, event: _Event, count: int, now: float, slope: Array, hessian: Array) -> None:
    terms, rows, values, means, variances, _, _, own_priors = event
    keys = terms.keys
    for term in range(count):
        rows[term] = row = tables.claim(table, keys[term], rows[term], now)
        value = values[term]
        for output in range(len(slope)):
            gain = value * variances[term, output]
            precision = 1 / (variances[term, output] - gain * gain * hessian[output])
            table[row, EVIDENCE + 2 * output] = max(precision - 1 / own_priors[term, output], 0)
            table[row, EVIDENCE + 2 * output + 1] = precision * (means[term, output] + gain * slope[output])


@compiled(inline="always")
def _climb(tuned: Array, index: int, slope: float, rate: float, bounds: tuple[float, float]) -> None:
    if slope:
        tuned[index, _SQUARES] = _SLOPES_KEPT * tuned[index, _SQUARES] + slope * slope + 1e-9
        value = tuned[index, _VALUE] + rate * slope / np.sqrt(tuned[index, _SQUARES])
        tuned[index, _VALUE] = min(max(value, bounds[0]), bounds[1])


@compiled(nogil=True, error_model="numpy")
def _step_priors(model: Filter, event: _Event, count: int, slope: Array, hessian: Array, weight: float) -> None:
    terms, _, values, means, variances, log_lengths, priors, own_priors = event
    groups, repeats, columns = terms.groups, terms.repeats, len(log_lengths)
    by_group, by_scale, by_repeats = np.zeros(len(priors)), np.zeros(columns), np.zeros(columns)
    for term in range(count):
        value, group, in_prior, in_value = values[term], groups[term], 0.0, 0.0
        for output in range(len(slope)):
            in_mean = slope[output] * value * means[term, output]
            in_variance = 0.5 * (slope[output] ** 2 - hessian[output]) * value * value * variances[term, output]
            in_prior += (in_mean + in_variance) * variances[term, output] / own_priors[term, output]
            in_value += in_mean + 2 * in_variance
        by_group[group] += in_prior
        if group < columns * FAMILIES:
            by_scale[group // FAMILIES] += in_value
            if repeats[term] > 1:
                by_repeats[group // FAMILIES] += in_value * np.log(repeats[term])
    for group in range(len(priors)):
        _climb(model.priors, group, by_group[group], _VARIANCE_RATE, _LOG_VARIANCES)
        priors[group] = np.exp(model.priors[group, _VALUE])
    for column in range(columns):
        _climb(model.length_powers, column, -by_scale[column] * log_lengths[column], _POWER_RATE, _POWERS)
        _climb(model.repeat_powers, column, by_repeats[column], _POWER_RATE, _POWERS)
    if _estimates_noise(model.loss):
        in_noise = 0.5 * (slope[0] ** 2 - hessian[0]) * np.exp(model.noise[0, _VALUE]) / weight
        _climb(model.noise, 0, in_noise, _VARIANCE_RATE, _LOG_VARIANCES)
