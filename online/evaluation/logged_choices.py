"""For `deepgbm evaluate`: puts a log's requests to another model or value, to see how likely each choice is then.

The log has a row for each candidate that was shown: its slot (position), its propensity (the chance that it had of that
slot), and its label. A log that `/choose` wrote also holds each request. Any other is flat: each row's candidates are
taken to be all that occur in the log.
"""

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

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


class _Request(NamedTuple):
    fields: Fields
    rows: list[int]  # of the log: what was shown for it
    indices: list[int]  # for each of those, which of its candidates that is


class _Logged(NamedTuple):
    """Columns of the log."""

    labels: Array
    slots: Array
    propensities: Array
    usable: Array  # bool: the row was shown, and has its label


def evaluate(
    session: Session, log: Table, choosing: ChoiceSettings, settings: EvaluateSettings, outcomes: Outcomes | None = None
) -> Evaluation:
    """Estimate what the session's model would have gained on the requests in `log`, had it chosen by `choosing`."""
    schema = session.schema
    if not schema.candidates:
        raise DeepGBMError("the model cannot choose, as it was bootstrapped without --candidate")
    flat = choices.REQUEST not in log.frame.columns
    log = log.with_present_names(schema)
    logged = _read_columns(log, schema, settings, outcomes or Outcomes(), flat)
    chooser = Chooser(schema, choosing.model_copy(update={"top": choices.MOST_SLOTS}))
    gain_of = Value(settings.gain, schema, "--gain") if settings.gain else Value(choosing.value, schema)

    requests = _flat_requests(log, schema, logged.usable) if flat else _logged_requests(log, logged.usable)
    pieces = []
    for number, request in enumerate(requests):
        try:
            shown = _weigh(request, logged, session, chooser, gain_of)
        except ValueError as error:
            raise DeepGBMError(f"row {log.places[request.rows[0]] + 1:,} of the log: {error}") from None
        pieces.append(shown if flat else shown.replace(requests=np.full(len(shown), number)))
    if not pieces:
        raise DeepGBMError("no choice in the log has its label; if only positives are reported, give --default-label")
    shown = Shown.join(pieces)
    numbered_from_zero = np.unique(shown.requests, return_inverse=True)[1]
    return estimate(shown.replace(requests=numbered_from_zero), flat)


def _read_columns(log: Table, schema: Schema, settings: EvaluateSettings, outcomes: Outcomes, flat: bool) -> _Logged:
    """Read the log's labels, slots and propensities, and refuse a usable row whose slot or propensity is impossible."""
    log.require(schema.label)
    labels = outcomes.labels(log, schema)
    propensities = _numbers(log, settings.propensity, "--propensity")
    slot_column = schema.position if flat else choices.SLOT
    slots = _numbers(log, slot_column, "--position") if slot_column else np.ones(len(log))
    usable = ~np.isnan(labels)
    if not flat:
        usable &= ~np.isnan(slots)
    is_chance = (propensities > 0) & (propensities <= 1)
    _refuse(
        log, usable & ~is_chance, settings.propensity, propensities, "a chance above 0 and at most 1 (0.25 for 25%)"
    )
    is_slot = (slots >= 1) & (slots <= choices.MOST_SLOTS) & (slots % 1 == 0)
    _refuse(log, usable & ~is_slot, slot_column, slots, f"a position from 1 to {choices.MOST_SLOTS}")
    return _Logged(labels, slots, propensities, usable)


def _weigh(request: _Request, logged: _Logged, session: Session, chooser: Chooser, gain_of: Value) -> Shown:
    """Rank the request anew, and give each of its logged choices its gain and its importance weight.

    Each choice counts as a request of its own, by its row's number. Raises `ValueError` if the request is unusable.
    """
    rows = request.rows
    slots = logged.slots[rows].astype(int)
    decoded = chooser.decode(request.fields | {"top": int(slots.max())})
    ranked = chooser.rank(session, decoded)
    places = np.array([decoded.indices.index(index) for index in request.indices])  # among the ranked candidates

    # Every candidate's gain as predicted, and then as it would be with each of the labels.
    distinct_labels, label_of_row = np.unique(logged.labels[rows], return_inverse=True)
    as_labelled = [np.full(len(ranked.rows), label) for label in distinct_labels]
    gains = gain_of(decoded, np.vstack([ranked.predictions, *as_labelled]))
    predicted_gains = gains[0]
    gains_by_label = gains[1:]

    # The rankings after the first are the chooser's equally likely draws. This is [draws, rows]: who gets each slot.
    drawn = ranked.rankings[1:, np.minimum(slots, ranked.rankings.shape[1]) - 1]
    new_chances = (drawn == places).mean(axis=0)
    return Shown(
        requests=np.array(rows),
        slots=slots,
        gains=gains_by_label[label_of_row, places],
        weights=new_chances / logged.propensities[rows],
        predicted=predicted_gains[places],
        predicted_anew=predicted_gains[drawn].mean(axis=0),
    )


def _refuse(log: Table, wrong: Array, name: str | None, numbers: Array, wanted: str) -> None:
    """If any row is marked as `wrong`, raise an error that names the first, with its value in the column `name`."""
    if not wrong.any():
        return
    row = wrong.argmax()
    held = "empty" if np.isnan(numbers[row]) else f"{numbers[row]:.15g}"
    raise DeepGBMError(f"row {log.places[row] + 1:,} of the log: {name!r} is not {wanted}; it is {held}")


def _numbers(log: Table, name: str, flag: str) -> Array:
    """The log's column `name` as numbers. If it is missing, the error says that `flag` asks for it."""
    log.column(name, flag)
    numbers = log.numbers(name)
    if not isinstance(numbers, np.ndarray):
        raise DeepGBMError(f"the column {name!r} of the log does not hold numbers")
    return numbers


def _logged_requests(log: Table, usable: Array) -> Iterator[_Request]:
    """The requests of a log that `/choose` wrote, each with its `usable` rows.

    Every row has its request's id, and one of them has the request's JSON. Where an id recurs, a row belongs to the
    nearest request that has it.
    """
    request_ids = raw_values(log.column(choices.REQUEST_ID))
    texts = raw_values(log.column(choices.REQUEST))
    indices = _numbers(log, choices.INDEX, "the log")
    text_rows_by_id: dict[Any, list[int]] = {}
    for row, text in enumerate(texts):
        if text:
            text_rows_by_id.setdefault(request_ids[row], []).append(row)

    rows_by_text_row: dict[int, list[int]] = {}
    for row in np.flatnonzero(usable).tolist():
        if text_rows := text_rows_by_id.get(request_ids[row]):
            rows_by_text_row.setdefault(_nearest(text_rows, row), []).append(row)

    for text_row, rows in rows_by_text_row.items():
        try:
            fields = parse_object(texts[text_row].encode())
        except ValueError as error:
            raise DeepGBMError(f"row {log.places[text_row] + 1:,} of the log: {choices.REQUEST!r}: {error}") from None
        yield _Request(fields, rows, indices[rows].astype(int).tolist())


def _nearest(ascending: list[int], number: int) -> int:
    """The one of `ascending` that is nearest to `number`, or the lower of two that are as near."""
    after = bisect.bisect_left(ascending, number)
    neighbours = ascending[max(after - 1, 0) : after + 1]
    return min(neighbours, key=lambda neighbour: abs(neighbour - number))


def _flat_requests(log: Table, schema: Schema, usable: Array) -> Iterator[_Request]:
    """Make up the requests of a flat log from its `usable` rows. Each request offers every candidate in the log.

    Rows with the same context are one request, so that it is ranked only once.
    """
    log.require(*schema.required_inputs)
    columns = {name: raw_values(log.column(name)) for name in log.frame.columns if name in schema.columns}
    of_candidate = [name for name in schema.candidates if name in columns]
    of_context = [name for name in schema.inputs if name in columns and name not in (*of_candidate, schema.position)]

    # The dictionaries go by `repr`, since fields cannot be hashed.
    candidates: list[Fields] = []
    index_of_candidate: dict[str, int] = {}
    requests: dict[str, _Request] = {}
    for row in np.flatnonzero(usable).tolist():
        candidate = {name: columns[name][row] for name in of_candidate}
        index = index_of_candidate.setdefault(repr(candidate), len(candidates))
        if index == len(candidates):
            candidates.append(candidate)
        context = {name: columns[name][row] for name in of_context}
        request = requests.setdefault(repr(context), _Request(context, [], []))
        request.rows.append(row)
        request.indices.append(index)
    for request in requests.values():
        yield request._replace(fields=request.fields | {choices.CANDIDATES: candidates})
