"""Record formats: bytes to fields, and predictions to bytes. Each imports its libraries only when it is used."""

from .avro import Avro
from .codec import Codec
from .json import Json
from .json_schema import JsonSchema
from .protobuf import Protobuf

# A record that no other codec recognises is taken for JSON, which then says what is wrong with it.
CODECS: list[type[Codec]] = [
    Json,
    Avro,
    Protobuf,
    JsonSchema,
]


def codec_named(name: str) -> type[Codec]:
    """The codec that --predictions-format calls `name`. Raises `ValueError` if there is none."""
    for codec in CODECS:
        if codec.name == name:
            return codec
    raise ValueError(f"{name!r} is not one of {', '.join(codec.name for codec in CODECS)}")
