"""Answers a request with the best of its candidates, and makes the events by which the learner hears of them.

Candidates are ranked by their value: the prediction, or the user's expression of it. To explore, several rankings are
sampled from the model's uncertainty, and one is drawn. A chosen candidate's propensity is the chance of that choice.

A position, or slot, is the place in which a candidate is shown, from 1. A candidate's `place` is its index among the
request's distinct candidates. The session predicts with the model, after `observe` has added features such as counts of
a customer's past. Reasons are the columns that moved a prediction most.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from ..learner.answer import Answer, Arrival
from ..learner.policy.exploration import Ranking, beside_control, drawn, rankings
from ..learner.settings import ChoiceSettings
from ..model.arrays import Array
from ..model.data import choices
from ..model.data.schema import Rows, Schema
from ..model.data.values import exact_spelling
from ..model.features.positions import Positions
from ..model.model import Model
from .control_group import Assignment, ControlGroup
from .records.answers import Choice, Chosen, ignored_keys
from .records.choice_requests import ChoiceRequest, RequestDecoder, TooManyError
from .records.choice_value import Value
from .records.codecs.codec import Fields
from .records.codecs.json import encode_event
from .records.record import MAX_RECORD_BYTES

_LEAST_UNCERTAINTY = 1e-6  # as a share of 1 + |prediction|, so that the value's slope can be worked out


class Predicting(Protocol):
    """What a chooser needs of a session."""

    version: int

    @property
    def model(self) -> Model: ...

    def observe(self, rows: Rows, arrival: Arrival) -> Rows: ...

    def answer(self, rows: Rows, arrival: Arrival, reasons: int | None = None) -> Answer: ...


@dataclass(frozen=True)
class Ranked:
    """A request whose candidates have been predicted. The rows and the next three arrays have an entry for each."""

    request: ChoiceRequest
    rows: Rows  # with the features that the operators add
    predictions: Array  # in the first position
    values: Array
    slopes: Array  # how much the value rises with the prediction
    rankings: Array  # from which one is drawn


@dataclass(frozen=True)
class Decided:
    """A request with the ranking that was drawn for it."""

    ranked: Ranked
    ranking: Ranking
    rows: Rows  # the chosen, in their positions
    answer: Choice
    assignment: Assignment | None  # with --holdout


class Chooser:
    """For models with one schema."""

    def __init__(self, schema: Schema, settings: ChoiceSettings, used: Iterable[str] = ()) -> None:
        """`used` are fields that are no columns, and that expressions read."""
        self._schema = schema
        self._settings = settings
        self._value = Value(settings.value, schema)
        self._decoder = RequestDecoder(schema)
        self._positions = Positions(schema)
        self._control_group = ControlGroup(schema, settings) if settings.holdout and schema.candidates else None
        self._known_keys = schema.columns.union(used, self._value.names, *schema.former_names.values())

    def warm_up(self) -> None:
        """Compile the ranking's loop now, on one blank candidate."""
        rankings(np.zeros(1), np.zeros(1), np.zeros(1, np.uint64), 0, 1, 1.0)

    def decode(self, fields: Fields, key: Any = None) -> ChoiceRequest:
        """Read a request, whose id is `key` if its fields have none. Raises `ValueError` with the reason."""
        return self._decoder.decode(fields, self._settings.top, key)

    def rank(self, session: Predicting, request: ChoiceRequest) -> Ranked:
        """Predict and value each candidate of a request, and sample the rankings from which the choice is drawn."""
        rows, predictions, optimistic = _predict_candidates(session, request.rows)
        values, optimistic_values = self._value(request, np.vstack([predictions, optimistic]))
        value_rise = optimistic_values - values
        seed = session.model.counts.learned
        sampled = rankings(values.copy(), np.abs(value_rise), request.keys, seed, request.top, self._settings.explore)
        return Ranked(request, rows, predictions, values, value_rise / (optimistic - predictions), sampled)

    def choose(self, session: Predicting, request: ChoiceRequest, reasons: int) -> Decided:
        """Choose among a request's candidates, and give each of the chosen that many `reasons`.

        The draw is seeded by the request's id, and nothing is counted. Raises `ValueError` with the reason.
        """
        ranked = self.rank(session, request)
        request_name = _printable(exact_spelling(request.id))
        ranking, assignment = self._draw(ranked, xxhash.xxh3_64_intdigest(request_name.encode()))
        places = ranking.places
        rows = self._positions.moved(ranked.rows[places], np.arange(1, len(places) + 1))
        predictions = ranked.predictions[places]
        explanations: Any = [None] * len(places)
        has_later_positions = bool(self._schema.position) and len(places) > 1
        if len(places) and (reasons or has_later_positions):
            answer = session.answer(rows, Arrival.QUESTION, reasons)
            predictions = answer.predictions[:, 0]
            if answer.decisions:
                explanations = answer.decisions.reasons
        chosen = []
        for rank, place in enumerate(places.tolist()):
            index = request.indices[place]
            prediction = float(predictions[rank])
            propensity = float(ranking.propensities[rank])
            chosen.append(
                Chosen(f"{request_name}/{index}", index, rank + 1, prediction, propensity, explanations[rank])
            )
        request_id = _printable(request.id) if isinstance(request.id, str) else request.id
        ignored = ignored_keys(set(request.context).union(*request.candidates) - self._known_keys)
        choice = Choice(request_id, session.version, chosen, ignored=ignored)
        if assignment:
            choice.group = "control" if assignment.is_control else "model"
        return Decided(ranked, ranking, rows, choice, assignment)

    def _draw(self, ranked: Ranked, draw: int) -> tuple[Ranking, Assignment | None]:
        """The ranking that the request gets, and its group if there is a control group."""
        if not self._control_group:
            return drawn(ranked.rankings, draw), None
        assignment = self._control_group.assign(ranked.request)
        return beside_control(ranked.rankings, draw, self._control_group.share, assignment.is_control), assignment

    def events(self, decided: Decided) -> list[bytes]:
        """An ordinary JSON event for each of the chosen. The first also has the whole request, for `evaluate`."""
        request = decided.ranked.request
        events = []
        for rank in range(len(decided.answer.chosen)):
            fields = self._event_fields(decided, rank)
            if rank == 0:
                whole_request = request.context | {choices.CANDIDATES: request.candidates}
                fields[choices.REQUEST] = encode_event(whole_request).decode()
            events.append(encode_event(fields))
        if any(len(event) > MAX_RECORD_BYTES for event in events):
            raise TooManyError(f"a request that is logged takes up to {MAX_RECORD_BYTES // 1024} KiB")
        return events

    def _event_fields(self, decided: Decided, rank: int) -> Fields:
        """The event of the candidate chosen at `rank`, from 0: the request's fields, its own, and how it was chosen."""
        schema = self._schema
        ranked = decided.ranked
        answer = decided.answer
        chosen = answer.chosen[rank]
        place = decided.ranking.places[rank]
        fields = ranked.request.context | ranked.request.candidates[place]
        fields.pop(schema.label, None)

        # It was valued in the first position, and has been predicted again in the one that it got.
        slope = float(ranked.slopes[place])
        value = float(ranked.values[place] + slope * (chosen.prediction - ranked.predictions[place]))
        explored = int(decided.ranking.explored[rank])
        fields.update(
            zip(choices.NUMBERS, (len(answer.chosen), chosen.prediction, explored, value, slope), strict=True)
        )
        if decided.assignment:
            group = self._settings.holdout, int(decided.assignment.is_control), decided.assignment.bucket
            fields.update(zip(choices.GROUP_FIELDS, group, strict=True))
        fields[choices.SLOT] = chosen.position
        fields[choices.INDEX] = int(place)
        fields[choices.PROPENSITY] = chosen.propensity
        if schema.position:
            fields[schema.position] = chosen.position
            fields[choices.POSITION_COLUMN] = schema.position
        fields[choices.REQUEST_ID] = answer.id
        fields[choices.MODEL_VERSION] = answer.model_version
        if schema.id:
            fields[schema.id] = chosen.id
        return fields


def _predict_candidates(session: Predicting, rows: Rows) -> tuple[Rows, Array, Array]:
    """The candidates with their features, their predictions [n], and those a posterior standard deviation higher [n].

    Every candidate comes in the first position, so the positions that it had in the past bias nothing.
    """
    if not len(rows):
        return rows, np.zeros(0), np.zeros(0)
    rows = session.observe(rows, Arrival.CANDIDATE)
    answer = session.answer(rows, Arrival.CANDIDATE)
    predictions = answer.predictions[:, 0]
    optimistic = session.model.optimistic(answer.logged, answer.predictions)[:, 0]
    least_optimistic = predictions + _LEAST_UNCERTAINTY * (1 + np.abs(predictions))
    return rows, predictions, np.maximum(optimistic, least_optimistic)


def _printable(text: str) -> str:
    """`text` with any half of a surrogate pair escaped. JSON lets a text hold one, and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()
