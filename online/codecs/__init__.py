"""Record formats: bytes to columns, and predictions to bytes."""

from .codec import Codec
from .json import Json

# A record that no other codec recognises goes to the first, which then says what is wrong with it.
CODECS: list[type[Codec]] = [
    Json,
]


def codec_named(name: str) -> type[Codec]:
    for codec in CODECS:
        if codec.name == name:
            return codec
    raise ValueError(f"{name!r} is not one of {', '.join(codec.name for codec in CODECS)}")
