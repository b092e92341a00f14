"""An OAuth token endpoint on loopback. Its tokens are unsigned JWTs, which Apache Kafka's default validator takes."""

import base64
import json
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


def _encoded(fields: dict[str, Any]) -> str:
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")


class LocalOAuth:
    def __init__(self, client: str, secret: str, seconds: float) -> None:
        """Tokens last `seconds`. While `status` is not 200, every request gets that and its own login back."""
        self.seconds = seconds
        self.status = 200
        self.tokens: list[str] = []
        self.forms: list[dict[str, str]] = []
        endpoint = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                endpoint.forms.append(
                    dict(urllib.parse.parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
                )
                basic = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
                login = list(map(urllib.parse.unquote_plus, basic.split(":")))
                status = endpoint.status if login == [client, secret] else 401
                answer: dict[str, Any] = {"error": "invalid_client", "error_description": login}
                if status == 200:
                    claims = {"sub": client, "iat": time.time() - 1, "exp": time.time() + endpoint.seconds}
                    endpoint.tokens.append(f"{_encoded({'alg': 'none'})}.{_encoded(claims)}.")
                    answer = {
                        "access_token": endpoint.tokens[-1],
                        "token_type": "Bearer",
                        "expires_in": endpoint.seconds,
                    }
                self.send_response(status)
                self.send_header("Location", endpoint.url)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, format: str, *args: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/token"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
