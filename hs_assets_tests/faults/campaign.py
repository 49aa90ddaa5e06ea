"""One seed's campaign: a run for each stage, struck there, with harm to the store in between. Then the checks."""

import json
import os
import random
import re
import shutil
from collections import Counter

import torch

from hs_assets.stages.table import CHUNKED_NAMES
from hs_assets.states.codec import ERROR_BOUNDS
from hs_assets.states.shards import CALIBRATION, EncodedBatch, Shard, codec_of
from hs_assets.store.artifacts import Artifact
from hs_assets.store.paths import MANIFEST
from hs_assets.store.specs import StateSpec
from hs_assets.store.store import Store
from hs_assets.store.tables import read_table
from hs_assets.tools.gc_roots import folders_of
from hs_assets.tools.store_listing import take_inventory
from hs_assets_tests.faults.harm import DELETE, FLIP, can_be_harmed, harm_file, published_name
from hs_assets_tests.faults.strikes import CUT, DAGSTER, FAILED, FULL, GC, KILL, PAUSE, TWIN, Command, Strike
from hs_assets_tests.support.project import Project
from hs_assets_tests.support.stores import live_states
from hs_assets_tests.support.tiny import sums
from hs_assets_tests.support.torch_engine import one_at_a_time

SOURCE, MODEL = "source changed", "model changed"
FIRST, REFRESH, CHANGING = STORIES = ("first night", "second night", "changing inputs")

STAGES = {  # by the folder that each writes
    **{stage: stage for stage in CHUNKED_NAMES},
    "checkpoints": "draft",
    "drafts": "draft",
    "evaluations": "evaluation",
    "reports": "release",
}
COSTLY = re.compile(r"(conversations|drafts|(?:answers|tokens|states)/\w+)/\w+")
RUN, VERIFY, COLLECT = ["run", "demo.yaml"], ["verify", "demo.yaml"], ["gc", "--delete"]
ROWS = {"old": sums(0, 18), "between": sums(1, 21), "new": [*sums(1, 6), *sums(12, 30)]}
WEIGHTS = "model.safetensors"


class Place:
    """A project with a separate store."""

    def __init__(self, world, name, regenerate):
        self.world, self.folder = world, world.folder / name
        shutil.copytree(world.models[0], self.folder / "model")
        os.chdir(self.folder)
        os.environ |= {"HS_ASSETS_HOME": str(self.folder / "home"), "HS_ASSETS_STORE": world.store_url(name)}
        os.environ["HS_ASSETS_PROJECT"] = name  # as in a cluster, where a second run has another home
        self.store, self.project = Store(), Project(self.folder, "model")
        self.project.data(ROWS["old"])
        self.project.recipe(
            dataset={"chunk_rows": 6, "max_lost": 1},
            answers={"regenerate": regenerate, "max_tokens": 6, "engine": "torch"},
            states={"engine": "torch", "layers": [0, 1, 2]},
            draft={"epochs": 1, "batch_tokens": 200, "checkpoint_seconds": 0},
            evaluation={"serve": False, "validation_share": 0.2, "max_tokens": 4},
        )

    def start(self, arguments, strikes=(), home=None):
        return Command(arguments, strikes, home, self.world.s3)

    def must(self, arguments):
        command = self.start(arguments).wait()
        assert command.status == 0, command.output
        return command

    def set_model(self, number, in_place=False):
        file = self.folder / "model" / WEIGHTS
        if not in_place:
            file.unlink()
        shutil.copyfile(self.world.models[number] / WEIGHTS, file)

    def manifests(self):
        paths = [path for path in take_inventory(self.store).artifacts if COSTLY.fullmatch(path)]
        found = self.store.each(lambda path: Artifact(self.store, path).committed(), paths)
        return {path: manifest for path, manifest in zip(paths, found, strict=True) if manifest}

    def released(self):
        return Artifact(self.store, self.project.pipeline().releases().pointer.draft).manifest().files[WEIGHTS]


class Undisturbed:
    """What a story gives with no fault."""

    def __init__(self, world, story, regenerate):
        place = Place(world, f"undisturbed-{STORIES.index(story)}-{regenerate}", regenerate)
        if story == REFRESH:
            place.must(RUN)
        if story != FIRST:
            place.project.data(ROWS["new"])
        if story == CHANGING:
            place.set_model(1)
        self.writes = Counter(path.split("/")[0] for path in place.must(RUN).writes)
        self.states, self.draft = live_states(place.project.pipeline()), place.released()
        pipeline = place.project.pipeline()
        shrunk = [pipeline.artifact("states", c.digest) for c in pipeline.chunks(*pipeline.sources) if c.absent]
        self.calibrations = {artifact.path: artifact.manifest().files[CALIBRATION] for artifact in shrunk}
        self.drafts = [draft.files[WEIGHTS] for path, draft in place.manifests().items() if path.startswith("drafts/")]


class Campaign(Place):
    def __init__(self, world, seed):
        self.story, regenerate = STORIES[seed % 4], seed // 4 % 2 == 1
        self.expected = world.undisturbed(self.story, regenerate)
        super().__init__(world, f"seed-{seed}", regenerate)
        self.random = random.Random(seed)
        self.stages = [folder for folder in STAGES if self.expected.writes[folder]]
        self.faults, self.kills, self.in_migration, self.diary = Counter(), Counter(), Counter(), []
        self.sound = {}  # the manifest of each costly result that is committed, and that no fault has touched
        self.harmed, self.spared, self.model, self.checked = set(), set(), 0, set()
        self.exact = self.story != CHANGING

    def play(self):
        if self.story == REFRESH:
            self.act(RUN)
            self.spared = {path for path in self.sound if path.startswith("drafts/")}  # or the next is no refresh
            self.project.data(ROWS["new"])
        self.act([*RUN, "--until", "conversations"], [self.strike(KILL, DAGSTER, 12)])  # as it makes its tables
        fatal = self.random.sample([KILL] * 5 + [FULL, FAILED, CUT], len(self.stages))
        others = [TWIN, GC, FLIP, DELETE, *([SOURCE, MODEL] * 2 if self.story == CHANGING else [TWIN, GC, None, None])]
        meddling = self.random.sample(others, len(self.stages))
        for stage, kind, other in zip(self.stages, fatal, meddling, strict=True):
            strike = self.strike(kind, stage, self.expected.writes[stage])
            pause = [self.strike(PAUSE, stage, strike.nth // 2 + 1)] if other else []  # first, to be met alive
            # A run that outlives its fault must leave the later stages for theirs.
            self.act([*RUN, "--until", STAGES[stage]], [*pause, strike], other)
            self.between_runs()
        if self.story == CHANGING:
            self.project.data(ROWS["new"])
            self.set_model(1)
        self.act(RUN)
        self.act(COLLECT, [self.strike(KILL, "", 30)])
        self.harm(FLIP)
        self.conclude()

    def strike(self, kind, folder, most):
        return Strike(kind, folder, self.random.randrange(most), self.random.random())

    def between_runs(self):
        luck = self.random.random()
        if luck < 0.6:
            hit = self.harm(self.random.choice([FLIP, DELETE]))
            if self.random.random() < 0.3:
                assert self.act(VERIFY).status == 1 or not hit, "verify missed it"
        elif luck < 0.7:
            self.diary.append("Dagster's database is deleted")
            self.faults[DELETE] += 1
            shutil.rmtree(self.folder / "home/dagster")
            self.act([*RUN, "--until", "conversations"], [self.strike(KILL, DAGSTER, 100)])
        elif luck < 0.9:
            self.act(COLLECT, [self.strike(KILL, "", 30)])

    def act(self, arguments, strikes=(), other=None):
        """Run a command, and hold it to what must be true whatever strikes it."""
        self.diary.append(f"{' '.join(arguments)} {strikes} {other or ''}")
        before, commands = dict(self.sound), []

        def meddle(command):
            self.look()
            if other in (TWIN, GC):
                home = self.random.choice([None, self.folder / "elsewhere"])  # a lock, or a race
                second = self.start(arguments if other == TWIN else COLLECT, home=home if other == TWIN else None)
                if self.random.random() < 0.7:
                    command.resume()
                commands.append(second.wait())
                assert other == TWIN or second.status == 0, second.output
            elif other == SOURCE:
                self.project.data(ROWS[self.random.choice(["between", "new"])])
            elif other == MODEL:
                self.model = 1 - self.model
                self.set_model(self.model, in_place=self.random.random() < 0.5)
            else:
                return self.harm(other)
            self.faults[other] += 1

        first = self.start(arguments, strikes).wait(meddle)
        struck = first.struck
        self.faults.update(strike.kind for strike in struck)
        self.kills.update(strike.folder or "gc" for strike in struck if strike.kind == KILL)
        for command in (first, *commands):
            self.diary.append(f"  -> {command.status} {command.output.strip()[-300:]!r}")
            command.assert_ended_cleanly()
            for path in command.writes if command.arguments != COLLECT else ():
                begun = (found := COSTLY.match(path)) and not path.endswith(" -") and before.get(found[0])
                assert not begun or (found[0], begun.writer) in self.harmed, f"{path} was computed again"
        assert first.status == 0 or struck or other == TWIN or arguments == VERIFY, first.output
        self.look(collected=COLLECT in [command.arguments for command in (first, *commands)])
        return first

    def look(self, collected=False):
        """Check that nothing sound has been lost or replaced, and that nothing wrong has been committed."""
        now = self.manifests()
        for path, old in self.sound.items():
            if (new := now.get(path)) is None:
                assert collected and path not in self.needed(), f"{path} was lost"
            elif new.writer != old.writer:
                assert collected and new.facts.get("removed"), f"{path} was replaced"
        self.sound = {path: manifest for path, manifest in now.items() if (path, manifest.writer) not in self.harmed}
        for path, calibration in self.expected.calibrations.items():
            if self.exact and path in now and now[path].files[CALIBRATION] != calibration:
                # It was harmed, and computed again without the rows that had left it, so it rounds in another way.
                assert any(path == harmed for harmed, _ in self.harmed), f"{path} has another calibration"
                self.exact = False
        for path, manifest in self.sound.items():
            if (path, manifest.writer) not in self.checked and path.startswith("states/"):
                self.check_states(path, StateSpec(**manifest.facts["spec"]))
            if path.startswith("drafts/") and self.exact:
                assert manifest.files[WEIGHTS] in self.expected.drafts, f"{path} is another draft"
            self.checked.add((path, manifest.writer))

    def needed(self):
        pipeline = self.project.pipeline()
        folders, chunks = {"conversations", *folders_of(pipeline)}, pipeline.chunks(*pipeline.sources)
        return {f"{folder}/{chunk.digest}" for folder in folders for chunk in chunks} | pipeline.kept()

    def check_states(self, path, spec):
        """Check a chunk against transformers, on the weights that the chunk's fingerprint names."""
        shard = Shard(Artifact(self.store, path))
        entries = [(shard, entry) for entry in shard.index()]
        stored = EncodedBatch(codec_of(spec), entries, torch.device("cpu")).decode(torch.float32)
        samples = torch.tensor(stored.input_ids, dtype=torch.int64).split(stored.lengths.tolist())
        exact = one_at_a_time(self.world.by_weights[spec.weights], [ids.numpy() for ids in samples])
        assert error_of(stored.states, exact[:, [*spec.layers, -1]]) < ERROR_BOUNDS[spec.codec], f"{path} is wrong"

    def harm(self, kind):
        """Damage any file but the last sound copy of a record. Returns whether verify must find it."""
        inventory, by_folder = take_inventory(self.store), {}
        for path, size in inventory.sizes.items():
            if size and not path.startswith(tuple(self.spared)):
                by_folder.setdefault(path.split("/")[0], []).append(path)
        folders = sorted(by_folder)
        weights = [4 if folder in STAGES else 1 for folder in folders]
        path = self.random.choice(sorted(by_folder[self.random.choices(folders, weights)[0]]))
        if kind == FLIP and (published := published_name(self.store, path)) != path:
            self.diary.append(f"{path} is a hard link of {published}")
            path = published
        found = COSTLY.match(path)
        if not can_be_harmed(self.store, path):
            return False
        if path.startswith(("rosters/", "conversations/")):
            digest = path.split("/")[1].removesuffix(".json")
            self.spared.add(f"conversations/{digest}" if path.startswith("rosters/") else f"rosters/{digest}")
        manifest = found and Artifact(self.store, found[0]).committed()
        hit = manifest and path.startswith((f"{found[0]}/{manifest.writer}/", f"{found[0]}/{MANIFEST}"))
        hit = hit and not path.endswith(".tmp")
        if found:  # its writer may be about to commit
            self.harmed.add((found[0], path.split("/")[-2]))
        if hit:
            self.harmed.add((found[0], manifest.writer))
            self.sound.pop(found[0], None)
        self.diary.append(f"{kind}: {path}")
        self.faults[kind] += 1
        harm_file(self.store, path, kind, self.random)
        return bool(hit) and not path.endswith(MANIFEST) and found[0] in self.needed()

    def conclude(self):
        if self.act(VERIFY).status:  # for harm that nothing has had to read
            self.act(RUN)
        if self.project.pipeline().left_out():  # the draft was adapted to the new weights, on only some of the chunks
            assert self.story == CHANGING
            self.act([*RUN, "--from-scratch"])
        self.act(COLLECT)
        self.act(RUN)
        assert self.act(VERIFY).status == 0
        assert not json.loads(self.must(["gc", "--json"]).output)["bytes"]
        pipeline = self.project.pipeline()
        states = live_states(pipeline)
        if not self.exact:
            assert states.keys() == self.expected.states.keys()
            for name, (ids, mask, actual) in states.items():
                torch.testing.assert_close((ids, mask), self.expected.states[name][:2])
                assert error_of(actual, self.expected.states[name][2]) < 2 * ERROR_BOUNDS[pipeline.states.codec]
        else:
            torch.testing.assert_close(states, self.expected.states, rtol=0, atol=0)
            assert self.released() == self.expected.draft
        assert self.project.status()["drafts"][-1]["path"] and not take_inventory(self.store).foreign
        for path, manifest in self.manifests().items():
            for name in (name for name in manifest.files if name.endswith(".parquet")):
                batches = read_table(Artifact(self.store, path), name, ["id"])
                held = {row_id for batch in batches for row_id in batch["id"].to_pylist()} - {""}
                assert held <= states.keys(), f"{path} still holds rows that have left the source"


def error_of(states, exact):
    return float(((states - exact).norm(dim=-1) / exact.norm(dim=-1)).mean(0).max())
