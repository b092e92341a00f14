"""One encoder for each kind of column, and the layout that places their outputs."""

from ..data.schema import Schema
from .categories import Categories
from .encoder import Encoder
from .numbers import Numbers
from .remembered import Remembered
from .tokens import Tokens

# A new kind goes last: saved models rely on this order.
ENCODERS: list[type[Encoder]] = [
    Numbers,
    Categories,
    Tokens,
    Remembered,
]


def encoders_of(schema: Schema) -> list[type[Encoder]]:
    """The encoders that a model with this schema has, in order."""
    return [encoder for encoder in ENCODERS if encoder.columns(schema) is not None]
