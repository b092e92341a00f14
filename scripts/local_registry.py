"""A stand-in for a schema registry on loopback, written from the documentation of Confluent's API."""

import json
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


class LocalRegistry(ThreadingHTTPServer):
    """It checks no compatibility. While `status` is set, that is its only answer."""

    def __init__(self, login: str | None = None) -> None:
        """`login` is the Authorization header that it demands."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.login = f"http://127.0.0.1:{self.server_port}", login
        self.status: int | None = None
        self.schemas: list[dict[str, Any]] = []
        self.subjects: dict[str, list[int]] = {}

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def register(self, subject: str, body: dict[str, Any]) -> dict[str, Any]:
        schema = {
            name: body[name] for name in ("schema", "schemaType", "references") if body.get(name, "AVRO") != "AVRO"
        }
        if schema not in self.schemas:
            self.schemas.append(schema)
        if (number := self.schemas.index(schema) + 1) not in (versions := self.subjects.setdefault(subject, [])):
            versions.append(number)
        return self._version(subject, versions.index(number) + 1)

    def _version(self, subject: str, version: int) -> dict[str, Any]:
        number = self.subjects[subject][version - 1]
        return self.schemas[number - 1] | {"subject": subject, "version": version, "id": number}

    def answer(self, path: list[str], body: dict[str, Any] | None) -> tuple[int, Any]:
        match path:
            case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[int(number) - 1]
            case ["schemas", "ids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions"] | ["subjects", subject] if body:
                return 200, self.register(subject, body)
            case ["subjects", subject, "versions", version] if subject in self.subjects:
                return 200, self._version(subject, 0 if version == "latest" else int(version))
            case ["subjects", *_]:
                return 404, {"error_code": 40401, "message": "Subject not found"}
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


class _Handler(BaseHTTPRequestHandler):
    server: LocalRegistry  # pyright: ignore[reportIncompatibleVariableOverride]

    def _answer(self) -> None:
        registry, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = list(map(urllib.parse.unquote, self.path.partition("?")[0].strip("/").split("/")))
        status = registry.status or (401 if registry.login not in (None, self.headers["Authorization"]) else None)
        status, reply = (
            (status, {"error_code": status}) if status else registry.answer(path, json.loads(body or "null"))
        )
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = _answer
