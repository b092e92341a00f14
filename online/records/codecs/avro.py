"""Avro. A record is read by the schema that wrote it, so that a schema may change in the middle of a topic."""

import functools
import io
import json
from typing import TYPE_CHECKING, Any

import msgspec

from ....model.extras import extra
from ..answers import Prediction
from . import avro_scan
from .avro_schemas import parsed_schema, with_base64
from .cells import Scanner
from .codec import Codec, Fields, Outputs, Read, Write
from .json_predictions import id_text

if TYPE_CHECKING:
    from .registry import Registered, Registry


class Avro(Codec):
    name = "avro"
    schema_type = "AVRO"

    @staticmethod
    def reader(schema: "Registered") -> Read:
        parsed = parsed_schema(schema)
        # The compiled reader would overflow the stack on a record that nests itself deeply enough.
        module = "fastavro._read_py" if parsed.is_recursive else "fastavro"
        read = extra(module, "avro").schemaless_reader
        texts = [part.text for part in (*schema.dependencies(), schema)]
        has_bytes = any('"bytes"' in text or '"fixed"' in text for text in texts)

        def read_fields(data: bytes) -> Fields:
            source = io.BytesIO(data)
            try:
                value = read(source, parsed.wrapper)["value"]
                if has_bytes:
                    value = with_base64(value)
            except Exception as error:
                reason = str(error).partition(" from <")[0]  # what follows is an address
                raise ValueError(f"broken Avro: {type(error).__name__} {reason}") from None
            if source.tell() < len(data):
                raise ValueError("broken Avro: it is longer than its schema says")
            return value if isinstance(value, dict) else {"": value}

        return read_fields

    @staticmethod
    def scanner(schema: "Registered") -> Scanner:
        parsed = parsed_schema(schema)
        [value] = parsed.wrapper["fields"]
        return functools.partial(avro_scan.scan_of, value["type"], parsed.named_types)

    @staticmethod
    def writer(registry: "Registry | None", subject: str, outputs: Outputs) -> Write:
        assert registry
        fastavro = extra("fastavro", "avro")
        schema = _prediction_schema(outputs)
        prefix = registry.register(subject, "AVRO", json.dumps(schema))
        parsed = fastavro.parse_schema(schema)

        def encode(prediction: Prediction) -> bytes:
            prediction.id = id_text(prediction)
            data = io.BytesIO()
            fastavro.schemaless_writer(data, parsed, msgspec.to_builtins(prediction))
            return prefix + data.getvalue()

        return lambda answers: list(map(encode, answers.messages()))


def _prediction_schema(outputs: Outputs) -> dict[str, Any]:
    """The Avro schema of the published predictions."""
    reason = _record_schema("Reason", {"column": "string", "contribution": "double"})
    types = {
        "id": ["null", "string"],
        "prediction": "string" if outputs.multiclass else "double",
        "model_version": "long",
        "source": _record_schema("Source", {"topic": "string", "partition": "int", "offset": "long"}),
        "probabilities": ["null", {"type": "map", "values": "double"}],
        "decision": ["null", "boolean"],
        "threshold": ["null", "double"],
        "reasons": ["null", {"type": "array", "items": reason}],
    }
    if outputs.quantiles:
        types["quantiles"] = ["null", {"type": "map", "values": "double"}]
    return _record_schema("Prediction", types)


def _record_schema(name: str, types: dict[str, Any]) -> dict[str, Any]:
    """The schema of a record with a field for each of `types`. A union is optional, and null by default."""
    fields = []
    for field_name, field_type in types.items():
        field = {"name": field_name, "type": field_type}
        if isinstance(field_type, list):
            field["default"] = None
        fields.append(field)
    return {"type": "record", "name": name, "namespace": "deepgbm", "fields": fields}
