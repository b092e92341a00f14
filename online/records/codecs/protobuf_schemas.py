"""A registry's Protobuf schema to descriptors. It is a .proto text or, from some clients, a descriptor in Base64."""

import base64
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from .registry import Registered

_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']""")
_GOOGLE = re.compile(r"google/(protobuf|type)/\w+\.proto")
# Confluent's registry prints a map's entries with this option, which protoc refuses in a text. Another stands in.
_MAP_ENTRY, _UNUSED_OPTION = re.compile(r"\boption\s+map_entry\s*=\s*true"), "no_standard_descriptor_accessor"
_OWN_NAME = "deepgbm-subject.proto"
_PROTOC_SECONDS = 60
_DECIMAL = "package confluent.type; message Decimal {bytes value = 1; uint32 precision = 2; int32 scale = 3;}"
_META = (
    'package confluent; import "google/protobuf/descriptor.proto";'
    "message Rule {string name = 1; string doc = 2; string expr = 3; string sql = 4;}"
    "message Meta {string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4;}"
) + "".join(
    f"extend google.protobuf.{owner}Options {{Meta {name}_meta = 1088;}}"
    for owner in ("File", "Message", "Field", "Enum", "EnumValue")
    for name in [owner.replace("mV", "m_V").lower()]
)
# Registries know these files and Google's by heart, and list no reference to them.
_CONFLUENT = {
    "confluent/type/decimal.proto": _DECIMAL,
    "confluent/types/decimal.proto": _DECIMAL,
    "confluent/type/variant.proto": "package confluent.type; message Variant {bytes metadata = 1; bytes value = 2;}",
    "confluent/meta.proto": _META,
}


def described(schema: Registered) -> Any:
    """The file's descriptor. Raises `ValueError` if there can be none."""
    files: dict[str, FileDescriptorProto] = {}
    pool = DescriptorPool()
    try:
        for own in (*schema.dependencies(), schema):
            _add(own.name or _OWN_NAME, own.text, files)
        for file in files.values():
            pool.Add(file)
    except (TypeError, ImportError, DecodeError, subprocess.TimeoutExpired) as error:
        raise ValueError(str(error)) from None
    return pool.FindFileByName(_OWN_NAME), files[_OWN_NAME]


def _add(name: str, text: str, files: dict[str, FileDescriptorProto]) -> None:
    """After all that it imports."""
    if name in files:
        return
    file = None if ";" in text or "{" in text else FileDescriptorProto.FromString(base64.b64decode(text))
    for needed in file.dependency if file else _IMPORT.findall(text):
        if needed in _CONFLUENT:
            _add(needed, f'syntax = "proto3"; {_CONFLUENT[needed]}', files)
        elif _GOOGLE.fullmatch(needed):
            module = importlib.import_module(needed.removesuffix(".proto").replace("/", ".") + "_pb2")
            _add(needed, base64.b64encode(module.DESCRIPTOR.serialized_pb).decode(), files)
    files[name] = file or _compiled(text, files)
    files[name].name = name


def _compiled(text: str, imported: dict[str, FileDescriptorProto]) -> FileDescriptorProto:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _OWN_NAME).write_text(_MAP_ENTRY.sub(f"option {_UNUSED_OPTION} = true", text), "utf-8")
        Path(folder, "in").write_bytes(FileDescriptorSet(file=imported.values()).SerializeToString())
        flags = "--descriptor_set_in=in", "--descriptor_set_out=out", "-I.", _OWN_NAME
        command = sys.executable, "-m", "grpc_tools.protoc", *flags
        if (done := subprocess.run(command, cwd=folder, capture_output=True, timeout=_PROTOC_SECONDS)).returncode:
            raise ValueError(done.stderr.decode(errors="replace").partition("\n")[0])
        file = FileDescriptorSet.FromString(Path(folder, "out").read_bytes()).file[0]
    for message in (messages := list(file.message_type)):
        messages += message.nested_type
        if getattr(message.options, _UNUSED_OPTION) and [field.name for field in message.field] == ["key", "value"]:
            message.options.map_entry = True
    return file
