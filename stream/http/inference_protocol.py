"""The Open Inference Protocol (KServe V2), with Triton's binary tensors. A tensor is a column, by its name."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np

from ...model.data.schema import LIST, Schema
from ...model.data.values import shown
from ...online.settings import AdviceSettings
from .desk import Replies, check_count
from .refusal import RefusalError

HEADER_LENGTH = "Inference-Header-Content-Length"
_NUMBERS = {"BOOL": "?"} | {
    f"{name}{bits}": f"<{code}{bits // 8}"
    for name, code in (("INT", "i"), ("UINT", "u"), ("FP", "f"))
    for bits in (8, 16, 32, 64)
    if (name, bits) != ("FP", 8)
}
_MOST_NAME_CHARACTERS = 2**24
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _TensorParameters(msgspec.Struct):
    binary_data_size: _Count | None = None


class _Tensor(msgspec.Struct):
    name: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=2)]
    datatype: str
    data: list[Any] = []
    parameters: _TensorParameters | None = None


class _Output(msgspec.Struct):
    name: str


class _Parameters(msgspec.Struct):
    explain: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Inference(msgspec.Struct):
    inputs: Annotated[list[_Tensor], msgspec.Meta(min_length=1)]
    id: str | None = None
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None


def read_request(body: bytes, header_length: str | None) -> tuple[Inference, list[bytes]]:
    """Also its rows, as JSON events."""
    try:
        place = len(body) if header_length is None else int(header_length)
        request, columns = msgspec.json.decode(body[:place], type=Inference), {}
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, f"it is no inference request: {error}") from None
    for tensor in request.inputs:
        size = tensor.parameters and tensor.parameters.binary_data_size
        try:
            columns[tensor.name] = _column(tensor, None if size is None else body[place : (place := place + size)])
        except ValueError as error:
            raise RefusalError(400, f"the input {shown(tensor.name)}: {error}") from None
    if len(set(map(len, columns.values()))) > 1:
        short, long = (choose(columns, key=lambda name: len(columns[name])) for choose in (min, max))
        raise RefusalError(400, f"the input {shown(short)} has fewer rows than {shown(long)}")
    if sum(len(name) * len(values) for name, values in columns.items()) > _MOST_NAME_CHARACTERS:
        raise RefusalError(413, f"the inputs' names, once for each row, exceed {_MOST_NAME_CHARACTERS:,} characters")
    rows = zip(*columns.values(), strict=True)
    return request, [msgspec.json.encode(dict(zip(columns, row, strict=True))) for row in rows]


def _column(tensor: _Tensor, binary: bytes | None) -> list[Any]:
    """A value for each row, or a list of them if the tensor is wider than 1."""
    rows, width = (*tensor.shape, 1, 1)[:2]
    check_count(rows)
    if tensor.datatype not in ("BYTES", *_NUMBERS):
        raise ValueError(f"{shown(tensor.datatype)} is not one of BYTES, {', '.join(_NUMBERS)}")
    if binary is None:
        values = [value for own in tensor.data for value in (own if isinstance(own, list) else [own])]
    elif tensor.datatype == "BYTES":
        values = list(_texts(binary))
    else:
        values = np.frombuffer(binary, _NUMBERS[tensor.datatype]).tolist()
    if len(values) != math.prod(tensor.shape):
        raise ValueError(f"its shape is {tensor.shape}, and it has {len(values):,} values")
    return (
        values
        if width == 1
        else [[v for v in values[row * width : (row + 1) * width] if v != ""] for row in range(rows)]
    )


def _texts(binary: bytes) -> Iterator[str]:
    place = 0
    while place < len(binary):
        end = place + 4 + int.from_bytes(binary[place : place + 4], "little")
        if end > len(binary):
            raise ValueError("its bytes end within a value")
        yield binary[place + 4 : (place := end)].decode()


def response(name: str, request: Inference, replies: Replies) -> dict[str, Any]:
    outputs, count = {}, len(replies.each)
    for output in _outputs(replies.schema):
        values = [getattr(reply, output["name"]) for reply in replies.each]
        if any(value is not None for value in values) or (output["name"] == "prediction"):
            outputs[output["name"]] = output | {"shape": [count, *output["shape"][1:]], "data": _data(output, values)}
    wanted = [output.name for output in request.outputs or ()] or list(outputs)
    if count and (unknown := [own for own in wanted if own not in outputs]):
        raise RefusalError(400, f"there is no output {shown(unknown[0])}; there are {', '.join(outputs)}")
    named = {"model_name": name, "model_version": str(replies.version), "id": request.id or ""}
    return named | {"outputs": [outputs[own] for own in wanted if own in outputs]}


def _data(output: dict[str, Any], values: list[Any]) -> list[Any]:
    match output["name"]:
        case "probabilities":
            return [share for shares in values for share in shares.values()]
        case "reasons":
            return [msgspec.json.encode(reasons).decode() for reasons in values]
        case "id":
            return ["" if value is None else str(value) for value in values]
    return values


def _described(name: str, datatype: str, *width: int) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, *width]}


def _outputs(schema: Schema, advice: AdviceSettings | None = None) -> list[dict[str, Any]]:
    """Without `advice`, all that there may be."""
    outputs = [_described("prediction", "BYTES" if schema.task == "multiclass" else "FP64")]
    if schema.task == "multiclass":
        classes = {"parameters": {"classes": msgspec.json.encode(schema.classes).decode()}}
        outputs.append(_described("probabilities", "FP64", len(schema.classes)) | classes)
    outputs += [_described("decision", "BOOL"), _described("threshold", "FP64")] * (not advice or advice.decides)
    outputs += [_described("reasons", "BYTES")] * (not advice or bool(advice.explain))
    return outputs + [_described("id", "BYTES")] * (not advice)


def metadata(name: str, version: int, schema: Schema, advice: AdviceSettings) -> dict[str, Any]:
    inputs = [
        _described(
            column, "FP64" if column in schema.numeric else "BYTES", *[-1] * (column in schema.other.get(LIST, ()))
        )
        for column in dict.fromkeys(filter(None, (*schema.feature_columns, schema.time)))
    ]
    about = {"name": name, "versions": [str(version)], "platform": "deepgbm"}
    return about | {"inputs": inputs, "outputs": _outputs(schema, advice)}
