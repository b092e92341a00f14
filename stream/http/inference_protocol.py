"""The Open Inference Protocol (KServe V2), with Triton's binary tensors.

An input tensor is a column, by its name, with the shape [rows] or [rows, width]. Each row becomes a JSON event, and
each field of the replies becomes an output tensor. A body is JSON, which binary tensors may follow.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from ...learner.settings import PolicySettings
from ...model.data.schema import LIST, Schema
from ...model.data.values import shown
from ...online.records.answers import ignored_keys
from ...online.records.record import MAX_RECORD_BYTES
from .handler import Replies, check_count
from .json_bodies import with_nulls
from .refusal import RefusalError

HEADER_LENGTH = "Inference-Header-Content-Length"
_NUMBERS = {  # NumPy's type for each of the protocol's
    "BOOL": "?",
    "INT8": "<i1",
    "INT16": "<i2",
    "INT32": "<i4",
    "INT64": "<i8",
    "UINT8": "<u1",
    "UINT16": "<u2",
    "UINT32": "<u4",
    "UINT64": "<u8",
    "FP16": "<f2",
    "FP32": "<f4",
    "FP64": "<f8",
}
_MOST_NAME_CHARACTERS = 2**24  # each event repeats the names, so a small body could else make gigabytes
_MOST_INPUTS = 10_000  # tensors in a request, each of which costs some Python
_decode_data = msgspec.json.Decoder(
    list[list[str | float | int | bool | None] | str | float | int | bool | None]
).decode
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _TensorParameters(msgspec.Struct):
    binary_data_size: _Count | None = None


class _Tensor(msgspec.Struct):
    name: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=2)]
    datatype: str
    data: msgspec.Raw = msgspec.Raw(b"[]")  # read only once the shapes are within the limits
    parameters: _TensorParameters | None = None

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


class _Output(msgspec.Struct):
    name: str


class _Parameters(msgspec.Struct):
    explain: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Inference(msgspec.Struct):
    inputs: Annotated[list[_Tensor], msgspec.Meta(min_length=1)]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


def read_request(body: bytes, header_length: str | None, schema: Schema) -> tuple[Inference, Iterator[bytes]]:
    """The request, and its rows as JSON events, each of which is made when it is asked for.

    `header_length` is the length of the JSON, if binary tensors follow it.
    """
    try:
        place = len(body) if header_length is None else int(header_length)
        request = msgspec.json.decode(with_nulls(body[:place]), type=Inference)
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, f"it is no inference request: {error}") from None
    _check_shapes(request.inputs)
    categorical = set(schema.categorical)
    columns = {}
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        binary = None
        if size is not None:
            binary = body[place : place + size]
            place += size
        try:
            values = _values(tensor, binary)
        except ValueError as error:
            raise RefusalError(400, f"the input {shown(tensor.name)}: {error}") from None
        as_typed = tensor.datatype == "FP32" and tensor.name in categorical and tensor.width == 1
        columns[tensor.name] = map(_as_typed, values) if as_typed else _column(tensor, values, schema)
    rows = zip(*columns.values(), strict=True)
    return request, (msgspec.json.encode(dict(zip(columns, row, strict=True))) for row in rows)


def _check_shapes(inputs: list[_Tensor]) -> None:
    """Refuse inputs that differ in their count of rows, or would make too much, before any values are read."""
    if len(inputs) > _MOST_INPUTS:
        raise RefusalError(413, f"a request takes up to {_MOST_INPUTS:,} inputs, and this one has {len(inputs):,}")
    short = min(inputs, key=lambda tensor: tensor.rows)
    long = max(inputs, key=lambda tensor: tensor.rows)
    check_count(long.rows)
    if short.rows < long.rows:
        raise RefusalError(400, f"the input {shown(short.name)} has fewer rows than {shown(long.name)}")
    if long.rows * sum(max(1, len(tensor.name)) for tensor in inputs) > _MOST_NAME_CHARACTERS:
        raise RefusalError(413, f"the inputs' names, once for each row, exceed {_MOST_NAME_CHARACTERS:,} characters")
    if sum(tensor.width for tensor in inputs) > MAX_RECORD_BYTES // 2:
        raise RefusalError(413, f"a row takes up to {MAX_RECORD_BYTES // 2:,} values")


def _values(tensor: _Tensor, binary: bytes | None) -> list[Any]:
    """A tensor's values as one flat list, from `binary` or else from its JSON.

    It raises if they do not fit its shape.
    """
    count = math.prod(tensor.shape)
    if tensor.datatype not in ("BYTES", *_NUMBERS):
        raise ValueError(f"{shown(tensor.datatype)} is not one of BYTES, {', '.join(_NUMBERS)}")
    if binary is None:
        values = _decode_data(tensor.data)
        if len(values) == tensor.rows:  # they may be nested by row
            rows = (row if isinstance(row, list) else [row] for row in values)
            values = list(itertools.chain.from_iterable(rows))
    elif tensor.datatype == "BYTES":
        values = list(itertools.islice(_texts(binary), count + 1))
    else:
        values = np.frombuffer(binary, _NUMBERS[tensor.datatype])[: count + 1].tolist()
    if len(values) != count:
        raise ValueError(f"its shape is {tensor.shape}, and it has {'more' if len(values) > count else 'fewer'} values")
    return values


def _column(tensor: _Tensor, values: list[Any], schema: Schema) -> Iterable[Any]:
    """A value for each row, or a list of them if the tensor is wider than 1. Only a vector's has no padding."""
    width = tensor.width
    if width == 1:
        return values
    rows = (values[row * width : (row + 1) * width] for row in range(tensor.rows))
    return rows if schema.present_name(tensor.name) in schema.vectors else map(_without_padding, rows)


def _without_padding(values: list[Any]) -> list[Any]:
    """Padding is an empty text, null or NaN, which alone does not equal itself."""
    return [value for value in values if value not in ("", None) and value == value]


def _as_typed(value: Any) -> Any:
    """The short decimal that a 32-bit float stands for: the category 0.1 arrives as 0.10000000149. Others stay."""
    widened = isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if widened else value


def _texts(binary: bytes) -> Iterator[str]:
    """The values of a binary BYTES tensor, each of which follows its length in 4 bytes."""
    place = 0
    while place < len(binary):
        end = place + 4 + int.from_bytes(binary[place : place + 4], "little")
        if end > len(binary):
            raise ValueError("its bytes end within a value")
        yield binary[place + 4 : end].decode()
        place = end


def check_outputs(request: Inference, schema: Schema, policy: PolicySettings, explains: bool) -> None:
    """Refuse a request for an output that there is not. It runs before the events are kept, so nothing is changed."""
    names = [output["name"] for output in _outputs(schema, policy, explains)] + ["id"]
    if unknown := [output.name for output in request.outputs or () if output.name not in names]:
        raise RefusalError(400, f"there is no output {shown(unknown[0])}; there are {', '.join(names)}")


def response(name: str, request: Inference, replies: Replies, policy: PolicySettings) -> dict[str, Any]:
    """The replies as tensors: those that the request names, or else the prediction and all that have values."""
    wanted = dict.fromkeys(output.name for output in request.outputs or ())
    tensors = {}
    for output in [*_outputs(replies.schema, policy, explains=True), _described("id", "BYTES")]:
        field = output["name"]
        values = [getattr(reply, field) for reply in replies.each]
        if field == "prediction" or field in wanted or any(value is not None for value in values):
            shape = [len(values), *output["shape"][1:]]
            tensors[field] = output | {"shape": shape, "data": _data(output, values)}
    body: dict[str, Any] = {"model_name": name, "model_version": str(replies.version), "id": request.id or ""}
    if ignored := ignored_keys({key for reply in replies.each for key in reply.ignored or ()}):
        body["parameters"] = {"ignored": msgspec.json.encode(ignored).decode()}
    body["outputs"] = [tensors[field] for field in wanted or tensors if field in tensors]
    return body


def _data(output: dict[str, Any], values: list[Any]) -> list[Any]:
    """The flat data of the tensor `output`, from that field's value in each reply."""
    match output["name"]:
        case "probabilities" | "quantiles":
            return [share for shares in values for share in shares.values()]
        case "reasons":
            return [msgspec.json.encode(reasons).decode() for reasons in values]
        case "id":
            return ["" if value is None else str(value) for value in values]
    return values


def _described(name: str, datatype: str, *width: int) -> dict[str, Any]:
    """A tensor's description, for any number of rows."""
    return {"name": name, "datatype": datatype, "shape": [-1, *width]}


def _outputs(schema: Schema, policy: PolicySettings, explains: bool) -> list[dict[str, Any]]:
    """The descriptions of the outputs that this model and these settings give, but for the id."""
    outputs = [_described("prediction", "BYTES" if schema.task == "multiclass" else "FP64")]
    if schema.task == "multiclass":
        classes = {"parameters": {"classes": msgspec.json.encode(schema.classes).decode()}}
        outputs.append(_described("probabilities", "FP64", len(schema.classes)) | classes)
    if policy.decides:
        outputs += [_described("decision", "BOOL"), _described("threshold", "FP64")]
    if levels := policy.quantiles:
        parameters = {"levels": msgspec.json.encode(levels).decode()}
        outputs.append(_described("quantiles", "FP64", len(levels)) | {"parameters": parameters})
    if explains:
        outputs.append(_described("reasons", "BYTES"))
    return outputs


def metadata(name: str, version: int, schema: Schema, policy: PolicySettings) -> dict[str, Any]:
    """The model's description, with an input for each column."""
    inputs = []
    for column in schema.raw_inputs:
        datatype = "FP64" if column in (*schema.numeric, schema.exposure) else "BYTES"
        if column in schema.vectors:
            inputs.append(_described(column, "FP64", schema.vectors[column]))
        elif column in schema.other.get(LIST, ()):
            inputs.append(_described(column, datatype, -1))  # of any width
        else:
            inputs.append(_described(column, datatype))
    about = {"name": name, "versions": [str(version)], "platform": "deepgbm"}
    return about | {"inputs": inputs, "outputs": _outputs(schema, policy, bool(policy.explain))}
