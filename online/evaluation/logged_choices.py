"""Puts a log's requests to another model or value, and weighs each logged choice by how likely it would be then."""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...bootstrap.tables.objects import raw_values
from ...bootstrap.tables.table import Table
from ...learner.settings import ChoiceSettings
from ...model.arrays import Array
from ...model.data import choices
from ...model.data.json_objects import parse_object
from ...model.data.schema import Schema
from ...model.errors import DeepGBMError
from ..chooser import Chooser
from ..records.choice_value import Value
from ..records.codecs.codec import Fields
from ..session import Session
from .off_policy import Evaluation, Shown, estimate
from .outcomes import Outcomes
from .settings import EvaluateSettings

Asked = tuple[Fields, list[int], list[int]]  # a request, its rows of the log, and their places among its candidates


def evaluate(
    session: Session, log: Table, choosing: ChoiceSettings, settings: EvaluateSettings, outcomes: Outcomes | None = None
) -> Evaluation:
    """A log that `/choose` did not write is flat: each row's candidates are all that occur in it."""
    schema, flat = session.schema, choices.REQUEST not in log.frame.columns
    if not schema.candidates:
        raise DeepGBMError("the model cannot choose, as it was bootstrapped without --candidate")
    (log := log.with_present_names(schema)).require(schema.label)
    labels = (outcomes or Outcomes()).labels(log, schema)
    propensities = _numbers(log, settings.propensity, "--propensity")
    position = schema.position if flat else choices.SLOT
    slots = _numbers(log, position, "--position") if position else np.ones(len(log))
    known = ~np.isnan(labels) & (flat | ~np.isnan(slots))
    is_chance = (propensities > 0) & (propensities <= 1)
    _refuse(log, known & ~is_chance, settings.propensity, propensities, "a chance above 0 and at most 1 (0.25 for 25%)")
    is_slot = (slots >= 1) & (slots <= choices.MOST_SLOTS) & (slots % 1 == 0)
    _refuse(log, known & ~is_slot, position, slots, f"a position from 1 to {choices.MOST_SLOTS}")
    chooser, pieces = Chooser(schema, choosing.model_copy(update={"top": choices.MOST_SLOTS})), []
    gain_of = Value(settings.gain, schema, "--gain") if settings.gain else Value(choosing.value, schema)
    for fields, rows, indices in _flat_requests(log, schema, known) if flat else _logged_requests(log, known):
        own = slots[rows].astype(int)
        try:
            ranked = chooser.rank(session, request := chooser.decode(fields | {"top": int(own.max())}))
            cases = np.vstack([ranked.predictions, *(np.full(len(ranked.rows), y) for y in np.unique(labels[rows]))])
            predicted, *by_label = gain_of(request, cases)
            places = np.array([*map(request.indices.index, indices)])
        except ValueError as error:
            raise DeepGBMError(f"row {log.places[rows[0]] + 1:,} of the log: {error}") from None
        drawn = ranked.rankings[1:, np.minimum(own, ranked.rankings.shape[1]) - 1]
        gains = np.array(by_label)[np.unique(labels[rows], return_inverse=True)[1], places]
        weights = (drawn == places).mean(axis=0) / propensities[rows]
        numbers = np.array(rows) if flat else np.full(len(rows), len(pieces))
        pieces.append(Shown(numbers, own, gains, weights, predicted[places], predicted[drawn].mean(axis=0)))
    if not pieces:
        raise DeepGBMError("no choice in the log has its label; if only positives are reported, give --default-label")
    shown = Shown.join(pieces)
    shown = shown.replace(requests=np.unique(shown.requests, return_inverse=True)[1])
    return estimate(shown, flat)


def _refuse(log: Table, wrong: Array, name: str | None, numbers: Array, wanted: str) -> None:
    """Name the first `wrong` row of the column `name`, and show what it holds."""
    if not wrong.any():
        return
    row = wrong.argmax()
    held = "empty" if np.isnan(numbers[row]) else f"{numbers[row]:.15g}"
    raise DeepGBMError(f"row {log.places[row] + 1:,} of the log: {name!r} is not {wanted}; it is {held}")


def _numbers(log: Table, name: str, flag: str) -> Array:
    log.column(name, flag)
    if not isinstance(numbers := log.numbers(name), np.ndarray):
        raise DeepGBMError(f"the column {name!r} of the log does not hold numbers")
    return numbers


def _logged_requests(log: Table, known: Array) -> Iterator[Asked]:
    """Where an id recurs, a row belongs to the nearest request that has it."""
    names, texts = (raw_values(log.column(name)) for name in (choices.REQUEST_ID, choices.REQUEST))
    firsts: dict[Any, list[int]] = {}
    for row, (name, text) in enumerate(zip(names, texts, strict=True)):
        if text:
            firsts.setdefault(name, []).append(row)
    members, indices = dict[int, list[int]](), _numbers(log, choices.INDEX, "the log")
    for row in np.flatnonzero(known).tolist():
        if own := firsts.get(names[row]):
            after = bisect.bisect_left(own, row)
            nearest = min(own[max(after - 1, 0) : after + 1], key=lambda first: abs(first - row))
            members.setdefault(nearest, []).append(row)
    for first, rows in members.items():
        try:
            yield parse_object(texts[first].encode()), rows, indices[rows].astype(int).tolist()
        except ValueError as error:
            raise DeepGBMError(f"row {log.places[first] + 1:,} of the log: {choices.REQUEST!r}: {error}") from None


def _flat_requests(log: Table, schema: Schema, known: Array) -> Iterator[Asked]:
    """Rows with the same context are one request, so that it is ranked once."""
    log.require(*(name for name in schema.inputs if name not in schema.added))
    columns = {name: raw_values(log.column(name)) for name in log.frame.columns if name in schema.columns}
    varying = [name for name in schema.candidates if name in columns]
    shared = [name for name in schema.inputs if name in columns and name not in (*varying, schema.position)]
    candidates: dict[str, tuple[int, Fields]] = {}
    requests: dict[str, Asked] = {}
    for row in np.flatnonzero(known).tolist():
        candidate, context = ({name: columns[name][row] for name in names} for names in (varying, shared))
        _, rows, indices = requests.setdefault(repr(context), (context, [], []))
        rows.append(row)
        indices.append(candidates.setdefault(repr(candidate), (len(candidates), candidate))[0])
    offered = {choices.CANDIDATES: [candidate for _, candidate in candidates.values()]}
    return ((context | offered, rows, indices) for context, rows, indices in requests.values())
