"""Serves the store's reports and index pages for the UI to link to, since Dagster serves no files."""

import os
import re
import socket
import subprocess
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import quote, unquote, urlsplit

from hs_assets.registry.releases import last_reports
from hs_assets.release.advice import state_of
from hs_assets.release.delivery import releases_by_name
from hs_assets.release.documents import render_page
from hs_assets.release.index import render_index
from hs_assets.store import paths
from hs_assets.store.read_only import ReadOnlyStore
from hs_assets.store.store import Store
from hs_assets.utils.errors import UserError

HOST = "127.0.0.1"
VARIABLE = "HS_ASSETS_REPORTS_URL"
BADGE = re.compile(rb'<span class="badge[^<]*</span>')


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


def serve(host: str, port: int) -> None:
    """Serve the reports until the process ends, as the chart's `reports` pod does."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    _server_on(socket.create_server((host, port), family=family)).serve_forever()


def page(store: Store, path: str) -> bytes | None:
    """Return the report at `/RECIPE/VERSION`, the index at `/RECIPE/`, or the list of recipes at `/`.

    A name from the request is looked for in a listing, and is never made into a path.
    """
    recipe, _, version = map(unquote, path.strip("/").partition("/"))
    recipes = store.names(paths.version.folder())
    if recipe not in recipes:
        return None if version else render_page("recipes", {"recipes": recipes, "asked": recipe}).encode()
    releases = releases_by_name(store, recipe)
    if not version:
        return render_index(releases, with_links=True).encode()
    report = last_reports(store, recipe).get(version)
    if not report or version not in releases.versions:
        return None
    # The stored page has the gate's decision. A reader needs to know what has become of the version since.
    context = {"state": state_of(releases, version), "released": releases.pointer.released}
    state = render_page("present_state", context).encode()
    return BADGE.sub(lambda _: state, report.read(paths.REPORT_FILE), count=1)


def _server_on(listening: socket.socket) -> ThreadingHTTPServer:
    server = ThreadingHTTPServer((HOST, 0), _Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listening
    return server


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        # Any other host name means DNS rebinding: a web page is trying to read the reports.
        allowed = (HOST, "localhost", urlsplit(os.environ.get(VARIABLE, "")).hostname)
        if self.headers.get("Host", "").partition(":")[0].lower() not in allowed:
            return self.send_error(HTTPStatus.FORBIDDEN)
        try:
            content = page(ReadOnlyStore(), urlsplit(self.path).path)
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
    server = _server_on(socket.socket(fileno=int(sys.argv[1])))
    Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
