"""The Open Inference Protocol (KServe V2), with Triton's binary tensors. A tensor is a column, by its name."""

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
_NUMBERS = {"BOOL": "?"} | {
    f"{name}{bits}": f"<{code}{bits // 8}"
    for name, code in (("INT", "i"), ("UINT", "u"), ("FP", "f"))
    for bits in (8, 16, 32, 64)
    if (name, bits) != ("FP", 8)
}
_MOST_NAME_CHARACTERS = 2**24
_MOST_INPUTS = 10_000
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
    """Also its rows, as JSON events. Each is made when it is asked for."""
    try:
        place = len(body) if header_length is None else int(header_length)
        request, columns = msgspec.json.decode(with_nulls(body[:place]), type=Inference), {}
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, f"it is no inference request: {error}") from None
    _check_shapes(request.inputs)
    categorical = set(schema.categorical)
    for tensor in request.inputs:
        size = tensor.parameters and tensor.parameters.binary_data_size
        try:
            values = _values(tensor, None if size is None else body[place : (place := place + size)])
        except ValueError as error:
            raise RefusalError(400, f"the input {shown(tensor.name)}: {error}") from None
        as_typed = tensor.datatype == "FP32" and tensor.name in categorical and tensor.width == 1
        columns[tensor.name] = map(_as_typed, values) if as_typed else _column(tensor, values)
    rows = zip(*columns.values(), strict=True)
    return request, (msgspec.json.encode(dict(zip(columns, row, strict=True))) for row in rows)


def _check_shapes(inputs: list[_Tensor]) -> None:
    if len(inputs) > _MOST_INPUTS:
        raise RefusalError(413, f"a request takes up to {_MOST_INPUTS:,} inputs, and this one has {len(inputs):,}")
    short, long = (choose(inputs, key=lambda tensor: tensor.rows) for choose in (min, max))
    check_count(long.rows)
    if short.rows < long.rows:
        raise RefusalError(400, f"the input {shown(short.name)} has fewer rows than {shown(long.name)}")
    if long.rows * sum(max(1, len(tensor.name)) for tensor in inputs) > _MOST_NAME_CHARACTERS:
        raise RefusalError(413, f"the inputs' names, once for each row, exceed {_MOST_NAME_CHARACTERS:,} characters")
    if sum(tensor.width for tensor in inputs) > MAX_RECORD_BYTES // 2:
        raise RefusalError(413, f"a row takes up to {MAX_RECORD_BYTES // 2:,} values")


def _values(tensor: _Tensor, binary: bytes | None) -> list[Any]:
    count = math.prod(tensor.shape)
    if tensor.datatype not in ("BYTES", *_NUMBERS):
        raise ValueError(f"{shown(tensor.datatype)} is not one of BYTES, {', '.join(_NUMBERS)}")
    if binary is None:
        values = _decode_data(tensor.data)
        if len(values) == tensor.rows:  # they may be nested by row
            values = list(itertools.chain.from_iterable(own if isinstance(own, list) else [own] for own in values))
    elif tensor.datatype == "BYTES":
        values = list(itertools.islice(_texts(binary), count + 1))
    else:
        values = np.frombuffer(binary, _NUMBERS[tensor.datatype])[: count + 1].tolist()
    if len(values) != count:
        raise ValueError(f"its shape is {tensor.shape}, and it has {'more' if len(values) > count else 'fewer'} values")
    return values


def _column(tensor: _Tensor, values: list[Any]) -> Iterable[Any]:
    """A value for each row, or a list of them without the padding if the tensor is wider than 1."""
    if (width := tensor.width) == 1:
        return values
    rows = (values[row * width : (row + 1) * width] for row in range(tensor.rows))
    return ([value for value in row if value not in ("", None) and value == value] for row in rows)


def _as_typed(value: Any) -> Any:
    """The category 0.1 arrives in 32 bits as 0.10000000149."""
    widened = isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if widened else value


def _texts(binary: bytes) -> Iterator[str]:
    place = 0
    while place < len(binary):
        end = place + 4 + int.from_bytes(binary[place : place + 4], "little")
        if end > len(binary):
            raise ValueError("its bytes end within a value")
        yield binary[place + 4 : (place := end)].decode()


def check_outputs(request: Inference, schema: Schema, policy: PolicySettings, explains: bool) -> None:
    """Before the events are kept, since a refused request must change nothing."""
    names = [output["name"] for output in _outputs(schema, policy, explains)] + ["id"]
    if unknown := [output.name for output in request.outputs or () if output.name not in names]:
        raise RefusalError(400, f"there is no output {shown(unknown[0])}; there are {', '.join(names)}")


def response(name: str, request: Inference, replies: Replies, policy: PolicySettings) -> dict[str, Any]:
    outputs, count = {}, len(replies.each)
    wanted = dict.fromkeys(output.name for output in request.outputs or ())
    for output in [*_outputs(replies.schema, policy, True), _described("id", "BYTES")]:
        values = [getattr(reply, output["name"]) for reply in replies.each]
        if any(value is not None for value in values) or output["name"] in ("prediction", *wanted):
            outputs[output["name"]] = output | {"shape": [count, *output["shape"][1:]], "data": _data(output, values)}
    named: dict[str, Any] = {"model_name": name, "model_version": str(replies.version), "id": request.id or ""}
    if ignored := ignored_keys({key for reply in replies.each for key in reply.ignored or ()}):
        named |= {"parameters": {"ignored": msgspec.json.encode(ignored).decode()}}
    return named | {"outputs": [outputs[own] for own in wanted or outputs if own in outputs]}


def _data(output: dict[str, Any], values: list[Any]) -> list[Any]:
    match output["name"]:
        case "probabilities" | "quantiles":
            return [share for shares in values for share in shares.values()]
        case "reasons":
            return [msgspec.json.encode(reasons).decode() for reasons in values]
        case "id":
            return ["" if value is None else str(value) for value in values]
    return values


def _described(name: str, datatype: str, *width: int) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, *width]}


def _outputs(schema: Schema, policy: PolicySettings, explains: bool) -> list[dict[str, Any]]:
    outputs = [_described("prediction", "BYTES" if schema.task == "multiclass" else "FP64")]
    if schema.task == "multiclass":
        classes = {"parameters": {"classes": msgspec.json.encode(schema.classes).decode()}}
        outputs.append(_described("probabilities", "FP64", len(schema.classes)) | classes)
    outputs += [_described("decision", "BOOL"), _described("threshold", "FP64")] * policy.decides
    if levels := policy.quantiles:
        parameters = {"levels": msgspec.json.encode(levels).decode()}
        outputs.append(_described("quantiles", "FP64", len(levels)) | {"parameters": parameters})
    return outputs + [_described("reasons", "BYTES")] * explains


def metadata(name: str, version: int, schema: Schema, policy: PolicySettings) -> dict[str, Any]:
    inputs = [
        _described(
            column,
            "FP64" if column in (*schema.numeric, schema.exposure) else "BYTES",
            *[-1] * (column in schema.other.get(LIST, ())),
        )
        for column in schema.inputs
    ]
    about = {"name": name, "versions": [str(version)], "platform": "deepgbm"}
    return about | {"inputs": inputs, "outputs": _outputs(schema, policy, bool(policy.explain))}
