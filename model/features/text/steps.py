"""The compiled loops of `TokenFilter`: look an event's terms up, step their weights, and step the priors.

An event's score is the sum of its terms' values times their weights. The terms of its texts and lists come from
`terms`. Its context, which is its other columns, adds a term of value 1 for each, and so do three constants.

`table` keeps only what labels have said of each weight, so a look-up combines that with the present prior. The priors,
and the powers in a term's value, are tuned by AdaGrad on the log likelihood of each label (empirical Bayes).

A group is the terms that share a prior variance, such as one column's pairs of words. To moderate a score is to shrink
uncertain log odds towards 0 (MacKay, 1992). A label's innovation is the slope of its log likelihood in the score's
mean, and its precision, which is minus the second derivative. Times, such as `now`, count learned events.
"""

from typing import Any, NamedTuple

import numpy as np

from ... import kalman
from ...arrays import Array
from ...compiled import compiled
from ...losses import Loss
from .table import NOT_FOUND, STEPPED_AT, claim, find, outputs_of, precision_column, shift_column
from .terms import FAMILIES, MOST_PER_TOKEN, Terms, add_terms, room_for_terms, term_key

_SIZE_SHARE = 0.75  # of a weight's prior that comes from its learned size: most words mean nothing, and a few much
_MODERATION = 0.2  # half of the usual pi / 8, since a sum of variances overstates that of terms which overlap
_LARGEST_SURPRISE = 4.0  # standard deviations; a label farther from its prediction counts as this far
_MOST_EXPLAINED = 0.999  # of a score's variance, by one label, so that every weight keeps some
_LOG_VARIANCE_BOUNDS = (-11.0, 4.0)  # from about 2e-5 to 55, so that a prior can always come back
_POWER_BOUNDS = (0.0, 1.0)  # from no effect to one in proportion
# AdaGrad's rates. A higher one suits the stream sooner, and then wanders more.
_LOG_VARIANCE_RATE = 0.3
_POWER_RATE = 0.05
_SLOPE_MEMORY_STEPS = 2000  # the time constant of AdaGrad's sums, so that the priors never stop moving

# A value that is tuned, with AdaGrad's sum for it.
TUNED = np.dtype([("value", "f8"), ("squared_slopes", "f8")], align=True)


class Filter(NamedTuple):
    """The filter as the compiled loops take it."""

    table: Array
    priors: Array  # `TUNED` [groups]: the logarithm of a weight's prior variance
    repeat_powers: Array  # `TUNED` [columns]
    length_powers: Array  # `TUNED` [columns]
    noise: Array  # `TUNED` [1]: the logarithm of the variance of a regression's label around its score
    time_constants: Array  # [groups], in events
    usual_lengths: Array  # [columns], in tokens
    salts: Array  # [groups]: each one's place when it was made, which is part of its terms' keys
    is_text: Array  # [columns]
    loss: Loss


class _Event(NamedTuple):
    """Scratch for one event. The caller keeps the count of its terms."""

    terms: Terms
    rows: Array  # [terms]: in the table
    values: Array  # [terms]
    means: Array  # [terms, outputs]: of the weights, as are the next two
    variances: Array
    priors: Array  # variances
    group_priors: Array  # [groups]: variances
    log_lengths: Array  # [columns]: of each value's length over its column's usual one
    score_means: Array  # [outputs], as are the rest
    score_variances: Array
    slopes: Array  # of the label's `kalman.Innovation`
    precisions: Array


@compiled()
def _empty_event(model: Filter, most_tokens: int) -> _Event:
    """Scratch for an event whose values have up to `most_tokens` each, with the groups' present priors."""
    columns = len(model.is_text)
    groups = len(model.priors)
    outputs = outputs_of(model.table)
    terms = room_for_terms(columns, most_tokens, groups)
    most_terms = len(terms.keys)
    group_priors = np.empty(groups)
    for group in range(groups):
        group_priors[group] = np.exp(model.priors[group].value)
    return _Event(
        terms=terms,
        rows=np.empty(most_terms, np.int64),
        values=np.empty(most_terms),
        means=np.empty((most_terms, outputs)),
        variances=np.empty((most_terms, outputs)),
        priors=np.empty((most_terms, outputs)),
        group_priors=group_priors,
        log_lengths=np.zeros(columns),
        score_means=np.empty(outputs),
        score_variances=np.empty(outputs),
        slopes=np.empty(outputs),
        precisions=np.empty(outputs),
    )


@compiled(nogil=True, error_model="numpy")
def _add_column(model: Filter, event: _Event, count: int, column: int, tokens: Array) -> int:
    """Append the terms of one text or list, with their values, to the event's `count` terms. Return the new count.

    A term's value is `repeats ** a / (length / usual length) ** b`, for the column's two tuned powers.
    """
    length = np.count_nonzero(tokens)
    new_count = add_terms(event.terms, count, tokens[:length], model.is_text[column], column * FAMILIES, model.salts)
    event.log_lengths[column] = np.log(max(length, 1) / model.usual_lengths[column])
    scale = np.exp(-model.length_powers[column].value * event.log_lengths[column])
    repeat_power = model.repeat_powers[column].value
    values = event.values
    repeats = event.terms.repeats
    for term in range(count, new_count):
        values[term] = scale if repeats[term] == 1 else scale * repeats[term] ** repeat_power
    return new_count


@compiled(allocates=False, nogil=True)
def _add_context(model: Filter, event: _Event, count: int, context: Array) -> int:
    """Append a term for each value of `context`, and the constant terms, to the event's `count`. Return the total."""
    first_group = len(model.is_text) * FAMILIES
    for group in range(first_group, len(model.priors)):
        place = group - first_group
        value = context[place] if place < len(context) else np.uint64(0)
        event.terms.keys[count] = term_key(model.salts[group], value)
        event.terms.groups[count] = group
        event.terms.repeats[count] = 1
        event.values[count] = 1
        count += 1
    return count


@compiled(allocates=False, nogil=True, error_model="numpy")
def _look_up(model: Filter, event: _Event, count: int, now: float) -> None:
    """Fill in `event`: the belief about the weight of each of its `count` terms as of `now`, and about its score."""
    table = model.table
    for output in range(len(event.score_means)):
        event.score_means[output] = 0
        event.score_variances[output] = 0
    for term in range(count):  # in a loop of their own, the cache misses overlap
        event.rows[term] = find(table, event.terms.keys[term])
    for term in range(count):
        row = event.rows[term]
        group = event.terms.groups[term]
        value = event.values[term]
        elapsed = max(np.float32(now) - table[row, STEPPED_AT], 0) / model.time_constants[group]
        left = 1 / (1 + elapsed * (1 + 0.5 * elapsed))  # close to exp(-elapsed)
        for output in range(len(event.score_means)):
            precision = 0.0 if row == NOT_FOUND else table[row, precision_column(output)]
            shift = 0.0 if row == NOT_FOUND else table[row, shift_column(output)]
            prior = _weight_prior(event.group_priors[group], precision, shift)
            undrifted_variance = prior / (1 + prior * precision)
            mean = left * undrifted_variance * shift
            variance = prior - left * left * (prior - undrifted_variance)
            event.priors[term, output] = prior
            event.means[term, output] = mean
            event.variances[term, output] = variance
            event.score_means[output] += value * mean
            event.score_variances[output] += value * value * variance


@compiled(inline="always")
def _weight_prior(group_prior: float, precision: float, shift: float) -> float:
    """One weight's prior variance: its group's, moved towards the weight's expected square under that prior.

    So a weight that labels show to be large is shrunk less. `precision` and `shift` are its sufficient statistics.
    """
    variance = group_prior / (1 + group_prior * precision)
    expected_square = (variance * shift) ** 2 + variance
    return group_prior + _SIZE_SHARE * (expected_square - group_prior)


@compiled(inline="always")
def _estimates_noise(loss: Loss) -> bool:
    """Whether the filter tunes the label's variance, as it does for the squared loss alone."""
    return loss.free_variance and not loss.log_link


@compiled(inline="always")
def _moderation(loss: Loss, variance: float) -> float:
    """The factor by which a classifier's uncertain score is shrunk towards even odds. A regression's is 1."""
    return 1.0 if loss.free_variance else kalman.moderation(variance, _MODERATION)


@compiled(nogil=True, error_model="numpy")
def scores(model: Filter, tokens: Array, now: float) -> Array:
    """What each text or list adds to each score, and last the mean variance of that.

    `tokens` [n, columns, tokens] -> float32 [n, columns, outputs + 1]
    """
    event = _empty_event(model, tokens.shape[2])
    outputs = len(event.score_means)
    result = np.empty((len(tokens), tokens.shape[1], outputs + 1), np.float32)
    for row in range(len(tokens)):
        for column in range(tokens.shape[1]):
            count = _add_column(model, event, 0, column, tokens[row, column])
            _look_up(model, event, count, now)
            for output in range(outputs):
                result[row, column, output] = event.score_means[output]
            result[row, column, outputs] = event.score_variances.mean()
    return result


@compiled(nogil=True, error_model="numpy")
def with_context(model: Filter, token_scores: Array, context: Array, now: float) -> Array:
    """The whole moderated prediction, as [n, (the tokens' share, the context's share), outputs].

    `token_scores` [n, outputs + 1] is `scores` summed over the columns, and `context` is [n, other columns].
    """
    event = _empty_event(model, 0)
    outputs = len(event.score_means)
    result = np.empty((len(context), 2, outputs))
    for row in range(len(context)):
        count = _add_context(model, event, 0, context[row])
        _look_up(model, event, count, now)
        variance = token_scores[row, outputs] + event.score_variances.mean()
        moderation = _moderation(model.loss, variance)
        for output in range(outputs):
            result[row, 0, output] = moderation * token_scores[row, output]
            result[row, 1, output] = moderation * event.score_means[output]
    return result


@compiled(nogil=True, error_model="numpy")
def learn(model: Filter, tokens: Array, context: Array, targets: Array, weights: Array, clock: float) -> Array:
    """Step the weights and the priors on each event in turn, in place. Return the table's changed rows, with repeats.

    `tokens` are [n, columns, tokens], and `context` is [n, other columns]. The first event is at the time `clock`.
    """
    event = _empty_event(model, tokens.shape[2])
    most_changes = MOST_PER_TOKEN * np.count_nonzero(tokens) + len(tokens) * len(model.priors)
    changed_rows = np.empty(most_changes, np.int64)
    changes = 0
    for row in range(len(tokens)):
        if weights[row] <= 0:
            continue
        count = _add_context(model, event, 0, context[row])
        for column in range(tokens.shape[1]):
            count = _add_column(model, event, count, column, tokens[row, column])
        _look_up(model, event, count, clock + row)
        _compare_with_label(model, event, targets[row], weights[row])
        _step_weights(model.table, event, count, clock + row)
        _step_priors(model, event, count, weights[row])
        changed_rows[changes : changes + count] = event.rows[:count]
        changes += count
    return changed_rows[:changes]


@compiled(nogil=True, error_model="numpy")
def _compare_with_label(model: Filter, event: _Event, target: Array, weight: float) -> None:
    """Fill in the event's `slopes` and `precisions`: each output's innovation from its label `target` [outputs].

    It overwrites the event's `score_means` with the predictions.
    """
    loss = model.loss
    moderation = _moderation(loss, event.score_variances.mean())
    expected = event.score_means
    expected *= moderation
    loss.link(expected)
    for output in range(len(expected)):
        variance = event.score_variances[output]
        error = -loss.gradient(expected[output], target[output])
        if _estimates_noise(loss):
            # The Gaussian innovation, with the error clipped as in a robust (Huber) filter.
            label_variance = np.exp(model.noise[0].value) / weight + variance
            largest_error = _LARGEST_SURPRISE * np.sqrt(label_variance)
            event.slopes[output] = min(max(error, -largest_error), largest_error) / label_variance
            event.precisions[output] = 1 / label_variance
        else:
            # A Kalman step is damped by 1 + weight * curvature * variance, so that it does not overshoot. Moderation
            # already does that for a weight of 1, so only the weight beyond 1 enters here.
            curvature = moderation**2 * loss.curvature(expected[output], target[output])
            damped_weight = weight / (1 + max(weight - 1, 0) * curvature * variance)
            event.slopes[output] = damped_weight * moderation * error
            event.precisions[output] = min(damped_weight * curvature, _MOST_EXPLAINED / variance)


@compiled(allocates=False, nogil=True, error_model="numpy")
def _step_weights(table: Array, event: _Event, count: int, now: float) -> None:
    """Take the Kalman step of each of the event's `count` weights, and store each as its sufficient statistics.

    A new term takes a row of the table, which is noted in the event's `rows`.
    """
    for term in range(count):
        row = claim(table, event.terms.keys[term], event.rows[term], now)
        event.rows[term] = row
        for output in range(len(event.slopes)):
            news = kalman.Innovation(event.slopes[output], event.precisions[output])
            variance = event.variances[term, output]  # which serves as this step's prior
            weight = kalman.Weight(event.means[term, output], 0.0)
            stepped = kalman.diagonal_step(weight, variance, event.values[term], news)
            precision = 1 / (variance * (1 - stepped.explained))
            table[row, precision_column(output)] = max(precision - 1 / event.priors[term, output], 0)
            table[row, shift_column(output)] = precision * stepped.mean


@compiled(inline="always")
def _climb(tuned: Any, slope: float, rate: float, bounds: tuple[float, float]) -> None:
    """Move a record of `TUNED` up its `slope` by an AdaGrad step, within `bounds`."""
    if slope != 0:
        kept_squares = (1 - 1 / _SLOPE_MEMORY_STEPS) * tuned.squared_slopes
        tuned.squared_slopes = kept_squares + slope * slope + 1e-9  # never 0
        value = tuned.value + rate * slope / np.sqrt(tuned.squared_slopes)
        tuned.value = min(max(value, bounds[0]), bounds[1])


@compiled(nogil=True, error_model="numpy")
def _step_priors(model: Filter, event: _Event, count: int, weight: float) -> None:
    """Move the groups' priors, the columns' powers and a regression's noise up the log likelihood of one label.

    `event` holds the label's innovation, and the beliefs about its `count` weights from before their step.
    """
    columns = len(event.log_lengths)
    group_slopes, scale_slopes, repeat_slopes = _likelihood_slopes(event, count)
    for group in range(len(model.priors)):
        _climb(model.priors[group], group_slopes[group], _LOG_VARIANCE_RATE, _LOG_VARIANCE_BOUNDS)
        event.group_priors[group] = np.exp(model.priors[group].value)
    for column in range(columns):
        length_slope = -scale_slopes[column] * event.log_lengths[column]
        _climb(model.length_powers[column], length_slope, _POWER_RATE, _POWER_BOUNDS)
        _climb(model.repeat_powers[column], repeat_slopes[column], _POWER_RATE, _POWER_BOUNDS)
    if _estimates_noise(model.loss):
        variance_slope = 0.5 * (event.slopes[0] ** 2 - event.precisions[0])
        noise_slope = variance_slope * np.exp(model.noise[0].value) / weight
        _climb(model.noise[0], noise_slope, _LOG_VARIANCE_RATE, _LOG_VARIANCE_BOUNDS)


@compiled(nogil=True, error_model="numpy")
def _likelihood_slopes(event: _Event, count: int) -> tuple[Array, Array, Array]:
    """The slopes of one label's log likelihood, summed over the event's `count` terms, in three kinds of parameter.

    They are each group's log prior variance [groups], the log of a factor on all of a column's values [columns], and
    each column's power of the repeats [columns]. Each acts through both the mean and the variance of the score.
    """
    columns = len(event.log_lengths)
    group_slopes = np.zeros(len(event.group_priors))
    scale_slopes = np.zeros(columns)
    repeat_slopes = np.zeros(columns)
    for term in range(count):
        value = event.values[term]
        group = event.terms.groups[term]
        repeats = event.terms.repeats[term]
        prior_slope = 0.0
        value_slope = 0.0
        for output in range(len(event.slopes)):
            variance = event.variances[term, output]
            through_mean = event.slopes[output] * value * event.means[term, output]
            through_variance = 0.5 * (event.slopes[output] ** 2 - event.precisions[output]) * value * value * variance
            prior_slope += (through_mean + through_variance) * variance / event.priors[term, output]
            value_slope += through_mean + 2 * through_variance
        group_slopes[group] += prior_slope
        column = group // FAMILIES
        if column < columns:  # the later groups are the context's
            scale_slopes[column] += value_slope
            if repeats > 1:
                repeat_slopes[column] += value_slope * np.log(repeats)
    return group_slopes, scale_slopes, repeat_slopes
