"""A registry's Protobuf schema to descriptors. It is a .proto text or, from some clients, a descriptor in Base64."""

import base64
import importlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from .registry import Registered

_IMPORT = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']""")
_GOOGLE = re.compile(r"google/(protobuf|type)/\w+\.proto")
# Confluent's registry prints a map's entries with this option, which protoc refuses in a text. Another stands in.
_MAP_ENTRY = re.compile(r"\boption\s+map_entry\s*=\s*true")
_STAND_IN_OPTION = "no_standard_descriptor_accessor"
_MAIN_FILE = "deepgbm-subject.proto"  # the name of a schema that nothing imports
_PROTOC_SECONDS = 60  # it trades patience on a busy machine against how long one schema can hold up the stream
_DECIMAL = "package confluent.type; message Decimal {bytes value = 1; uint32 precision = 2; int32 scale = 3;}"
_META = (
    'package confluent; import "google/protobuf/descriptor.proto";'
    "message Rule {string name = 1; string doc = 2; string expr = 3; string sql = 4;}"
    "message Meta {string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4;}"
    "extend google.protobuf.FileOptions {Meta file_meta = 1088;}"
    "extend google.protobuf.MessageOptions {Meta message_meta = 1088;}"
    "extend google.protobuf.FieldOptions {Meta field_meta = 1088;}"
    "extend google.protobuf.EnumOptions {Meta enum_meta = 1088;}"
    "extend google.protobuf.EnumValueOptions {Meta enum_value_meta = 1088;}"
)
# Registries know these files and Google's by heart, and list no reference to them.
_CONFLUENT = {
    "confluent/type/decimal.proto": _DECIMAL,
    "confluent/types/decimal.proto": _DECIMAL,
    "confluent/type/variant.proto": "package confluent.type; message Variant {bytes metadata = 1; bytes value = 2;}",
    "confluent/meta.proto": _META,
}


def described(schema: Registered) -> tuple[Any, FileDescriptorProto]:
    """The schema's `FileDescriptor`, and its proto with the messages in order. Raises `ValueError` if unusable."""
    files: dict[str, FileDescriptorProto] = {}
    pool = DescriptorPool()
    try:
        for part in (*schema.dependencies(), schema):
            _add_file(part.name or _MAIN_FILE, part.text, files)
        for file in files.values():
            pool.Add(file)
    except (TypeError, ImportError, DecodeError, subprocess.TimeoutExpired) as error:
        raise ValueError(str(error)) from None
    return pool.FindFileByName(_MAIN_FILE), files[_MAIN_FILE]


def _add_file(name: str, text: str, files: dict[str, FileDescriptorProto]) -> None:
    """Put the descriptor of the schema `text` in `files` under `name`, after the built-in files that it imports."""
    if name in files:
        return
    is_proto_text = ";" in text or "{" in text  # Base64 has neither
    if is_proto_text:
        _add_built_ins(_IMPORT.findall(text), files)
        file = _compiled(text, files)
    else:
        file = FileDescriptorProto.FromString(base64.b64decode(text))
        _add_built_ins(file.dependency, files)
    file.name = name
    files[name] = file


def _add_built_ins(imports: Iterable[str], files: dict[str, FileDescriptorProto]) -> None:
    """Put those of `imports` in `files` that are Confluent's or Google's, for which a registry lists no reference."""
    for name in imports:
        if name in _CONFLUENT:
            _add_file(name, f'syntax = "proto3"; {_CONFLUENT[name]}', files)
        elif _GOOGLE.fullmatch(name):
            module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
            _add_file(name, base64.b64encode(module.DESCRIPTOR.serialized_pb).decode(), files)


def _compiled(text: str, imported: dict[str, FileDescriptorProto]) -> FileDescriptorProto:
    """The descriptor that protoc makes of a .proto text. Raises `ValueError` with its first complaint."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _MAIN_FILE).write_text(_MAP_ENTRY.sub(f"option {_STAND_IN_OPTION} = true", text), "utf-8")
        Path(folder, "in").write_bytes(FileDescriptorSet(file=imported.values()).SerializeToString())
        flags = "--descriptor_set_in=in", "--descriptor_set_out=out", "-I.", _MAIN_FILE
        command = sys.executable, "-m", "grpc_tools.protoc", *flags
        protoc = subprocess.run(command, cwd=folder, capture_output=True, timeout=_PROTOC_SECONDS)
        if protoc.returncode:
            raise ValueError(protoc.stderr.decode(errors="replace").partition("\n")[0])
        file = FileDescriptorSet.FromString(Path(folder, "out").read_bytes()).file[0]
    _restore_map_entries(file.message_type)
    return file


def _restore_map_entries(messages: Iterable[Any]) -> None:
    """Set `map_entry` again, at any depth, where another option stood in for it because protoc refuses it in a text."""
    for message in messages:
        if getattr(message.options, _STAND_IN_OPTION) and [field.name for field in message.field] == ["key", "value"]:
            message.options.map_entry = True
        _restore_map_entries(message.nested_type)
