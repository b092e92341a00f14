"""A proxy on loopback before an S3 server, which fails, delays and loses replies when it is told to."""

import http.client
import threading
import time
import urllib.parse
from collections.abc import Callable
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self

Fault = Literal["fail", "conflict", "delay", "lose", None]
_ERRORS = {"fail": (503, "SlowDown"), "conflict": (409, "ConditionalRequestConflict")}


class FlakyS3(ThreadingHTTPServer):
    """`fault` is asked about each request, with its method and its path."""

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = urllib.parse.urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.fault: Callable[[str, str], Fault] = lambda method, path: None

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients are killed on purpose."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FlakyS3  # pyright: ignore[reportIncompatibleVariableOverride]

    def _relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise EOFError
        fault = self.server.fault(self.command, self.path)
        if fault in _ERRORS and (fault == "fail" or "If-None-Match" in self.headers):
            status, code = _ERRORS[fault]
            return self._reply(status, [], f"<Error><Code>{code}</Code></Error>".encode())
        time.sleep(fault == "delay")
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, {n: v for n, v in self.headers.items() if n != "Expect"})
            reply = upstream.getresponse()
            data = reply.read()
        if fault == "lose":
            self.close_connection = True
        else:
            self._reply(reply.status, reply.getheaders(), data)

    do_GET = do_PUT = do_DELETE = _relay

    def _reply(self, status: int, headers: list[tuple[str, str]], data: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
