"""Answers a request with the best of its candidates, and makes the events by which the learner hears of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from ..learner.policy.exploration import Ranking, drawn, rankings
from ..learner.settings import ChoiceSettings
from ..learner.stage import Arrival
from ..model.arrays import Array
from ..model.data import choices
from ..model.data.schema import Rows, Schema
from ..model.data.values import exact_spelling
from ..model.features.positions import Positions
from .records.answers import Choice, Chosen, ignored_keys
from .records.choice_requests import ChoiceRequest, Derive, RequestDecoder, TooManyError
from .records.choice_value import Value
from .records.codecs.codec import Fields
from .records.codecs.json import encode_event
from .records.record import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from .session import Session

_LEAST_DOUBT = 1e-6  # of a prediction, so that the value's slope is known


@dataclass(frozen=True)
class Ranked:
    """The arrays have an entry for each of the request's candidates."""

    request: ChoiceRequest
    rows: Rows  # with their entity features
    predictions: Array  # in the first position
    values: Array
    slopes: Array  # of the value, in the prediction
    rankings: Array


@dataclass(frozen=True)
class Decided:
    ranked: Ranked
    ranking: Ranking
    rows: Rows  # the chosen, in their positions
    answer: Choice


class Chooser:
    """For models with one schema."""

    def __init__(
        self, schema: Schema, settings: ChoiceSettings, derive: Derive | None = None, used: Iterable[str] = ()
    ) -> None:
        """`used` are fields that are no columns, and that expressions read."""
        self._schema, self._settings, self._value = schema, settings, Value(settings.value, schema)
        self._decoder, self._positions = RequestDecoder(schema, derive), Positions(schema)
        self._read = schema.columns.union(used, self._value.names, *schema.former_names.values())

    def warm_up(self) -> None:
        rankings(np.zeros(1), np.zeros(1), np.zeros(1, np.uint64), 0, 1, 1.0)

    def decode(self, fields: Fields, key: Any = None) -> ChoiceRequest:
        """`key` is the id, if the fields have none. Raises `ValueError` with the reason."""
        return self._decoder.decode(fields, self._settings.top, key)

    def rank(self, session: "Session", request: ChoiceRequest) -> Ranked:
        """Every candidate is predicted for the first position, so the positions of the past bias nothing."""
        rows, both = request.rows, np.zeros((2, 0))
        if len(rows):
            answer = session.answer(rows := session.observe(rows, Arrival.CANDIDATE), Arrival.CANDIDATE)
            both = np.vstack([answer.predictions.T, session.model.optimistic(answer.logged, answer.predictions).T])
            both[1] = np.maximum(both[1], both[0] + _LEAST_DOUBT * (1 + np.abs(both[0])))
        values, hoped = self._value(request, both)
        given = request.keys, session.model.counts.learned, request.top, self._settings.explore
        found = rankings(values.copy(), np.abs(hoped - values), *given)
        return Ranked(request, rows, both[0], values, (hoped - values) / (both[1] - both[0]), found)

    def choose(self, session: "Session", request: ChoiceRequest, reasons: int) -> Decided:
        """It changes nothing. Raises `ValueError` with the reason."""
        ranked, name = self.rank(session, request), _printable(exact_spelling(request.id))
        ranking = drawn(ranked.rankings, xxhash.xxh3_64_intdigest(name.encode()))
        places, slots = ranking.places, np.arange(1, len(ranking.places) + 1)
        rows, predictions = self._positions.moved(ranked.rows[places], slots), ranked.predictions[places]
        why: Any = [None] * len(places)
        if len(places) and (reasons or (self._schema.position and len(places) > 1)):
            answer = session.answer(rows, Arrival.QUESTION, reasons)
            predictions, why = answer.predictions[:, 0], answer.decisions.reasons if answer.decisions else why
        indices = [request.indices[place] for place in places.tolist()]
        figures = slots.tolist(), predictions.tolist(), ranking.propensities.tolist()
        chosen = list(map(Chosen, (f"{name}/{index}" for index in indices), indices, *figures, why))
        own_id = _printable(request.id) if isinstance(request.id, str) else request.id
        ignored = ignored_keys({*request.context}.union(*request.candidates) - self._read)
        return Decided(ranked, ranking, rows, Choice(own_id, session.version, chosen, ignored=ignored))

    def events(self, decided: Decided) -> list[bytes]:
        """An ordinary event for each of the chosen. The first also has the whole request, for `deepgbm evaluate`."""
        schema, ranked, answer, events = self._schema, decided.ranked, decided.answer, []
        request = ranked.request
        for own, place, explored in zip(answer.chosen, decided.ranking.places, decided.ranking.explored, strict=True):
            slope = float(ranked.slopes[place])
            value = float(ranked.values[place] + slope * (own.prediction - ranked.predictions[place]))
            fields = request.context | request.candidates[place]
            fields.pop(schema.label, None)
            fields |= dict(
                zip(choices.NUMBERS, (len(answer.chosen), own.prediction, int(explored), value, slope), strict=True)
            )
            fields |= {choices.SLOT: own.position, choices.INDEX: int(place), choices.PROPENSITY: own.propensity}
            if schema.position:
                fields |= {schema.position: own.position, choices.POSITION_COLUMN: schema.position}
            fields |= {choices.REQUEST_ID: answer.id, choices.MODEL_VERSION: answer.model_version}
            fields |= {schema.id: own.id} if schema.id else {}
            if not events:
                fields[choices.REQUEST] = encode_event(
                    request.context | {choices.CANDIDATES: request.candidates}
                ).decode()
            events.append(encode_event(fields))
        if max(map(len, events), default=0) > MAX_RECORD_BYTES:
            raise TooManyError(f"a request that is logged takes up to {MAX_RECORD_BYTES // 1024} KiB")
        return events


def _printable(text: str) -> str:
    """JSON lets a text hold half a surrogate pair, and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()
