"""Serves the page on loopback, and answers its questions about the runs."""

import contextlib
import hashlib
import re
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import parse_qsl

import msgspec

from treadle.errors import TreadleError
from treadle.queue.search import Number, Search
from treadle.report.groups import Json
from treadle.report.page import render
from treadle.report.runs import Runs, Seen

LOOPBACK = "127.0.0.1"
REMEMBERED_STATES = 64
# Another name would be a website's own, pointed at this machine. Any port will do, since a tunnel may change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class Watcher(ThreadingHTTPServer):
    def __init__(self, runs: Runs, port: int) -> None:
        self.runs, self._lock = runs, threading.Lock()
        self._sent: dict[str, dict[str, Seen]] = {}
        self._start = secrets.token_hex(8)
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
        with self._lock:
            runs = list(self.runs)
            seen = {run.name: run.look() for run in runs}
            stamp = hashlib.sha256(repr((self._start, seen)).encode()).hexdigest()
            if stamp == known:
                return {"stamp": stamp}
            before = self._sent.get(known or "", {})
            self._sent = dict([*self._sent.items(), (stamp, seen)][-REMEMBERED_STATES:])
            return {"stamp": stamp, "runs": [run.overview(before.get(run.name)) for run in runs]}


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
        elif path == "/answers":
            step = msgspec.convert(query.get("step"), Number, strict=False)
            self._send_json({"prompts": runs.named(query.get("run", "")).answers(step)})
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
