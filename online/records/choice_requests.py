"""A request with candidates, as rows for the model."""

import uuid
from collections.abc import Callable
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

MOST_CANDIDATES = 10_000
Derive = Callable[[Fields, Fields], Fields]  # from a request's fields and a candidate's, the latter with derived ones
_content = msgspec.json.Encoder(order="deterministic").encode


class TooManyError(ValueError):
    """A request is past a limit."""


@dataclass(frozen=True)
class ChoiceRequest:
    """The last four are aligned, and hold a repeated candidate once."""

    id: Any
    top: int
    context: Fields
    candidates: list[Fields]
    indices: list[int]  # in the request's own list
    keys: Array  # hashes of the candidates
    rows: Rows  # in the first position

    def values(self, name: str) -> list[Any]:
        """A candidate's fields are laid over the request's."""
        shared = self.context.get(name)
        return [candidate.get(name, shared) for candidate in self.candidates]


class RequestDecoder:
    def __init__(self, schema: Schema, derive: Derive | None = None) -> None:
        self._schema, self._whole, self._rows, self._derive = schema, schema.columns, RowDecoder(schema), derive
        self._wanted = frozenset(schema.candidates)

    def decode(self, fields: Fields, top: int, key: Any = None) -> ChoiceRequest:
        """`fields` are flat. `key` is the id, if they have none. Raises `ValueError` with the reason."""
        schema, context = self._schema, dict(self._schema.with_present_names(fields))
        if not schema.candidates:
            raise ValueError("the model cannot choose, as it was bootstrapped without --candidate")
        given, name = context.pop(CANDIDATES, None), context.pop(schema.id or ID, None)
        if "top" not in self._whole and (own := context.pop("top", None)) is not None:
            top = own
        if type(top) is not int or not 1 <= top <= MOST_SLOTS:
            raise ValueError(f"field 'top' is a whole number from 1 to {MOST_SLOTS}, and not {shown(top)}")
        if isinstance(name, list | dict):
            raise ValueError(f"field {schema.id or ID!r} is not a single value")
        context.pop(schema.label, None)
        candidates, indices, keys = self._distinct(given, context)
        named, same = set[str]().union(*candidates), np.zeros(len(candidates), int)
        if candidates and not named & self._wanted:
            raise ValueError(f"no key of a candidate is a column of --candidate, such as {schema.candidates[0]!r}")

        def column(name: str) -> Column:
            if name in named and name != schema.position:
                shared = context.get(name)
                return [candidate.get(name, shared) for candidate in candidates]
            return Coded([1 if name == schema.position else context.get(name)], same)

        rows, faults = self._rows.decode(len(candidates), column)
        if faults.features:
            raise ValueError(f"candidate {indices[place := min(faults.features)]}: {faults.features[place]}")
        name = next((own for own in (name, key) if own not in (None, "")), None)
        return ChoiceRequest(uuid.uuid4().hex if name is None else name, top, context, candidates, indices, keys, rows)

    def _distinct(self, given: Any, context: Fields) -> tuple[list[Fields], list[int], Array]:
        if not isinstance(given, list | tuple):
            raise ValueError(f"field {CANDIDATES!r} is {'missing' if given is None else 'not a list'}")
        if len(given) > MOST_CANDIDATES:
            raise TooManyError(f"a request takes up to {MOST_CANDIDATES:,} candidates, and this one has {len(given):,}")
        firsts: dict[int, int] = {}
        for index, candidate in enumerate(given):
            if not isinstance(candidate, dict):
                raise ValueError(f"candidate {index} is not an object")
            firsts.setdefault(xxhash.xxh3_64_intdigest(_content(candidate)), index)
        candidates = [flatten(given[index], self._whole) for index in firsts.values()]
        if self._derive:
            candidates = [self._derive(context, candidate) for candidate in candidates]
        if self._schema.former_names:
            candidates = list(map(self._schema.with_present_names, candidates))
        return candidates, list(firsts.values()), np.fromiter(firsts, np.uint64, len(firsts))
