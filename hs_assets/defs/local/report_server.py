"""Serves the store's reports on loopback for the UI to link to, since Dagster serves no files."""

import os
import socket
import subprocess
import sys
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import quote, unquote, urlsplit

from hs_assets.registry.releases import last_reports
from hs_assets.store import paths
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

HOST = "127.0.0.1"
VARIABLE = "HS_ASSETS_REPORTS_URL"


def start() -> dict[str, str]:
    """Start the server, and return the variable that says where. It ends with this process, even after an `exec`."""
    read, write = os.pipe()
    with socket.create_server((HOST, 0)) as listening, open(read) as lifeline:
        command = [sys.executable, "-m", __name__, str(listening.fileno())]
        subprocess.Popen(command, stdin=lifeline, pass_fds=[listening.fileno()], start_new_session=True)
        os.set_inheritable(write, True)
        return {VARIABLE: f"http://{HOST}:{listening.getsockname()[1]}"}


def link(recipe: str) -> str | None:
    """Return the address of a recipe's list of reports, or None where no server was started."""
    url = os.environ.get(VARIABLE)
    return f"{url}/{quote(recipe, safe='')}/" if url else None


def page(store: Store, path: str) -> bytes | None:
    """Return the report at `/RECIPE/VERSION`, or the list of reports at `/RECIPE/`, newest first.

    A name from the request is looked for in a listing, and is never made into a path.
    """
    recipe, _, version = map(unquote, path.strip("/").partition("/"))
    reports = last_reports(store, recipe) if recipe in store.names(paths.report.folder()) else {}
    if version:
        return reports[version].read(paths.REPORT_FILE) if version in reports else None
    items = "".join(f'<li><a href="{quote(name)}">{escape(name)}</a>' for name in sorted(reports, reverse=True))
    head = '<!doctype html><title>Reports</title><body style="font: 16px/1.8 system-ui; margin: 3em">'
    return f"{head}<h1>Reports of {escape(recipe)}</h1><ul>{items or 'None yet.'}</ul>".encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        # Any other host name means DNS rebinding: a web page is trying to read the reports.
        if self.headers.get("Host", "").partition(":")[0] not in (HOST, "localhost"):
            return self.send_error(HTTPStatus.FORBIDDEN)
        try:
            content = page(Store(), urlsplit(self.path).path)
        except UserError as error:
            return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, explain=str(error))
        if content is None:
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer((HOST, 0), _Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(sys.argv[1]))
    Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
