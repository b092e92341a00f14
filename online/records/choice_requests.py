"""Turns a request to choose among candidates into rows for the model, one for each distinct candidate.

A request's other fields are its context. A candidate's row is its fields laid over the context's.

A position is the place in which a candidate is shown, from 1. Flat fields have dotted names for nested ones. A renamed
column has its present name and its former ones. A `Coded` is a column as distinct values, with an index for each row.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import xxhash

from ...model.arrays import Array
from ...model.data.choices import CANDIDATES, ID, MOST_SLOTS
from ...model.data.columns import Coded, Column
from ...model.data.json_objects import flatten
from ...model.data.schema import Rows, Schema
from ...model.data.values import shown
from ...model.features.decoding import RowDecoder
from .codecs.codec import Fields

MOST_CANDIDATES = 10_000  # in a request; it bounds the time and memory that one can take
_canonical_json = msgspec.json.Encoder(order="deterministic").encode


class TooManyError(ValueError):
    """A request is past a limit."""


@dataclass(frozen=True)
class ChoiceRequest:
    """The last four are aligned, and hold a repeated candidate once."""

    id: Any
    top: int  # how many to choose
    context: Fields
    candidates: list[Fields]
    indices: list[int]  # in the request's own list
    keys: Array  # hashes of the candidates
    rows: Rows  # in the first position

    def values(self, name: str) -> list[Any]:
        """Each candidate's value of the field `name`, or the context's where it has none."""
        shared = self.context.get(name)
        return [candidate.get(name, shared) for candidate in self.candidates]


class RequestDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._columns = schema.columns
        self._candidate_columns = frozenset(schema.candidates)
        self._row_decoder = RowDecoder(schema)

    def decode(self, fields: Fields, top: int, key: Any = None) -> ChoiceRequest:
        """Check a request's flat `fields`, and make its rows. Raises `ValueError` with the reason.

        `top` and `key` stand in for how many to choose and for the request's id, if the fields do not give them.
        """
        schema = self._schema
        if not schema.candidates:
            raise ValueError("the model cannot choose, as it was bootstrapped without --candidate")
        context = dict(schema.with_present_names(fields))
        listed: Any = context.pop(CANDIDATES, None)
        request_id = context.pop(schema.id or ID, None)
        top = self._pop_top(context, default=top)
        if isinstance(request_id, list | dict):
            raise ValueError(f"field {schema.id or ID!r} is not a single value")
        context.pop(schema.label, None)

        first_indices = _first_index_by_hash(listed)
        indices = list(first_indices.values())
        keys = np.fromiter(first_indices, np.uint64, len(first_indices))
        candidates = self._as_flat_fields([listed[index] for index in indices])
        rows = self._rows_of(candidates, indices, context)
        if request_id in (None, ""):
            request_id = uuid.uuid4().hex if key in (None, "") else key
        return ChoiceRequest(request_id, top, context, candidates, indices, keys, rows)

    def _pop_top(self, context: Fields, default: int) -> int:
        """How many candidates to choose. It takes the field `top` out of `context`, unless that is a model's column."""
        top = None if "top" in self._columns else context.pop("top", None)
        if top is None:
            top = default
        if type(top) is not int or not 1 <= top <= MOST_SLOTS:
            raise ValueError(f"field 'top' is a whole number from 1 to {MOST_SLOTS}, and not {shown(top)}")
        return top

    def _as_flat_fields(self, objects: list[Fields]) -> list[Fields]:
        """Each candidate's fields by their dotted, present names."""
        candidates = [flatten(candidate, self._columns) for candidate in objects]
        if self._schema.former_names:
            candidates = [self._schema.with_present_names(candidate) for candidate in candidates]
        return candidates

    def _rows_of(self, candidates: list[Fields], indices: list[int], context: Fields) -> Rows:
        """A row for each candidate, as if shown in the first position. Errors name a candidate by its `indices`."""
        schema = self._schema
        candidate_keys = set[str]().union(*candidates)
        if candidates and not candidate_keys & self._candidate_columns:
            raise ValueError(f"no key of a candidate is a column of --candidate, such as {schema.candidates[0]!r}")
        same_for_all = np.zeros(len(candidates), int)

        def column(name: str) -> Column:
            if name == schema.position:
                return Coded([1], same_for_all)
            shared = context.get(name)
            if name in candidate_keys:
                return [candidate.get(name, shared) for candidate in candidates]
            return Coded([shared], same_for_all)

        rows, faults = self._row_decoder.decode(len(candidates), column)
        if faults.features:
            first = min(faults.features)
            raise ValueError(f"candidate {indices[first]}: {faults.features[first]}")
        return rows


def _first_index_by_hash(listed: Any) -> dict[int, int]:
    """For the hash of each distinct candidate, where it first stands. Raises `ValueError` unless all are objects."""
    if not isinstance(listed, list | tuple):
        raise ValueError(f"field {CANDIDATES!r} is {'missing' if listed is None else 'not a list'}")
    if len(listed) > MOST_CANDIDATES:
        raise TooManyError(f"a request takes up to {MOST_CANDIDATES:,} candidates, and this one has {len(listed):,}")
    first_indices: dict[int, int] = {}
    for index, candidate in enumerate(listed):
        if not isinstance(candidate, dict):
            raise ValueError(f"candidate {index} is not an object")
        first_indices.setdefault(xxhash.xxh3_64_intdigest(_canonical_json(candidate)), index)
    return first_indices
