"""What each route of the server answers.

`following` keeps up with the model directory, and its `current` is the state that is served, with its version's number.
Its `ready` first lets it catch up after an idle time. The /v2 routes are those of the Open Inference Protocol.
"""

import asyncio
import codecs
import functools
import importlib.metadata
import json
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ...model.data.values import shown
from ..following import Following
from ..monitoring.monitor import PROBES, Monitor
from . import inference_protocol
from .handler import Handler
from .json_bodies import split_list
from .refusal import RefusalError

OPEN_PROBES = {"/v2/health/live": "/livez", "/v2/health/ready": "/readyz"} | {route: route for route in PROBES}
_BODY_SECONDS = 10.0  # for a body to come, so that a stalled caller frees its place among --max-requests
_LARGE_BYTES = 2**16  # a larger body's tensors are read on a thread, so that other requests go on


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    try:
        body = msgspec.json.encode(content)
    except UnicodeEncodeError:  # JSON lets an id hold half a surrogate pair, and UTF-8 does not
        body = json.dumps(content, default=msgspec.structs.asdict).encode()
    return web.Response(body=body, status=status, content_type="application/json", headers=headers)


class Routes:
    def __init__(self, handler: Handler, following: Following, monitor: Monitor) -> None:
        self._handler = handler
        self._following = following
        self._monitor = monitor
        self._settings = following.policy.settings

    def table(self) -> list[web.RouteDef]:
        """All routes. The one model is served under any name."""
        routes = [web.post("/predict", self._predict), web.post("/choose", self._choose)]
        routes += web.get("/metrics", self._metrics), web.get("/v2", self._about)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += web.get(model, self._metadata), web.get(f"{model}/ready", self._ready)
            routes.append(web.post(f"{model}/infer", self._infer))
        return routes + [web.get(route, self._probe) for route in OPEN_PROBES]

    async def _predict(self, request: web.Request) -> web.Response:
        values, explain, in_list = await self._asked(request)
        replies = await self._handler.answer(values, explain, in_list)
        return json_response(replies.each if in_list else replies.each[0])

    async def _choose(self, request: web.Request) -> web.Response:
        values, explain, in_list = await self._asked(request)
        answers = await self._handler.choose(values, explain, in_list)
        return json_response(answers if in_list else answers[0])

    async def _asked(self, request: web.Request) -> tuple[list[bytes], int, bool]:
        """The JSON objects, how many reasons each gets, and whether they came in a list."""
        await self._following.ready()
        explain = request.query.get("explain", str(self._settings.explain))
        if not (explain.isascii() and explain.isdigit() and len(explain) < 9):
            raise RefusalError(400, f"explain is a count of reasons, and not {shown(explain)}")
        body = await _body(request)
        body = body.removeprefix(codecs.BOM_UTF8).lstrip()
        in_list = body.startswith(b"[")
        values = split_list(body) if in_list else [body]
        return values, int(explain), in_list

    async def _infer(self, request: web.Request) -> web.Response:
        """Predict for a request in the Open Inference Protocol."""
        await self._following.ready()
        name = self._model_name(request)
        body = await _body(request)
        schema = self._following.current.model.schema
        header_length = request.headers.get(inference_protocol.HEADER_LENGTH)
        read = functools.partial(inference_protocol.read_request, body, header_length, schema)
        if len(body) > _LARGE_BYTES:
            asked, events = await asyncio.to_thread(read)
        else:
            asked, events = read()
        explain = self._settings.explain
        if asked.parameters and asked.parameters.explain is not None:
            explain = asked.parameters.explain
        inference_protocol.check_outputs(asked, schema, self._settings, bool(explain))
        replies = await self._handler.answer(events, explain, in_list=True)
        return json_response(inference_protocol.response(name, asked, replies, self._settings))

    def _model_name(self, request: web.Request) -> str:
        """The model's name in the path. It refuses a path that names another version than the served one."""
        served = str(self._following.current.header.version)
        version = request.match_info.get("version", served)
        if version != served:
            raise RefusalError(404, f"version {served} is served, and not {shown(version)}")
        return request.match_info["name"]

    async def _metadata(self, request: web.Request) -> web.Response:
        """Describe the served model in the Open Inference Protocol."""
        await self._following.ready()
        name = self._model_name(request)
        served = self._following.current
        return json_response(
            inference_protocol.metadata(name, served.header.version, served.model.schema, self._settings)
        )

    async def _ready(self, request: web.Request) -> web.Response:
        ready = not self._monitor.trouble("/readyz")
        return json_response({"name": self._model_name(request), "ready": ready}, 200 if ready else 503)

    async def _about(self, request: web.Request) -> web.Response:
        version = importlib.metadata.version("deepgbm-stream")
        return json_response({"name": "deepgbm-stream", "version": version, "extensions": ["binary_tensor_data"]})

    async def _probe(self, request: web.Request) -> web.Response:
        """Answer a probe of health: as text on our own routes, and as JSON on those of the Open Inference Protocol."""
        trouble = self._monitor.trouble(OPEN_PROBES[request.path])
        status = 503 if trouble else 200
        if request.path not in PROBES:
            return json_response({request.path.rpartition("/")[2]: not trouble}, status)
        return web.Response(
            body=f"{trouble or 'ok'}\n".encode(errors="replace"), status=status, content_type="text/plain"
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._monitor), headers={"Content-Type": CONTENT_TYPE_LATEST})  # pyright: ignore[reportArgumentType]


async def _body(request: web.Request) -> bytes:
    """The request's body. It refuses one that is too large, too slow or broken."""
    too_large = f"the body is larger than {request.client_max_size:,} bytes; see --max-body-megabytes"
    if (request.content_length or 0) > request.client_max_size:
        raise RefusalError(413, too_large)
    try:
        if request.content.is_eof():  # the usual case, which needs no timer
            return await request.read()
        return await asyncio.wait_for(request.read(), _BODY_SECONDS)
    except web.HTTPRequestEntityTooLarge:
        raise RefusalError(413, too_large) from None
    except TimeoutError:
        raise RefusalError(408, f"the body did not come within {_BODY_SECONDS:g} s") from None
    except (web.RequestPayloadError, ConnectionError):
        raise RefusalError(400, "the body is cut short, or is not encoded as its headers say") from None
