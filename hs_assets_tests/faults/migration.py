"""One seed's upgrade: each recipe of the store that dc40b4b wrote has its first runs struck while they migrate it."""

import json
import os
import random
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

from hs_assets.identity.unowned import legacy_roots
from hs_assets.store.fingerprints import fingerprint
from hs_assets.store.paths import COPIES
from hs_assets.store.store import Record, Store
from hs_assets.tools.store_listing import take_inventory
from hs_assets_tests.faults.harm import DELETE, FLIP, can_be_harmed, harm_file
from hs_assets_tests.faults.strikes import CUT, FAILED, FULL, GC, KILL, PAUSE, TWIN, Command, Strike
from hs_assets_tests.support import format_1
from hs_assets_tests.support.commands import run_command
from hs_assets_tests.support.format_1 import EXPERIMENT, RECIPES

COSTLY = ("conversations/", "answers/", "tokens/", "states/", "checkpoints/", "drafts/", "evaluations/")
MIGRATED = ("datasets/", "defaults/", "owners/", "recipes/", "releases/", "versions/")
COLLECT = ["gc", "--delete"]
ATTEMPTS = 5  # struck runs of each recipe


class LegacyRoot(Record):
    file: str
    needs: list[str]
    retired: list[str]


class OldProjects:
    """The projects of `support/format_1.py`, with their store on a disk or in the bucket."""

    def __init__(self, world, name):
        self.world, self.folder = world, world.folder / name
        self.expected = format_1.unpack(self.folder)["recipes"]
        self.written_at = self.folder / format_1.STORE
        self.url = world.store_url(name) if world.s3 else str(self.written_at)
        self.store = Store(self.url)
        os.environ.pop("HS_ASSETS_PROJECT", None)
        if world.s3:
            self.upload()

    def upload(self):
        """In a bucket, dc40b4b wrote the same files, but a gc root held its recipe's absolute path."""
        for path, root in legacy_roots(disk := Store(self.written_at)).items():
            file = root.location(disk)
            home = format_1.environment(self.folder, file.relative_to(self.folder))["HS_ASSETS_HOME"]
            moved = LegacyRoot(file=str(file), needs=root.needs, retired=root.retired)
            disk.replace(f"recipes/{fingerprint(str(file), os.path.relpath(file, home))}.json", moved)
            disk.delete(path)
        self.store.fs.pipe({self.store.url(path): Path(disk.url(path)).read_bytes() for path in disk.files("")})
        shutil.rmtree(self.written_at)

    def enter(self, recipe):
        os.chdir(self.folder)
        os.environ |= format_1.environment(self.folder, recipe) | {"HS_ASSETS_STORE": self.url}

    def start(self, recipe, arguments, strikes=()):
        self.enter(recipe)
        return Command(arguments, strikes, s3=self.world.s3)


@cache
def migration_writes(world, on_s3):
    """Return, by recipe, the number of writes that an undisturbed run makes up to the last of its migration."""
    projects, counts = OldProjects(world, f"undisturbed-upgrade-{on_s3}"), {}
    format_1.name_the_experiment(projects.folder)
    for recipe in RECIPES:
        command = projects.start(recipe, ["run", recipe, "--until", "conversations"]).wait()
        assert command.status == 0, command.output
        counts[recipe] = max(number for number, path in enumerate(command.writes, 1) if path.startswith("owners/"))
    return counts


class Migration(OldProjects):
    story, exact = "upgrade", True

    def __init__(self, world, seed):
        self.writes = migration_writes(world, bool(world.s3))
        super().__init__(world, f"seed-{seed}")
        self.random, self.diary = random.Random(seed), []
        self.faults, self.kills, self.in_migration = Counter(), Counter(), Counter()
        self.changing_name = False  # from the experiment's new name until its first whole run under it

    def play(self):
        for recipe in self.random.sample(RECIPES, len(RECIPES)):
            if recipe == EXPERIMENT:
                format_1.name_the_experiment(self.folder)
                self.changing_name = True
            for attempt in range(ATTEMPTS):
                if self.is_unmigrated(recipe):
                    self.struck_run(recipe, most=self.writes[recipe] // (1 if attempt == ATTEMPTS - 1 else 2))
                    self.between_runs(recipe)
            self.act(recipe, ["run", recipe])
            self.changing_name = False
            assert not self.is_unmigrated(recipe)
            self.check()
        self.conclude()

    def struck_run(self, recipe, most):
        kind, other = self.random.choice([KILL, KILL, FULL, FAILED, CUT]), self.random.choice([TWIN, GC, *[None] * 4])
        strike = Strike(kind, "", self.random.randrange(most), self.random.random())
        pause = [Strike(PAUSE, "", self.random.randint(0, strike.nth))] if other else []
        # A run outlives a cut-off write, and would finish the migration before the next fault.
        kill = [Strike(KILL, "", strike.nth + self.random.randint(4, 12))] if kind == CUT else []
        self.act(recipe, ["run", recipe], [*pause, strike, *kill], other)
        self.check()

    def between_runs(self, recipe):
        luck = self.random.random()
        if luck < 0.3:
            self.harm(recipe, self.random.choice([FLIP, DELETE]))
        elif luck < 0.45:
            self.act(self.random.choice(RECIPES), COLLECT, [Strike(KILL, "", self.random.randrange(30))])
        else:
            return
        self.check()

    def act(self, recipe, arguments, strikes=(), other=None):
        """Run a command from the recipe's project. Whatever strikes it, no run may compute anything."""
        self.diary.append(f"{' '.join(arguments)} {strikes} {other or ''}")
        commands = []

        def meddle(paused):
            self.count(other, self.is_unmigrated(recipe))
            second = self.start(recipe, arguments) if other == TWIN else self.start(RECIPES[-1], COLLECT)
            if self.random.random() < 0.5:
                paused.resume()
            commands.append(second.wait())
            assert other == TWIN or second.status == 0, second.output

        first = self.start(recipe, arguments, strikes).wait(meddle)
        for strike in first.struck:
            migrating = arguments != COLLECT and self.is_unmigrated(recipe)
            self.count(strike.kind, migrating)
            if strike.kind == KILL:
                self.kills["migration" if migrating else "gc" if arguments == COLLECT else "after migration"] += 1
        for command in (first, *commands):
            self.diary.append(f"  -> {command.status} {command.output.strip()[-300:]!r}")
            command.assert_ended_cleanly()
            computed = [path for path in command.writes if path.startswith(COSTLY)]
            assert command.arguments == COLLECT or not computed, f"{computed[0]} was computed again"
        assert first.status == 0 or first.struck or other == TWIN, first.output

    def harm(self, recipe, kind):
        """Damage one of the records that a migration reads or writes."""
        sizes = take_inventory(self.store).sizes
        paths = [path for path in sizes if path.removeprefix(COPIES).startswith(MIGRATED) and path.endswith(".json")]
        folder = self.random.choice(sorted({path.removeprefix(COPIES).split("/")[0] for path in paths}))
        path = self.random.choice(sorted(path for path in paths if path.removeprefix(COPIES).startswith(folder)))
        if can_be_harmed(self.store, path):
            self.diary.append(f"{kind}: {path}")
            self.count(kind, self.is_unmigrated(recipe))
            harm_file(self.store, path, kind, self.random)

    def count(self, kind, migrating):
        self.faults[kind] += 1
        if migrating:
            self.in_migration[kind] += 1

    def is_unmigrated(self, recipe):
        return any(root.location(self.store) == self.folder / recipe for root in legacy_roots(self.store).values())

    def check(self):
        """Servers get the draft that they had, and readers the rows, at every moment of the upgrade."""
        for recipe, expected in self.expected.items():
            if recipe == EXPERIMENT and self.changing_name:  # its servers get the new name after its run
                continue
            self.enter(recipe)
            ended = run_command("release", recipe)
            assert ended.output.strip() == expected["release"].replace(str(self.written_at), self.url), ended
            for split, digests in expected["samples"].items():
                assert format_1.sample_digests(recipe, split) == digests, f"{recipe} has other samples"

    def conclude(self):
        self.act(RECIPES[0], COLLECT)
        self.enter(RECIPES[0])
        self.diary.append(run_command("verify", RECIPES[0]).output)  # it restores the records that were harmed
        for recipe, expected in self.expected.items():
            self.act(recipe, ["verify", recipe])
            status = json.loads(run_command("status", recipe, "--json").output)
            for field in ("version", "released", "rolled_back", "parent"):
                found = [draft[field] for draft in status["drafts"]]
                assert found == [draft[field] for draft in expected["status"]["drafts"]], f"{recipe}: {field}"
        self.check()
        assert not take_inventory(self.store).foreign
