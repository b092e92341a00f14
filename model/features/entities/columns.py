"""Which of an event's columns the entities read."""

import numpy as np

from ...arrays import Array
from ...data.schema import Schema


def entity_columns(schema: Schema) -> tuple[Array, Array]:
    """Their places in `Rows.numbers`, and in `Rows.categories`."""
    numbers = {schema.numeric.index(name) for entity in schema.keys for name in entity.numbers}
    categories = {schema.categorical.index(name) for entity in schema.keys for name in entity.columns}
    return np.array(sorted(numbers), np.int64), np.array(sorted(categories), np.int64)
