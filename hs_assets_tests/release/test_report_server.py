import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests

from hs_assets.defs.local.report_server import VARIABLE, page
from hs_assets.defs.recipes import definitions_for
from hs_assets.release import gate

SCRIPT = "from hs_assets.defs.local.report_server import start; print(*start().values(), flush=True); input()"


def test_the_ui_links_to_a_server_that_gives_reports_alone_and_ends_with_it(released, monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], **pipes) as ui, requests.Session() as session:
        session.trust_env = False
        monkeypatch.setenv(VARIABLE, url := ui.stdout.readline().strip())
        specs = definitions_for(released.folder).resolve_all_asset_specs()
        [link] = [spec.metadata["reports"].url for spec in specs if "reports" in spec.metadata]
        [name] = re.findall(r'href="(.+?)">v0001', session.get(link).text)
        stored = Path(released.status()["drafts"][0]["report"]).read_text()
        assert session.get(link + name).text.endswith(stored.partition("<main>")[2])
        assert 'href="demo/"' in session.get(url).text
        assert session.get(f"{link}..%2F..%2Fversions").status_code == 404
        assert session.get(link, headers={"Host": "elsewhere.invalid"}).status_code == 403
        assert "<b>" not in session.get(f"{url}/<b>/").text
        ui.kill()
    with pytest.raises(ConnectionRefusedError):
        for _ in range(300):
            with suppress(ConnectionResetError):
                socket.create_connection(("127.0.0.1", urlsplit(url).port)).close()
            time.sleep(0.1)


def test_no_page_calls_a_version_released_once_it_is_not(twice_released, cli):
    def badges(html):
        return re.findall(r'class="badge.*?>(.*?)<', html)

    def served(path):
        return badges(page(twice_released.pipeline().store, path).decode())

    assert served("/demo/") == ["v0002 is released", "Released", "Superseded"]
    assert served("/demo/v0001") == ["Superseded"]
    gate.set_release(twice_released.pipeline(), None)
    assert served("/demo/v0001") + served("/demo/v0002") == ["Released", "Rolled back"]
    assert badges(Path(twice_released.status()["drafts"][1]["report"]).read_text()) == ["Passed the gate"]
    assert cli("report", "demo.yaml", "--index")[0] == cli("report", "demo.yaml")[0] == 0
    assert badges(Path("demo-index.html").read_text()) == ["v0001 is released", "Rolled back", "Released"]
    assert "It was rolled back. v0001 is released." in Path("demo-v0002.html").read_text()
