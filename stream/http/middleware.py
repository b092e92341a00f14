"""What every request passes: the token, the limit on load, and the count of its outcome."""

import asyncio
import hmac
import logging
import time
from collections.abc import Iterator

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import CounterMetricFamily, Metric

from ...model.errors import DeepGBMError
from ..monitoring.metrics import Histogram, by_label
from .refusal import RefusalError
from .routes import OPEN_PROBES, json_response
from .settings import ServeSettings

log = logging.getLogger(__name__)
_BOUNDS = 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5  # of the latency's buckets, in seconds
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Middleware:
    def __init__(self, settings: ServeSettings) -> None:
        self._token = settings.token.get_secret_value().strip().encode() if settings.token else b""
        self._most_in_hand = settings.max_requests
        self.in_hand = 0
        self.closing = False
        self._statuses = {"200": 0, "500": 0, "503": 0}
        self._seconds = Histogram("deepgbm_request_seconds", "From a request's headers to its answer.", _BOUNDS)

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answer a request, with any error as JSON, and count it. Close the connection if it must not bring another."""
        started = time.monotonic()
        try:
            response = await self._admit(request, handler)
        except RefusalError as refusal:
            response = json_response({"error": str(refusal)}, refusal.status, _HEADERS.get(refusal.status))
        except DeepGBMError as error:
            response = json_response({"error": str(error)}, 422)
        except web.HTTPException as error:
            allowed = {name: value for name, value in error.headers.items() if name == "Allow"}
            response = json_response({"error": f"{error.reason}; events go to POST /predict"}, error.status, allowed)
        except Exception:
            log.exception("unexpected error")
            response = json_response({"error": "an unexpected error; the server's log has it"}, 500)
        if self.closing:
            response.force_close()  # else a pool of connections would bring requests for ever
        if "Content-Encoding" in request.headers and not request.content.is_eof():
            response.force_close()
            request.protocol.close()  # else aiohttp would go on unpacking the rest, which may be gigabytes
        if request.method == "POST":
            self._statuses[str(response.status)] = self._statuses.get(str(response.status), 0) + 1
            self._seconds.add(time.monotonic() - started)
        return response

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Pass a request to `handler`, unless it lacks the token, comes from a web page, or is one too many."""
        if self._token and request.path not in OPEN_PROBES:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            token_matches = hmac.compare_digest(token.strip().encode(errors="replace"), self._token)
            if not (token_matches and scheme.lower() == "bearer"):
                raise RefusalError(401, "send the server's token as `Authorization: Bearer TOKEN`")
        if request.method != "POST":
            return await handler(request)
        if not self._token and "Origin" in request.headers:  # any web page could else reach a server on loopback
            raise RefusalError(403, "a request from a web page needs a server with --token")
        if self.in_hand >= self._most_in_hand:
            raise RefusalError(503, f"{self._most_in_hand:,} requests are in hand; see --max-requests")
        self.in_hand += 1
        try:
            await asyncio.sleep(0)  # so that all which came together are counted, and the surplus refused, first
            return await handler(request)
        finally:
            self.in_hand -= 1

    def collect(self) -> Iterator[Metric]:
        yield by_label(CounterMetricFamily, "deepgbm_requests", "POST requests, by status.", "status", self._statuses)
        yield self._seconds.metric()
