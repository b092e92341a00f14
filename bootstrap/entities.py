"""Settles which keys a model remembers."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.settings import ModelSettings
from .arrivals import Arrivals

_TRIAL_ROWS = 200_000


def with_entities(
    schema: Schema, rows: Rows, arrivals: Arrivals | None, named: Sequence[tuple[str, ...]], settings: ModelSettings
) -> Schema:
    """`rows` are in time order, have their times, and hold only the labels that may be used."""
    if named and not settings.memory and settings.preset != "paper":
        raise DeepGBMError("--entity names a key to remember, and --no-memory says to remember none")
    if not (schema.time and (named or settings.memory)):
        return schema
    timed = np.flatnonzero(~np.isnan(rows.times))
    if len(timed) < 2 or not np.ptp(rows.times[timed]):
        if named:
            raise DeepGBMError(f"--entity needs times that move on, and those of {schema.time!r} do not")
        return schema
    from .entity_choice import KeyChoice  # a model without a time loads none of their code

    # The latest labels say most, and rows after them can be tried on nothing.
    labelled = ~np.isnan(rows.labels)
    end = np.flatnonzero(labelled[timed]).max(initial=0) + 1
    tried = timed[max(0, end - _TRIAL_ROWS) : max(end, _TRIAL_ROWS)]
    choice = KeyChoice(schema, rows[tried], (arrivals or Arrivals.prompt(rows.labels)).only(labelled)[tried], settings)
    return replace(schema, keys=tuple(choice.named(named) if named else choice.best()))
