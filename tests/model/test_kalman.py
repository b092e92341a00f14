"""The shared Kalman steps, against the posterior that Bayes' rule gives for a Gaussian label."""

import numpy as np
import pytest

from deepgbm.model import kalman
from deepgbm.model.named_fields import with_fields, without_fields

NOISE = 0.5
LABEL = 2.0
MEANS = np.array([0.3, -1.0, 0.5])
INPUTS = np.array([1.0, 2.0, -0.5])


def posterior(covariance):
    prior_precision = np.linalg.inv(covariance)
    after = np.linalg.inv(prior_precision + np.outer(INPUTS, INPUTS) / NOISE)
    return after @ (prior_precision @ MEANS + INPUTS * LABEL / NOISE), after


def innovation(variance):
    return kalman.innovation((LABEL - MEANS @ INPUTS) / NOISE, 1 / NOISE, variance)


@pytest.mark.parametrize(("dtype", "decay"), [(np.float64, 1.0), (np.float32, 0.9)])
def test_a_full_step_gives_the_exact_posterior(dtype, decay):
    covariance = np.array([[2.0, 0.5, 0.0], [0.5, 1.0, -0.3], [0.0, -0.3, 1.5]], dtype)
    wanted_means, wanted_covariance = posterior(covariance)
    means = MEANS.copy()
    gain = np.empty(3, dtype)
    news = innovation(kalman.project(covariance, INPUTS.astype(dtype), gain, 3))
    kalman.full_step_means(means, gain, 3, news)
    kalman.full_step_covariance(covariance, gain, 3, news, decay)
    np.testing.assert_allclose(means, wanted_means, atol=1e-5)
    np.testing.assert_allclose(covariance, decay * wanted_covariance, atol=1e-5)


def test_a_diagonal_step_gives_each_weights_exact_marginal():
    priors = np.array([2.0, 1.0, 0.4])
    explained = np.array([0.0, 0.5, 0.9])
    variances = priors * (1 - explained)
    wanted_means, wanted_covariance = posterior(np.diag(variances))
    news = innovation(variances @ INPUTS**2)
    for place in range(3):
        before = kalman.Weight(MEANS[place], explained[place])
        after = kalman.diagonal_step(before, priors[place], INPUTS[place], news)
        assert after.mean == pytest.approx(wanted_means[place])
        assert priors[place] * (1 - after.explained) == pytest.approx(wanted_covariance[place, place])


def test_named_fields_are_views_of_the_saved_array():
    saved = np.zeros((3, 2))
    weights = with_fields(saved, kalman.WEIGHT)
    weights["explained"][1] = 0.25
    without_fields(weights)[2, 0] = 7
    assert saved.tolist() == [[0, 0], [0, 0.25], [7, 0]]
