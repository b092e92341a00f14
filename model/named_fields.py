"""Views that give names to the columns of a saved array. A version holds plain numbers, and the loops read fields."""

import numpy as np

from .arrays import Array


def with_fields(array: Array, fields: np.dtype) -> Array:
    """[..., fields] -> records [...], in the same memory if `array` is contiguous. All fields have `array`'s type."""
    return np.ascontiguousarray(array).view(fields)[..., 0]


def without_fields(records: Array) -> Array:
    """Records [...] -> [..., fields], in the same memory."""
    field_type = records.dtype[0]
    field_count = records.itemsize // field_type.itemsize
    return records.view(field_type).reshape(*records.shape, field_count)
