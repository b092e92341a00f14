"""How the logged choices have done, in the user's terms.

A request asks the model to choose among candidates. Each chosen candidate is logged as a row, whose `choices` say
which request it belongs to and in which slot, counted from 1, it was shown. Its gain is its value, worked out with its
label in place of its prediction.
"""

from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.data import choices
from ...model.data.schema import Rows
from ...model.features.positions import Positions
from ...model.model import Model

_ATTENTION_SLOTS = 10  # slots that `status` lists, so that they fit on a line
_ATTENTION_ROWS = 256  # rows, each predicted once for every slot: more are steadier, and slower
_SMALLEST_GROUP = 5  # rows; equal neighbours in shorter runs may be chance
_LARGEST_GROUP = 1000  # rows; a value that changes more seldom is likelier a date than a request
_FEWEST_GROUPS = 4  # fewer groups are no pattern
_FEW_POSITIVES = 0.6  # as a share of those that the bootstrap's model expects: higher hints sooner, and more wrongly


def choice_scores(rows: Rows) -> dict[str, float]:
    """The gain per request, the share that explored and the NDCG, of the labelled rows that were logged as choices."""
    if rows.choices is None:
        return {}
    scored = ~np.isnan(rows.choices[:, choices.REQUEST_HASH]) & ~np.isnan(rows.labels)
    if not scored.any():
        return {}
    logged = rows.choices[scored]
    labels = rows.labels[scored]
    gains = choices.gains(logged, labels)
    _, requests, sizes = np.unique(logged[:, choices.REQUEST_HASH], return_inverse=True, return_counts=True)
    scores = {
        "gain_per_request": float(gains.sum() / len(sizes)),
        "exploring_share": float(logged[:, choices.EXPLORED].mean()),
    }
    relevance = np.where(labels > 0, gains.clip(0), 0)
    as_shown = _discounted_gains(relevance, requests, sizes, rank_by=logged[:, choices.POSITION])
    ideal = _discounted_gains(relevance, requests, sizes, rank_by=-relevance)
    order_matters = (ideal > 0) & (sizes > 1)
    if order_matters.any():
        scores["ndcg"] = float((as_shown[order_matters] / ideal[order_matters]).mean())
    return scores


def _discounted_gains(gains: Array, requests: Array, sizes: Array, rank_by: Array) -> Array:
    """Each request's discounted cumulative gain (DCG), with its rows in ascending order of `rank_by`.

    `requests` has each row's request, numbered from 0, and `sizes` each request's count of rows.
    """
    order = np.lexsort([rank_by, requests])
    first_rows = sizes.cumsum() - sizes
    ranks = np.arange(len(order)) - first_rows[requests[order]]
    return np.bincount(requests[order], gains[order] / np.log2(2 + ranks))


def attention(model: Model, rows: Rows) -> list[float]:
    """The position bias: for each slot, the mean prediction of `rows` if shown there, over that in the first slot."""
    positions = Positions(model.schema)
    rows = rows[-_ATTENTION_ROWS:]
    last_slot = min(int(positions.of(rows).max()), _ATTENTION_SLOTS)
    means = []
    for slot in range(1, last_slot + 1):
        in_slot = positions.moved(rows, np.full(len(rows), slot))
        means.append(float(model.predictions(in_slot).mean()))
    if len(means) > 1 and means[0] > 0:
        return [mean / means[0] for mean in means]
    return []


def choice_summary(model: Model, rows: Rows) -> dict[str, Any]:
    """The entry of `status` on the choices among `rows`. It is empty if none has a label."""
    scores = choice_scores(rows)
    if not scores:
        return {}
    text = f"{scores['gain_per_request']:.4g} gained for each request, and {scores['exploring_share']:.1%} explore"
    if "ndcg" in scores:
        text += f". NDCG {scores['ndcg']:.3f}"
    by_slot = attention(model, rows)
    if by_slot:
        text += ". Seen, by position: " + ", ".join(f"{share:.0%}" for share in by_slot)
    return {"choices": scores | {"attention": by_slot, "text": text}}


def unshown_hint(model: Model, rows: Rows, expected: Array) -> dict[str, Any]:
    """A hint for `status`, if candidates that were never shown seem to be learned as negatives, by a default label.

    The signs are rows that come in groups, with far fewer positives than the bootstrap's model `expected`.
    """
    if model.task.name != "binary":
        return {}
    if rows.labels.mean() >= _FEW_POSITIVES * expected.mean() or choice_scores(rows):
        return {}
    columns = [*rows.categories[:, : len(model.schema.categorical)].T, *np.nan_to_num(rows.numbers).T]
    largest = min(_LARGEST_GROUP, len(rows) / _FEWEST_GROUPS)
    group_sizes = [length for length in map(_mean_run_length, columns) if _SMALLEST_GROUP <= length <= largest]
    if not group_sizes:
        return {}
    text = (
        f"the events come in groups of about {min(group_sizes):.0f}, and few are positive. If they are candidates "
        "that were ranked with /predict, the unshown ones are learned as negatives. Use POST /choose"
    )
    return {"choices": {"text": text}}


def _mean_run_length(column: Array) -> float:
    """For how many rows in a row the column keeps its value, on average."""
    changes = (column[1:] != column[:-1]).sum()
    return len(column) / (1 + changes)
