"""--holdout: which requests to choose belong to the control group, and so get the caller's own order.

A request's unit is its id, or its value of --holdout-by. Only the unit's hash decides, so every server agrees, and a
unit that is in the control group stays there when the share grows.
"""

from typing import NamedTuple

import xxhash

from ..learner.settings import ChoiceSettings
from ..model.data.choices import BUCKETS, ID
from ..model.data.reading import category_hashes
from ..model.data.schema import Schema
from ..model.data.values import exact_spelling, shown
from ..model.errors import DeepGBMError
from .records.choice_requests import ChoiceRequest

_SEED = 1  # the draw among rankings hashes the same id with the seed 0, and must be independent of the group


class Assignment(NamedTuple):
    is_control: bool
    bucket: int  # of the unit, from 0


class ControlGroup:
    def __init__(self, schema: Schema, settings: ChoiceSettings) -> None:
        self.share = settings.holdout
        self._column = _unit_column(schema, settings.holdout_by)
        self._hashes = category_hashes(schema, self._column or ID)

    def assign(self, request: ChoiceRequest) -> Assignment:
        """The request's group. Raises `ValueError` with the reason."""
        hashed = xxhash.xxh3_64_intdigest(self._unit(request), _SEED)
        return Assignment(is_control=hashed < self.share * 2**64, bucket=hashed % BUCKETS)

    def _unit(self, request: ChoiceRequest) -> bytes:
        """The bytes that name the request's unit. A request without a value for the column is a unit by itself."""
        value = request.context.get(self._column) if self._column else None
        if isinstance(value, list | dict):
            raise ValueError(f"field {self._column!r} is not a single value")
        if self._hashes[value] == self._hashes[None]:
            return exact_spelling(request.id).encode(errors="backslashreplace")
        return int(self._hashes[value]).to_bytes(8, "little")  # so that all spellings of a value are one unit


def _unit_column(schema: Schema, name: str | None) -> str | None:
    """The present name of the column of --holdout-by, or None for the request's id. It refuses an unsuitable one."""
    if name is None:
        return None
    column = schema.present_name(name)
    if column == (schema.id or ID):
        return None
    if column not in schema.columns:
        raise DeepGBMError(
            f"--holdout-by: the model has no column {shown(name)}; `deepgbm columns --add NAME:ignored` adds one"
        )
    if column in (*schema.candidates, schema.position, schema.label):
        raise DeepGBMError(f"--holdout-by: {shown(name)} is not the same for all of a request's candidates")
    return column
