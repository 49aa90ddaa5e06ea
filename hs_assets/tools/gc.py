"""What `gc` would free, and the freeing of it. It may be killed at any point, and run again."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from hs_assets.conversations.catalog import ChunkPointer, delete_rows, roster_path
from hs_assets.pipeline.pipeline import CHUNKED_NAMES
from hs_assets.stages.compaction import compact, rows_held
from hs_assets.store import leases
from hs_assets.store.artifacts import MANIFEST, SAVED, Artifact, writer_process
from hs_assets.store.store import COPIES, Damaged, Store
from hs_assets.tools.erasure import Quotes
from hs_assets.tools.live_set import Needs
from hs_assets.tools.store_listing import UNLISTED, take_inventory
from hs_assets.tools.trial_folders import remove_trial, trials_in_home
from hs_assets.utils.progress import Progress

SCRATCH_SECONDS = 7 * 24 * 3600

OLD_SETTINGS = "settings that no recipe has now"
GONE_ROWS = "rows that no source has now"
OLD_DRAFT = "a draft that is not kept"
CHECKPOINT = "checkpoints of a finished or replaced version"
ORPHAN = "left by a writer that died"
SCRATCH = "temporary files"
QUOTES = "quotes of rows or prompts that no recipe has now"
TRIAL = "a finished trial"

# Temporary files here may hold rows, so they go as soon as no run is at work.
WITH_ROWS = (
    *(f"{stage}/" for stage in CHUNKED_NAMES),
    "copies/datasets/",
    "datasets/",
    "prompts/",
    "rehearsals/",
    "trials/",
)


@dataclass
class Item:
    path: str
    why: str
    files: list[str]  # in the order of deleting, for the first. It makes the rest count for nothing.
    bytes: int


@dataclass
class Compaction:
    digest: str
    rows: set[int]
    artifacts: list[Artifact] = field(default_factory=list)
    bytes: int = 0  # an estimate


class Garbage:
    def __init__(self, store: Store, forget: Iterable[str] = ()) -> None:
        self._store = store
        self._live = {lease.process for lease in leases.live(store, "work")}  # first, since they may end meanwhile
        self.busy = bool(self._live)
        self._inventory = take_inventory(store)
        self._needs = Needs(self._inventory, forget, self.busy)
        self.notes, self.foreign = self._needs.notes, self._inventory.foreign
        self.items: list[Item] = []
        self.compactions: list[Compaction] = []
        self._taken: set[str] = set()
        self._spent = {} if self.busy else self._needs.spent
        self._within: dict[str, list[str]] = defaultdict(list)  # artifacts, by the folder that holds them
        for path in self._inventory.artifacts:
            self._within[posixpath.dirname(path)].append(path)

        self._find_old_settings()
        if not self.busy:  # a run may take up any stored chunk or draft
            self._find_rows()
            self._find_drafts()
        self._find_leftovers()
        self._trials = {} if self.busy else trials_in_home()
        self.items += [Item(str(folder), TRIAL, [], size) for folder, size in self._trials.items()]

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.items) + sum(own.bytes for own in self.compactions)

    def delete(self, progress: Progress) -> None:
        """For the holder of `leases.exclusive`, who took it before looking."""
        store = self._store
        for item in self.items:
            store.check_guards()
            store.delete_files(item.files[:1])
            store.delete_files(item.files[1:])
        for folder in self._trials:
            remove_trial(folder)
        for path, claim in self._needs.forgotten.items():  # after those, which make room on a full disk
            store.replace(path, claim)
        for digest, seals in self._spent.items():
            store.check_guards()
            store.delete_files([roster_path(digest)])
            for path in seals:
                store.replace(path, ChunkPointer(digest=""))
        if self.compactions:
            progress.start("compaction", len(self.compactions), "chunks")
        for own in self.compactions:
            store.check_guards()
            delete_rows(store, own.digest, own.rows)
            for artifact in own.artifacts:
                try:
                    compact(artifact, own.rows)
                except Damaged as damage:
                    self.notes.append(str(damage))
            progress.advance(1)

    def _find_old_settings(self) -> None:
        for path in sorted(self._needs.retired):  # snapshots come first: none may name a row that is gone
            if path in self._inventory.records and not self.busy:
                self._add(path, OLD_SETTINGS, [COPIES + path, path])
        for folder in sorted(self._needs.retired & self._within.keys()):
            files = (file for path in self._within[folder] for file in self._inventory.artifacts[path])
            if not any(writer_process(file) in self._live for file in files):
                self._add_artifacts(self._within[folder], OLD_SETTINGS)

    def _find_rows(self) -> None:
        folders = [folder for stage in CHUNKED_NAMES for folder in self._within if folder.split("/")[0] == stage]
        for digest in self._spent:
            self._add_artifacts([f"{folder}/{digest}" for folder in folders], GONE_ROWS)
        for digest, rows in self._needs.removed.items():
            own, paths = Compaction(digest, rows), [f"{folder}/{digest}" for folder in folders] if rows else []
            held: set[int] = set()
            for path in (path for path in paths if path in self._inventory.artifacts and path not in self._taken):
                with suppress(Damaged):
                    if found := rows_held(artifact := Artifact(self._store, path), rows):
                        manifest, held = artifact.manifest(), held | found
                        own.artifacts.append(artifact)
                        own.bytes += manifest.bytes * len(found) // max(len(found), manifest.facts["rows"])
            if held:
                own.rows = held
                self.compactions.append(own)
                for path in paths:  # unfinished answers may have those rows too
                    self._add(f"{path}/{SAVED}", GONE_ROWS, filter(_is_saved, self._inventory.artifacts.get(path, ())))
        self._find_quotes()

    def _find_quotes(self) -> None:
        """Find rows' and prompts' ids and text outside their chunks. What is needed of it is made again."""
        quotes = Quotes(self._inventory, self._needs, {*self._spent, *(chunk.digest for chunk in self.compactions)})
        self._add_artifacts(quotes.reports(), QUOTES)
        for path in (*quotes.repeats(), *quotes.prompt_sets):
            self._add(path, QUOTES, [path])

    def _find_drafts(self) -> None:
        store, needs = self._store, self._needs
        training = {inputs.fingerprint for inputs in needs.newest if not inputs.draft(store).committed()}
        for inputs in (version.inputs for version in needs.versions):
            old = [path for path in (inputs.draft(store).path, inputs.start) if path and path not in needs.drafts]
            self._add_artifacts(old, OLD_DRAFT)
            if f"drafts/{inputs.fingerprint}" in old:
                self._add(path := f"metrics/{inputs.fingerprint}", OLD_DRAFT, self._inventory.metrics.get(path, ()))
            if inputs.fingerprint not in training:
                self._add_artifacts(self._within.get(f"checkpoints/{inputs.fingerprint}", ()), CHECKPOINT)

    def _find_leftovers(self) -> None:
        for path, files in self._inventory.artifacts.items():
            listed, subfolders = f"{path}/{MANIFEST}" in files, {posixpath.dirname(file) for file in files} - {path}
            if path in self._taken or (listed and len(subfolders) < 2):
                continue
            artifact = Artifact(self._store, path)
            # Without a manifest that says otherwise, any folder of a draft may be the one that servers load.
            if (standing := artifact.committed()) or not (listed or path.startswith("drafts/")):
                left = (file for file in artifact.leftovers(standing) if standing or not _is_saved(file))
                ours = (file for file in left if UNLISTED.fullmatch(posixpath.basename(file)))
                dead = [file for file in ours if writer_process(file) not in self._live]
                if artifact.committed() == standing:
                    self._add(path, ORPHAN, dead)
        for path, files in self._inventory.scratch.items():
            if (path.startswith(WITH_ROWS) and not self.busy) or self._are_stale(files):
                self._add(path, TRIAL if path.startswith("trials/") else SCRATCH, files)

    def _are_stale(self, files: list[str]) -> bool:
        return all((age or 0) > SCRATCH_SECONDS for age in self._store.each(self._store.age, files))

    def _add_artifacts(self, paths: Iterable[str], why: str) -> None:
        new = [path for path in paths if path in self._inventory.artifacts and path not in self._taken]
        for path, files in zip(new, self._store.each(self._inventory.files_of, new), strict=True):
            self._add(path, why, files)

    def _add(self, path: str, why: str, files: Iterable[str]) -> None:
        sizes = self._inventory.sizes
        if path not in self._taken and (found := [file for file in files if file in sizes]):
            self._taken.add(path)
            self.items.append(Item(path, why, found, sum(sizes[file] for file in found)))


def _is_saved(file: str) -> bool:
    return file.split("/")[-2] == SAVED
