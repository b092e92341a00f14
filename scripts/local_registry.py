"""A stand-in for a schema registry on loopback, written from the documentation of Confluent's API."""

import json
import threading
import urllib.parse
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


def _schema_in(body: dict[str, Any]) -> dict[str, Any]:
    return {name: body[name] for name in ("schema", "schemaType", "references") if body.get(name, "AVRO") != "AVRO"}


class LocalRegistry(ThreadingHTTPServer):
    """It checks no compatibility. While `status` is set, that is its only answer."""

    def __init__(self, login: str | None = None) -> None:
        """`login` is the Authorization header that it demands."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.login = login
        self.status: int | None = None
        self.read_only = False
        self.unknown_id_status = 404
        self.schemas: list[dict[str, Any]] = []
        self.subjects: dict[str, list[int]] = {}
        self.in_contexts: dict[tuple[str, int], int] = {}  # what an id means to a subject of another context
        self.requests: list[str] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def register(self, subject: str, body: dict[str, Any]) -> dict[str, Any]:
        schema = _schema_in(body)
        if schema not in self.schemas:
            self.schemas.append(schema)
        number = self.schemas.index(schema) + 1
        versions = self.subjects.setdefault(subject, [])
        if number not in versions:
            versions.append(number)
        return self._version(subject, versions.index(number) + 1)

    def _version(self, subject: str, version: int) -> dict[str, Any]:
        number = self.subjects[subject][version - 1]
        return self.schemas[number - 1] | {"subject": subject, "version": version, "id": number}

    def _in_other_contexts(self, subject: str) -> list[str]:
        return [name for name in self.subjects if name.endswith(f":{subject}")]

    def answer(self, path: list[str], of_subject: str, body: dict[str, Any] | None) -> tuple[int, Any]:
        """A schema's GUID is its id."""
        match path:
            case ["schemas", "guids", guid]:
                return self.answer(["schemas", "ids", str(uuid.UUID(guid).int)], "", None)
            case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[self.in_contexts.get((of_subject, int(number)), int(number)) - 1]
            case ["schemas", "ids", number, "versions"]:
                meant = self.in_contexts.get((of_subject, int(number)), int(number))
                subjects = {subject: numbers for subject, numbers in self.subjects.items() if meant in numbers}
                return 200, [{"subject": name, "version": ids.index(meant) + 1} for name, ids in subjects.items()]
            case ["schemas", "ids", _]:
                return self.unknown_id_status, {"error_code": 40403 if self.unknown_id_status == 404 else 403}
            case ["subjects", subject, "versions"] if body:
                return (403, {"error_code": 40301}) if self.read_only else (200, self.register(subject, body))
            case ["subjects", subject, "versions"] if subject in self.subjects:
                return 200, list(range(1, len(self.subjects[subject]) + 1))
            case ["subjects", subject] if body and subject in self.subjects:
                if _schema_in(body) in [self.schemas[number - 1] for number in self.subjects[subject]]:
                    return 200, self.register(subject, body)
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions", version] if subject in self.subjects:
                return 200, self._version(subject, 0 if version == "latest" else int(version))
            case ["subjects", subject, "versions", "latest"] if found := self._in_other_contexts(subject):
                return 200, self._version(found[0], 0)
            case ["subjects", *_]:
                return 404, {"error_code": 40401, "message": "Subject not found"}
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


class _Handler(BaseHTTPRequestHandler):
    server: LocalRegistry  # pyright: ignore[reportIncompatibleVariableOverride]

    def _answer(self) -> None:
        registry = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = urllib.parse.urlsplit(self.path)
        path = list(map(urllib.parse.unquote, address.path.strip("/").split("/")))
        subject = dict(urllib.parse.parse_qsl(address.query)).get("subject", "")
        registry.requests.append(self.path)
        status = registry.status or (401 if registry.login not in (None, self.headers["Authorization"]) else None)
        if status:
            reply = {"error_code": status}
        else:
            status, reply = registry.answer(path, subject, json.loads(body or "null"))
        self.send_response_only(status)
        data = json.dumps(reply).encode()
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = _answer
