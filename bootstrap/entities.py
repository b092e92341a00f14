"""Settles which entities a model keeps features for, such as a customer or a terminal. The schema calls them keys."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.settings import ModelSettings
from .arrivals import Arrivals

_TRIAL_ROWS = 200_000  # on which entities are tried out. More would show rarer ones, and slow the bootstrap


def with_entities(
    schema: Schema, rows: Rows, arrivals: Arrivals | None, named: Sequence[tuple[str, ...]], settings: ModelSettings
) -> Schema:
    """`schema` with the entities that the user has `named` by their columns, or else with those that help most.

    `rows` are in time order, and hold only the labels that may be used. Without `arrivals`, those count as prompt.
    A table whose times do not move on gets no entities.
    """
    if named and not settings.memory and settings.preset != "paper":
        raise DeepGBMError("--entity names a key to remember, and --no-memory says to remember none")
    if not (schema.time and (named or settings.memory)):
        return schema
    timed = np.flatnonzero(~np.isnan(rows.times))
    if len(timed) < 2 or not np.ptp(rows.times[timed]):
        if named:
            raise DeepGBMError(f"--entity needs times that move on, and those of {schema.time!r} do not")
        return schema
    from .entity_choice import EntityChoice  # a model without a time loads none of their code

    # The trial ends at the last label, since the latest labels say most, and rows after them say nothing.
    labelled = ~np.isnan(rows.labels)
    end = np.flatnonzero(labelled[timed]).max(initial=0) + 1
    start = max(0, end - _TRIAL_ROWS)
    tried = timed[start : start + _TRIAL_ROWS]
    if arrivals is None:
        arrivals = Arrivals.prompt(rows.labels)
    choice = EntityChoice(schema, rows[tried], arrivals.with_labels_only_for(labelled)[tried], settings)
    return replace(schema, keys=tuple(choice.named(named) if named else choice.best()))
