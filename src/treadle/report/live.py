"""Serves the page on loopback, and answers its questions about the runs."""

import contextlib
import hashlib
import re
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import parse_qsl

import msgspec

from treadle.errors import TreadleError
from treadle.queue.search import Number, Search
from treadle.report.groups import Json
from treadle.report.page import render
from treadle.report.runs import Runs

LOOPBACK = "127.0.0.1"
# Another name would be a website's own, pointed at this machine. Any port will do, since a tunnel may change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class Watcher(ThreadingHTTPServer):
    def __init__(self, runs: Runs, port: int) -> None:
        self.runs = runs
        self.state()  # A run that cannot be read is an error now, not once the page is open.
        try:
            super().__init__((LOOPBACK, port), _Handler)
        except (OSError, OverflowError) as error:
            raise TreadleError(f"Port {port} cannot be used ({error}). Give another --port, or 0 for any.") from error

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own looks up the host's name, which can take seconds.

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.server_address[1]}/"

    def state(self, known: str | None = None) -> Json:
        """The runs are left out if the page already has them as they are."""
        runs = list(self.runs)
        stamp = hashlib.sha256(repr([run.stamp() for run in runs]).encode()).hexdigest()
        return {"stamp": stamp} | ({} if stamp == known else {"runs": [run.overview() for run in runs]})


class _Handler(BaseHTTPRequestHandler):
    server: Watcher

    def do_GET(self) -> None:
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._refuse(HTTPStatus.FORBIDDEN, f"Open this page as {self.server.url}")
            return
        path, _, query = self.path.partition("?")
        try:
            self._answer(path, dict(parse_qsl(query)))
        except msgspec.ValidationError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except (TreadleError, OSError) as error:
            self._refuse(HTTPStatus.CONFLICT, str(error))

    def log_message(self, format: str, *arguments: object) -> None:
        """The page asks every few seconds, and shows any refusal itself."""

    def _answer(self, path: str, query: dict[str, str]) -> None:
        runs = self.server.runs
        if path == "/":
            self._send(render(self.server.state(), live=True), "text/html")
        elif path == "/state":
            self._send_json(self.server.state(query.get("known")))
        elif path == "/groups":
            run = runs.named(query.pop("run", ""))
            self._send_json(run.find(msgspec.convert(query, Search, strict=False)))
        elif path == "/group":
            number = msgspec.convert(query.get("number"), Number, strict=False)
            self._send_json(runs.named(query.get("run", "")).group(number))
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _send_json(self, value: Json) -> None:
        self._send(msgspec.json.encode(value), "application/json")

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(message.encode(errors="replace"), "text/plain", status)

    def _send(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        with contextlib.suppress(ConnectionError):  # The page gives up a search when the next one is typed.
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Content-Security-Policy", "frame-ancestors 'none'")
            self.end_headers()
            self.wfile.write(body)
