"""The codec for Protobuf. `protobuf_messages.py` does its work, and is imported late, as it needs an optional extra."""

from typing import TYPE_CHECKING

from ....model.extras import extra
from .cells import Scanner
from .codec import Codec, Outputs, Read, Write

if TYPE_CHECKING:
    from .registry import Registered, Registry


class Protobuf(Codec):
    name = "protobuf"
    schema_type = "PROTOBUF"

    @staticmethod
    def reader(schema: "Registered") -> Read:
        extra("grpc_tools.protoc", "protobuf")
        from .protobuf_messages import reader

        return reader(schema)

    @staticmethod
    def scanner(schema: "Registered") -> Scanner:
        from .protobuf_messages import scanner

        return scanner(schema)

    @staticmethod
    def writer(registry: "Registry | None", subject: str, outputs: Outputs) -> Write:
        assert registry
        extra("grpc_tools.protoc", "protobuf")
        from .protobuf_messages import writer

        return writer(registry, subject, outputs)
