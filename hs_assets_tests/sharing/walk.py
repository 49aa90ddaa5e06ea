"""A seeded walk through what two teams do to one store, with the real commands, checked against `model.py`.

A step takes about a second, so a failing walk is not shrunk. Its steps are attached to the error.
"""

import json
import os
import random
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import torch
from transformers import AutoTokenizer

from hs_assets import api
from hs_assets_tests.sharing.model import Draft, Name, Project, Recipe, Request
from hs_assets_tests.support.commands import run_command
from hs_assets_tests.support.files import read_only

STEPS = {  # and how often each comes in a round
    "run": 4,
    "refresh": 4,
    "change_target": 2,
    "run_a_namesake": 2,
    "roll_back": 2,
    "set_release": 1,
    "collect": 3,
    "collect_while_a_folder_is_away": 1,
    "move_project": 1,
    "copy_project": 1,
    "move_home": 1,
    "lose_home": 1,
}
COSTLY = ("tokens", "states", "drafts")
COMMON_ROWS = tuple(range(8))  # a chunk that all recipes begin with, and share by its content


class Walk:
    """It changes the working folder and the HS_ASSETS variables of this process."""

    def __init__(self, folder, targets, seed):
        self.folder, self.targets, self.random = folder, targets, random.Random(seed)
        self.store, self.tokenizer = folder / "store", AutoTokenizer.from_pretrained(targets[0].folder)
        self.names, self.log, self.tally, self.last_number = {}, [], Counter(), 100
        self.projects = [Project(folder / team, folder / team / ".hs-assets") for team in ("alice", "bob")]
        self.server = Project(folder / "server", folder / "server/.hs-assets")
        alice, bob = self.projects
        places = [(alice, "prod/chat.yaml"), (bob, "prod/maths.yaml"), (alice, "try/chat.yaml"), (bob, "try/chat.yaml")]
        self.recipes = [
            Recipe(project, path, Request(COMMON_ROWS + self.new_numbers(8), targets[0]), Path(path).stem)
            for project, path in places
        ]
        for recipe in self.recipes:
            recipe.write()
        for project in self.projects:
            (project.folder / "current").symlink_to(".")
        os.environ["HS_ASSETS_STORE"] = str(self.store)

    def play(self, rounds):
        """Each round takes all the steps, in a new order."""
        try:
            for recipe in self.recipes[:2]:
                self.run(recipe)
            for _ in range(rounds):
                for step in self.random.sample(list(STEPS), sum(STEPS.values()), counts=STEPS.values()):
                    self.log.append(step)
                    self.tally["steps"] += 1
                    getattr(self, step)()
                    with read_only(self.store):
                        self.check()
        except Exception as error:
            error.add_note("\n".join(self.log))
            raise

    # The steps.

    def run(self, recipe=None):
        """A recipe that is refused takes the name over, takes a name of its own, or leaves it at that."""
        recipe = recipe or self.an_owner()
        name, before = self.names.get(recipe.name), self.costly_results()
        ended = self.command("run", recipe)
        if name and not name.is_owned_by(recipe):
            assert ended.status == 1 and "--adopt" in ended.errors, "it ran under another's name"
            assert self.costly_results() == before, "it worked before it was refused"
            way_out = "adopt" if recipe is name.owner else self.random.choice(["adopt", "rename", "give up"])
            self.tally[f"refused, then {way_out}"] += 1
            if way_out == "give up":
                return
            if way_out == "rename":
                recipe.name, recipe.rows_read, name = f"chat-{self.new_numbers(1)[0]}", (), None
                recipe.write()
            ended = self.command("run", recipe, *(["--adopt"] if way_out == "adopt" else []))
        assert ended.status == 0, ended.errors
        unchanged = name and name.owner is recipe and name.request == recipe.request
        assert not unchanged or self.costly_results() == before, "it computed what it had computed before"
        self.note_run(recipe, may_release=not unchanged)

    def refresh(self):
        recipe = self.an_owner()
        removed = self.random.sample(recipe.request.rows, self.random.choice([0, 1, 3]))
        rows = tuple(row for row in recipe.request.rows if row not in removed) + self.new_numbers(4)
        self.edit(recipe, rows=rows)

    def change_target(self):
        recipe = self.an_owner()
        self.edit(recipe, target=self.random.choice([t for t in self.targets if t != recipe.request.target]))

    def run_a_namesake(self):
        owners = [name.owner for name in self.names.values()]
        self.run(self.random.choice([recipe for recipe in self.recipes if recipe not in owners] or self.recipes))

    def roll_back(self):
        name = self.random.choices(names := list(self.names.values()), [len(n.releases) ** 2 + 1 for n in names])[0]
        earlier = [draft for draft in name.releases if draft.path != name.released.path]
        fitting = [draft for draft in earlier if draft.fits(name.owner.request.target)]
        ended = self.command("rollback", self.owner_or_server(name))
        if ended.status:
            possible = fitting and fitting[-1] == earlier[-1] and os.path.isdir(earlier[-1].path)
            assert not possible, ended.errors
        else:
            assert fitting and ended.output.strip() == fitting[-1].path, "it went to another draft"
            name.release(fitting[-1])
        self.tally["rollbacks refused" if ended.status else "rollbacks"] += 1

    def set_release(self):
        name = self.random.choice(list(self.names.values()))
        draft = self.random.choice(list(name.drafts.values()))
        ended = self.command("release", self.owner_or_server(name), "--set", draft.version)
        possible = draft.fits(name.owner.request.target) and os.path.isfile(f"{draft.path}/model.safetensors")
        assert (ended.status == 0) == possible, ended.errors
        if possible:
            name.release(draft)
        self.tally["releases by hand" if possible else "releases by hand refused"] += 1

    def collect(self):
        self.enter(project := self.random.choice([*self.projects, self.server]))
        ended = run_command("gc", "--delete", "--json")
        self.log.append(f"  {project.folder.name}: gc --delete -> {ended.status} {ended.errors[-200:]!r}")
        assert ended.status == 0, ended.errors
        self.tally["gc that freed something"] += bool(json.loads(ended.output)["bytes"])
        wanted = {f"sum-{row}" for name in self.names.values() for row in name.request.rows}
        for file in self.store.rglob("*.parquet"):
            left = set(pq.read_table(file, columns=["id"])["id"].to_pylist()) - wanted - {""}
            assert not left, f"{file} still holds {sorted(left)}, which no recipe has"

    def collect_while_a_folder_is_away(self):
        """As when an experiment is deleted, or a volume is not mounted."""
        folder = self.random.choice(self.recipes).file.parent
        self.log.append(f"  {folder} is away")
        away = folder.rename(self.folder / "away")
        self.collect()
        self.check()
        away.rename(folder)

    def move_project(self):
        project = self.random.choice(self.projects)
        moved = self.new_place() / project.folder.name
        self.log.append(f"  {project.folder} -> {moved}")
        if project.home.is_relative_to(project.folder):
            project.home = moved / project.home.relative_to(project.folder)
        project.folder = project.folder.rename(moved)

    def copy_project(self):
        """A copy of a project and its home is another project, and may not run under the original's names."""
        recipe, place = self.an_owner(), self.new_place()
        copy = Project(place / "copy", place / "copy/.hs-assets")
        shutil.copytree(recipe.project.folder, copy.folder, symlinks=True)
        if recipe.project.home.exists():
            shutil.copytree(recipe.project.home, copy.home, dirs_exist_ok=True)
        ended = self.command("run", replace(recipe, project=copy))
        assert ended.status == 1 and "--adopt" in ended.errors, "the copy ran under the original's name"

    def move_home(self):
        project = self.random.choice(self.projects)
        moved = self.new_place() / "home"
        self.log.append(f"  {project.home} -> {moved}")
        project.home.mkdir(exist_ok=True)
        project.home = project.home.rename(moved)

    def lose_home(self):
        project = self.random.choice(self.projects)
        self.log.append(f"  {project.home} is deleted")
        shutil.rmtree(project.home, ignore_errors=True)
        project.homes_lost += 1

    # What must hold after each.

    def check(self):
        for label, name in self.names.items():
            target = name.released.target if name.released else name.request.target
            self.check_release(self.on_the_server(label, target), name)
        for recipe in self.recipes:
            if recipe.file.exists():
                self.check_release(recipe, self.names.get(recipe.name))
                self.check_rows(recipe, self.names.get(recipe.name))

    def check_release(self, recipe, name):
        """From anywhere, a name gives the draft that the model expects, and never one that does not fit."""
        self.enter(recipe.project)
        ended, draft = run_command("release", recipe.file), name and name.released
        if draft and draft.fits(recipe.request.target):
            assert ended.output.strip() == draft.path, f"{recipe} should serve {draft}: {ended}"
            config = json.loads(Path(draft.path, "config.json").read_text())
            assert config.get("transformer_layer_config", config)["hidden_size"] == recipe.request.target.hidden_size
        else:
            assert ended.status == 1, f"{recipe} has no released draft that fits its target: {ended}"

    def check_rows(self, recipe, name):
        """A recipe reads the rows of its own last run or none, and an owner that is up to date has lost none."""
        self.enter(recipe.project)
        try:
            samples = [sample for split in ("training", "validation") for sample in api.Samples(recipe.file, split)]
        except api.UserError as error:
            up_to_date = name and name.is_owned_by(recipe) and name.request.target == recipe.request.target
            assert not up_to_date, f"{recipe} has lost its states: {error}"
            return
        texts = [self.tokenizer.decode(sample.input_ids) for sample in samples]
        rows = sorted(int(re.search(r"What is (\d+) ", text)[1]) for text in texts)
        if name and name.is_owned_by(recipe):
            assert rows == sorted(recipe.rows_read), f"{recipe} reads other rows than it ran on"
        else:
            assert set(rows) <= set(recipe.rows_read), f"{recipe} reads another's rows"
        for sample in samples[:1]:
            with torch.no_grad():
                exact = recipe.request.target.model.model(sample.input_ids[None]).last_hidden_state[0]
            assert (sample.last_state - exact).norm() < 0.03 * exact.norm(), f"{recipe} reads another target's states"

    # What the steps share.

    def edit(self, recipe, **changes):
        """Now and then the recipe is left edited and not run, so that other steps meet it so."""
        recipe.request = replace(recipe.request, strict=self.random.random() < 0.2, **changes)
        recipe.write()
        self.log.append(f"  {recipe} now asks for {recipe.request}")
        if self.random.random() < 0.85:
            self.run(recipe)

    def note_run(self, recipe, may_release):
        """The model learns of a new version, and of the gate's decision on it."""
        last, project = self.names.get(recipe.name), recipe.project
        history = (last.drafts, last.releases) if last else ()
        name = Name(recipe, project.homes_lost, recipe.file, project.home, recipe.request, *history)
        self.names[recipe.name], recipe.rows_read = name, recipe.request.rows
        newest = json.loads(run_command("status", recipe.file, "--json").output)["drafts"][-1]
        is_new = newest["version"] not in name.drafts
        assert may_release or not is_new, "it made a version of the same inputs"
        draft = name.drafts[newest["version"]] = Draft(newest["version"], newest["path"], recipe.request.target)
        if may_release and newest["released"] and draft != name.released:
            assert newest["gate"]["passed"], "it was released without the gate"
            assert not recipe.request.strict or (name.released and name.released.path == draft.path)
            name.release(draft)
        if is_new:
            self.tally["refreshes" if newest["parent"] else "drafts from scratch"] += 1
            self.tally["released by the gate" if newest["released"] else "refused by the gate"] += 1

    def command(self, verb, recipe, *options):
        """The recipe's path is spelt in one of several ways."""
        self.enter(recipe.project)
        spellings = [recipe.file, recipe.path]
        if recipe.project is not self.server:
            link = self.new_place() / "link"
            link.symlink_to(recipe.file.parent)
            spellings += [f"current/{recipe.path}", link / recipe.file.name]
        path = self.random.choice(spellings)
        ended = run_command(verb, path, *options)
        self.log.append(f"  {recipe}: {verb} {path} {' '.join(options)} -> {ended.status} {ended.errors[-200:]!r}")
        return ended

    def enter(self, project):
        project.folder.mkdir(exist_ok=True)
        os.chdir(project.folder)
        os.environ["HS_ASSETS_HOME"] = str(project.home)

    def on_the_server(self, label, target):
        """A recipe of that name on a machine that has only the store."""
        recipe = Recipe(self.server, f"{label}.yaml", Request((), target), label)
        recipe.write()
        return recipe

    def owner_or_server(self, name):
        """A file that has moved away from its home is another file of the project until it adopts the name."""
        server = self.on_the_server(name.owner.name, name.owner.request.target)
        has_moved = name.owner.project.homes_lost == name.homes_lost and not name.is_owned_by(name.owner)
        return self.random.choice([server if has_moved else name.owner, server])

    def an_owner(self):
        return self.random.choice([name.owner for name in self.names.values()])

    def costly_results(self):
        files = (file for stage in COSTLY for file in (self.store / stage).rglob("*") if file.is_file())
        return {file: file.stat().st_mtime_ns for file in files}

    def new_numbers(self, count):
        self.last_number += count
        return tuple(range(self.last_number - count, self.last_number))

    def new_place(self):
        """An empty folder, at a depth that changes relative paths."""
        place = self.folder.joinpath(f"place-{self.new_numbers(1)[0]}", *["deeper"] * self.random.randrange(2))
        place.mkdir(parents=True)
        return place
