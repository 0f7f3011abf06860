"""Serves the viewer's page, and answers that page alone."""

import contextlib
import errno
import ipaddress
import json
import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from mlpcm_jax.cli.view.studio import Studio
from mlpcm_jax.runtime.checks import require

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/scene.js": ("scene.js", "text/javascript"),
}
_CALLS = ("start", "given", "open", "turn", "sample", "vary", "interpolate", "drawing", "download")
_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_MOST_UPLOADED = 2**30  # Bytes.
_PORTS_TRIED = 20


class _Handler(BaseHTTPRequestHandler):
    studio: Studio
    names: set[str]
    lock = threading.Lock()

    def log_message(self, *_: Any) -> None:
        pass

    def _send(self, status: int, kind: str, content: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # The tab was closed.
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Content-Security-Policy", _POLICY)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(content)

    def _is_for_this_machine(self) -> bool:
        """Another site can point a name of its own at this machine, and would then pass for this page."""
        try:
            name = urlsplit(f"//{self.headers.get('Host', '')}").hostname
            return name in self.names or bool(ipaddress.ip_address(name or ""))
        except ValueError:
            return False

    def do_GET(self) -> None:
        if (found := _FILES.get(urlsplit(self.path).path)) and self._is_for_this_machine():
            self._send(200, found[1], Path(__file__).with_name(found[0]).read_bytes())
        else:
            self._send(404, "text/plain", b"not found")

    def _answer(self) -> Any:
        address, size = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        require(address.path[1:] in _CALLS, "no such call")
        require(0 <= size <= _MOST_UPLOADED, "the limit of an upload is 1 GiB; name a larger file in the command")
        arguments = {name: json.loads(value) for name, value in parse_qsl(address.query)}
        arguments |= {"content": self.rfile.read(size)} if address.path == "/open" else {}
        with self.lock:
            return getattr(self.studio, address.path[1:])(**arguments)

    def do_POST(self) -> None:
        # A browser names the page behind every POST.
        if not self._is_for_this_machine() or urlsplit(self.headers.get("Origin", "")).netloc != self.headers["Host"]:
            return self._send(403, "text/plain", b"only the viewer's own page may ask")
        try:
            answer = self._answer()
        except (ValueError, TypeError) as error:
            return self._send(400, "text/plain", str(error).encode())
        except Exception as error:  # The page must hear of every failure, or it would wait for ever.
            traceback.print_exc()
            return self._send(500, "text/plain", f"{type(error).__name__}; the terminal has more".encode())
        if isinstance(answer, bytes):
            return self._send(200, "application/octet-stream", answer)
        return self._send(200, "application/json", json.dumps(answer).encode())


def listen(studio: Studio, host: str, port: int) -> ThreadingHTTPServer:
    """On `port`, or the next one that is free."""
    names = {"localhost", host.lower(), socket.gethostname().lower()}
    handler, last = type("Handler", (_Handler,), {"studio": studio, "names": names}), min(port + _PORTS_TRIED, 65535)
    for number in range(port, last + 1):
        try:
            return ThreadingHTTPServer((host, number), handler)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise OSError(f"cannot listen on {host}: {error}") from None
    raise OSError(f"ports {port} to {last} are all in use; choose another --port")
