"""Recognises the column in which another system logged its chance of showing each candidate.

It must not be a feature: it gives away what that system thought of the candidate, and no request will have it.
"""

import polars as pl

from ...model.data.names import words_of
from .table import Table

_PROPENSITY = frozenset({"propensity", "propensities", "pscore", "pscores", "ipw", "iptw"})
# As in "propensity to buy", which is a fact about the customer that a request does have.
_OF_A_CUSTOMER = frozenset({"buy", "purchase", "pay", "spend", "churn", "convert", "conversion"})
_CHANCE = frozenset({"p", "ps", "pi", "prob", "probs", "proba", "probability", "probabilities", "chance", "ips"})
_OF_THE_CHOICE = frozenset(
    {"action", "arm", "assignment", "bandit", "behavior", "behaviour", "choice", "chosen", "display", "exploration"}
    | {"explore", "logged", "logging", "policy", "sampling", "selected", "selection", "serving", "show", "shown"}
    | {"treatment"}
)
_NEUTRAL = frozenset({"b", "inv", "inverse", "label", "log", "old", "score", "weight"})


def is_propensity(table: Table, name: str) -> bool:
    """Whether the column holds numbers, and has a name such as propensity_score, pscore, action_prob or probability."""
    if not _is_named_a_propensity(set(words_of(name))):
        return False
    column = table.column(name)
    if column.dtype.is_nested():
        return False
    numbers = table.number_text(column).drop_nulls().cast(pl.Float64, strict=False)
    if numbers.null_count():
        return False
    abbreviated = len(name) <= 2  # p may as well be a price
    return not abbreviated or bool(numbers.is_between(0, 1).all())


def _is_named_a_propensity(words: set[str]) -> bool:
    """Whether the `words` of a column's name say that it is the chance of a choice, and not of something else."""
    if words & _PROPENSITY:
        return not words & _OF_A_CUSTOMER
    if not words & _CHANCE:
        return False
    # Any other word says that it is the chance of something else, such as rain.
    return bool(words & _OF_THE_CHOICE) or words <= _CHANCE | _NEUTRAL
