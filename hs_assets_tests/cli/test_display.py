from hs_assets.cli import display as module
from hs_assets.cli.display import display


def test_a_stages_closing_line_leaves_out_its_own_loading_and_the_next_stages(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(module.time, "monotonic", lambda: now[0])
    with display() as progress:
        progress.start("states", 1000, "tokens")
        now[0] = 70
        progress.loaded()
        now[0] = 80
        progress.advance(1000)
        progress.say("Loading the next")
        now[0] = 200
        progress.loaded()
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "states: 1,000 tokens in 0:00:10, 100/s, after 0:01:10 of loading",
        "Loading the next",
    ]
