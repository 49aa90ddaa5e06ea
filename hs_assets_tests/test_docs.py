"""The manual's commands run, its recipes load, and its keys, messages and links exist."""

import re
import runpy
import shlex

import pytest
import typer
import yaml

from hs_assets.cli.main import app
from hs_assets.recipe import load_recipe
from hs_assets.recipe.settings import Settings
from hs_assets_tests.support.tiny import ROOT, sums

PAGES = {file: file.read_text() for file in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMANDS = typer.main.get_command(app).commands
BASE = {"target": {"model": "a/b"}, "datasets": {"chat": {"path": "chat.jsonl"}}}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(PAGES[page]) if kind == language]


def prose(page):
    return BLOCK.sub("", PAGES[page])


def command_lines(page):
    """Return the words after each `hs-assets` in the shell blocks, up to a pipe, a redirection or an optional part."""
    text = "\n".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)^(?:scripts/)?hs-assets ([^|>&[\n]*)", text)]


def test_the_page_of_keys_is_current():
    wanted = runpy.run_path(str(ROOT / "scripts/recipes_page.py"))["page"]()
    assert PAGES[ROOT / "docs/recipes.md"] == wanted, "run scripts/recipes_page.py"


@each_page
def test_recipes_load(page, tmp_path):
    for document in map(yaml.safe_load, blocks(page, "yaml")):
        if document.keys() & Settings.model_fields:  # the others are Helm's values
            (tmp_path / "shown.yaml").write_text(yaml.safe_dump(BASE | document))
            load_recipe(tmp_path / "shown.yaml")


@each_page
def test_keys_and_options_that_are_named_exist(page):
    keys = re.findall(r"^\| `([\w.]+)` \|", PAGES[ROOT / "docs/recipes.md"], re.MULTILINE)
    for key in re.findall(rf"`((?:{'|'.join(Settings.model_fields)})\.[\w.]+)[`:]", prose(page)):
        is_file = key.endswith((".py", ".json", ".parquet", ".md", ".yaml", ".load_dataset"))
        assert is_file or any(f"{key}.".startswith(f"{real}.") or real.startswith(f"{key}.") for real in keys), key
    for name, *words in [*command_lines(page), *map(str.split, re.findall(r"`hs-assets ([a-z][^`]*)`", prose(page)))]:
        options = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= options | {"--help"}, (name, words)


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        file = (page.parent / path).resolve() if path else page
        assert file.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(file))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_the_readme_lists_every_page_and_command():
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
    assert [name for name in COMMANDS if f"hs-assets {name}" not in readme] == []


def test_troubleshooting_quotes_real_messages():
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in ROOT.glob("hs_assets/**/*.py")))
    quoted = re.findall(r"(?m)^\| [\w ]*`([^`]+)` \|", PAGES[ROOT / "docs/troubleshooting.md"])
    assert len(quoted) > 10
    assert [text for text in quoted if text not in source] == []


@pytest.mark.slow
def test_commands_and_python_examples_run(project, cli):
    """Each distinct command runs once, with a tiny recipe for the one that it names. `ui` has the browser's suite."""
    answers = {"regenerate": True, "max_tokens": 6}
    project.recipe("recipe", dataset={"path": "chats.jsonl"}, answers=answers, release={"tolerance": 1})
    for rows in (6, 8):  # two releases, so that one can be rolled back
        project.data(sums(0, rows), "chats.jsonl")
        project.run("recipe", "release")
    stand_ins = {r".*\.yaml|RECIPE": "recipe.yaml", r"Qwen/.*": str(project.target), r".*\$.*/.*": "0/1"}
    stand_ins |= {"FOLDER": project.status("recipe")["drafts"][0]["path"], r"v\d{4}": "v0002"}
    lines = dict.fromkeys(
        tuple(next((new for old, new in stand_ins.items() if re.fullmatch(old, word)), word) for word in words)
        for page in PAGES
        for words in command_lines(page)
        if words[0] != "ui" and "--watch" not in words  # they never end
    )
    assert len(lines) > 10
    (project.folder / "recipes").mkdir()
    for example in blocks(ROOT / "docs/api.md", "python"):
        exec(example, {})
    for words in sorted(lines, key=lambda words: "--forget" in words):
        status, _, error = cli(*[word.replace("recipe", "new") if words[0] == "init" else word for word in words])
        assert status == 0, (words, error)
