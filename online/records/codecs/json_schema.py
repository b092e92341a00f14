"""JSON behind a schema's id. The producer has checked it against the schema, so it is only read."""

from typing import TYPE_CHECKING

import msgspec

from ....model.data.json_objects import parse_object
from ..answers import Prediction
from . import json_scan
from .cells import Scanner
from .codec import Codec, Outputs, Read, Write
from .json_predictions import compile_now, encode_predictions

if TYPE_CHECKING:
    from .registry import Registered, Registry


class JsonSchema(Codec):
    name = "json-schema"
    schema_type = "JSON"

    @staticmethod
    def reader(schema: "Registered") -> Read:
        return parse_object

    @staticmethod
    def scanner(schema: "Registered") -> Scanner:
        return json_scan.scan_of

    @staticmethod
    def writer(registry: "Registry | None", subject: str, outputs: Outputs) -> Write:
        assert registry
        prefix = registry.register(subject, "JSON", _prediction_schema())
        compile_now()
        return lambda answers: [prefix + (value or b"") for value in encode_predictions(answers)]


def _prediction_schema() -> str:
    """The JSON Schema of the published predictions."""
    _, types = msgspec.json.schema_components([Prediction], ref_template="#/definitions/{name}")
    prediction = types.pop("Prediction")
    # A registry refuses a new property of an open object, and without it the object takes one anyway.
    del prediction["properties"]["quantiles"]
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **prediction, "definitions": types}
    return msgspec.json.encode(schema).decode()
