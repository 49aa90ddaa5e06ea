"""An HTTP endpoint on loopback that a test scripts, and a look at stored answers."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hs_assets.answers.regenerate import read_answers


@contextmanager
def endpoint(answer):
    """`answer(path, headers, body)` gives a status and a body, and perhaps headers; or None, to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            size = int(self.headers.get("Content-Length", 0))
            if reply := answer(self.path, self.headers, json.loads(self.rfile.read(size) or "null")):
                status, body, *headers = reply
                content = body if isinstance(body, bytes) else json.dumps(body).encode()
                with suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in {"Content-Length": len(content), **dict(*headers)}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def questions(start, stop):
    return [
        {"id": f"q{n}", "messages": [{"role": "user", "content": f"What is {n} plus {n % 7}?"}]}
        for n in range(start, stop)
    ]


def answered(project, name="demo"):
    """Each stored row's messages by its id, for the chunks that are committed."""
    pipeline = project.pipeline(name)
    artifacts = [pipeline.artifact("answers", c.digest) for s in pipeline.sources for c in pipeline.chunks(s)]
    return {row.id: row.messages for one in artifacts if one.committed() for row in read_answers(one) if row}
