"""A reverse proxy that serves under a path prefix, and can hold back or cut a stream."""

import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.server import PATIENCE

PREFIX = "/llm"


class Proxy(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.hold = port, None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextmanager
    def holding(self, marker, *, cut=False):
        """Streams pause before the first line that has `marker`, until the block ends.

        With `cut`, they then end there, and the block waits for one to get so far.
        """
        reached, released = threading.Event(), threading.Event()
        self.hold = (marker.encode(), reached, released, cut)
        try:
            yield
            assert not cut or reached.wait(PATIENCE)
        finally:
            self.hold = None
            released.set()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(f"{PREFIX}/"):
            self.send_error(404)
            return
        upstream = HTTPConnection("127.0.0.1", self.server.upstream, timeout=PATIENCE)
        with suppress(OSError), closing(upstream):
            hold = self.server.hold if self.command == "POST" else None
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            upstream.request(self.command, self.path.removeprefix(PREFIX), body, self.headers)
            response = upstream.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            if hold:
                self._stream(response, *hold)
            else:
                self.wfile.write(response.read())

    def _stream(self, response, marker, reached, released, cut):
        for line in response:
            if marker in line:
                reached.set()
                released.wait()
                if cut:
                    return
            self.wfile.write(line)

    do_POST = do_GET

    def log_message(self, *_):
        pass
