"""How the logged choices have done, in the user's terms."""

from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.data import choices
from ...model.data.schema import Rows
from ...model.features.positions import Positions
from ...model.model import Model

_SLOTS_TOLD = 10
_GROUP_SIZES = 5, 1000
_COLLAPSE = 0.6  # the positives, as a share of those that the bootstrap's model expects


def choice_scores(rows: Rows) -> dict[str, float]:
    """Of the labelled rows that were logged as choices. NDCG needs a request with several, of which one gained."""
    if rows.choices is None or not (known := ~np.isnan(rows.choices[:, choices.REQUEST_HASH] + rows.labels)).any():
        return {}
    logged = rows.choices[known]
    gains, requests = choices.gains(logged, rows.labels[known]), logged[:, choices.REQUEST_HASH]
    _, requests, sizes = np.unique(requests, return_inverse=True, return_counts=True)
    found = {"gain_per_request": gains.sum() / len(sizes), "exploring_share": logged[:, choices.EXPLORED].mean()}
    gains = np.where(rows.labels[known] > 0, gains.clip(0), 0)
    given, best = (_discounted(gains, requests, sizes, by) for by in (logged[:, choices.POSITION], -gains))
    if (ranked := (best > 0) & (sizes > 1)).any():
        found["ndcg"] = (given[ranked] / best[ranked]).mean()
    return {name: float(value) for name, value in found.items()}


def _discounted(gains: Array, requests: Array, sizes: Array, by: Array) -> Array:
    order = np.lexsort([by, requests])
    ranks = np.arange(len(order)) - (sizes.cumsum() - sizes)[requests[order]]
    return np.bincount(requests[order], gains[order] / np.log2(2 + ranks))


def attention(model: Model, rows: Rows) -> list[float]:
    """For each slot: what `rows` are predicted there, as a share of what they are in the first."""
    positions, rows = Positions(model.schema), rows[-256:]
    slots = range(1, min(int(positions.of(rows).max()), _SLOTS_TOLD) + 1)
    means = [float(model.predictions(positions.moved(rows, np.full(len(rows), slot))).mean()) for slot in slots]
    return [own / means[0] for own in means] if len(means) > 1 and means[0] > 0 else []


def choice_summary(model: Model, rows: Rows) -> dict[str, Any]:
    """For `status`."""
    if not (scores := choice_scores(rows)):
        return {}
    text = f"{scores['gain_per_request']:.4g} gained for each request, and {scores['exploring_share']:.1%} explore"
    text += f". NDCG {scores['ndcg']:.3f}" if "ndcg" in scores else ""
    if seen := attention(model, rows):
        text += ". Seen, by position: " + ", ".join(f"{share:.0%}" for share in seen)
    return {"choices": scores | {"attention": seen, "text": text}}


def unshown_hint(model: Model, rows: Rows, expected: Array) -> dict[str, Any]:
    """For rows that get a default label. They may be all the candidates that a caller had ranked with /predict."""
    if model.task.name != "binary" or rows.labels.mean() >= _COLLAPSE * expected.mean() or choice_scores(rows):
        return {}
    columns = [*rows.categories[:, : len(model.schema.categorical)].T, *np.nan_to_num(rows.numbers).T]
    runs = [len(rows) / (1 + (own[1:] != own[:-1]).sum()) for own in columns]
    if not (grouped := [own for own in runs if _GROUP_SIZES[0] <= own <= min(_GROUP_SIZES[1], len(rows) / 4)]):
        return {}
    text = (
        f"the events come in groups of about {min(grouped):.0f}, and few are positive. If they are candidates "
        "that were ranked with /predict, the unshown ones are learned as negatives. Use POST /choose"
    )
    return {"choices": {"text": text}}
