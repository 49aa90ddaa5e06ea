"""Finds what no recipe needs any more, and deletes it. It is safe to kill at any point and run again."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from hs_assets.conversations.catalog import ChunkPointer, delete_rows, file_index_path
from hs_assets.stages.base import ChunkedStage
from hs_assets.stages.table import CHUNKED
from hs_assets.store import leases, paths
from hs_assets.store.artifacts import Artifact, writer_process
from hs_assets.store.store import Damaged, Store
from hs_assets.tools.erasure import StaleQuotes
from hs_assets.tools.live_set import LiveSet
from hs_assets.tools.store_listing import take_inventory
from hs_assets.tools.trial_folders import remove_trial, trials_in_home
from hs_assets.utils.progress import Progress

SCRATCH_SECONDS = 7 * 24 * 3600  # the age at which temporary files are deleted, unless they may hold rows

# Why an item is garbage.
OLD_SETTINGS = "settings that no recipe has now"
REMOVED_ROWS = "rows that no source has now"
OLD_DRAFT = "a draft that is not kept"
CHECKPOINT = "checkpoints of a finished or replaced version"
ORPHAN = "left by a writer that died"
SCRATCH = "temporary files"
QUOTES = "quotes of rows or prompts that no recipe has now"
TRIAL = "a finished trial"


@dataclass
class Item:
    """Files that are deleted together."""

    path: str
    why: str
    files: list[str]  # the first, such as a manifest, is deleted before the rest, which then count for nothing
    bytes: int


@dataclass
class Compaction:
    """The rows to take out of a chunk that is otherwise kept."""

    digest: str
    rows: set[int] = field(default_factory=set)
    artifacts: list[tuple[ChunkedStage, Artifact]] = field(default_factory=list)  # those that hold any of the rows
    bytes: int = 0  # an estimate of what it frees


def collect_garbage(store: Store, forget: Iterable[str], progress: Progress) -> "Garbage":
    """Delete the store's garbage, and return what it was. Runs that start in the meantime wait."""
    is_empty = not store.names("")  # a lease would create the store
    with nullcontext() if is_empty else leases.exclusive(store):
        garbage = Garbage(store, forget)
        garbage.delete(progress)
    return garbage


class Garbage:
    """What `gc` would free. Building it changes nothing. `forget` names recipes whose needs no longer count."""

    def __init__(self, store: Store, forget: Iterable[str] = ()) -> None:
        self._store = store
        # This is read before the listing, since a process may commit and end while the store is being listed.
        self._running = {lease.process for lease in leases.live(store, "work")}
        self.busy = bool(self._running)
        self._inventory = take_inventory(store)
        self._live = LiveSet(store, forget, self.busy)
        self.notes = self._live.notes
        self.foreign = self._inventory.foreign
        self.items: list[Item] = []
        self.compactions: list[Compaction] = []
        self._listed: set[str] = set()  # the paths of the items
        self._unreferenced = {} if self.busy else self._live.unreferenced
        self._artifacts_in: dict[str, list[str]] = defaultdict(list)  # by the folder that holds them
        for path in self._inventory.artifacts:
            self._artifacts_in[posixpath.dirname(path)].append(path)

        self._find_old_settings()
        if not self.busy:  # a run may start to use any stored chunk or draft
            self._find_removed_rows()
            self._find_quotes()
            self._find_old_drafts()
        self._find_orphans()
        self._find_scratch()
        self._trials = {} if self.busy else trials_in_home()
        self.items += [Item(str(folder), TRIAL, [], size) for folder, size in self._trials.items()]

    @property
    def bytes(self) -> int:
        return sum(item.bytes for item in self.items) + sum(compaction.bytes for compaction in self.compactions)

    def delete(self, progress: Progress) -> None:
        """Delete the items and compact the chunks. The caller took `leases.exclusive` before it built this object."""
        store = self._store
        for item in self.items:
            store.check_guards()
            store.delete_files(item.files[:1])
            store.delete_files(item.files[1:])
        for folder in self._trials:
            remove_trial(folder)
        for path, root in self._live.forgotten.items():  # after the deletions, which make room on a full disk
            store.replace(path, root)
        for digest, pointers in self._unreferenced.items():
            store.check_guards()
            store.delete_files([paths.row_keys(digest)])
            for path in pointers:
                store.replace(path, ChunkPointer(digest=""))
        if self.compactions:
            progress.start("compaction", len(self.compactions), "chunks")
        for compaction in self.compactions:
            self._compact(compaction)
            progress.advance(1)

    def _compact(self, compaction: Compaction) -> None:
        self._store.check_guards()
        delete_rows(self._store, compaction.digest, compaction.rows)
        for stage, artifact in compaction.artifacts:
            try:
                stage.remove_rows(artifact, compaction.rows)
            except Damaged as damage:
                self.notes.append(str(damage))

    def _find_old_settings(self) -> None:
        """Find the snapshots, prompts and folders of chunks that every recipe which used them has retired."""
        retired = self._live.retired
        if not self.busy:  # snapshots are deleted first, so that none lists a row that is gone
            for path in map(file_index_path, sorted(filter(paths.snapshot.matches, retired))):
                self._add(path, OLD_SETTINGS, [path])
            for path in sorted(retired & self._inventory.records):
                self._add(path, OLD_SETTINGS, self._files_of_record(path))
        for folder in sorted(retired & self._artifacts_in.keys()):
            files = (file for path in self._artifacts_in[folder] for file in self._inventory.artifacts[path])
            if not any(writer_process(file) in self._running for file in files):
                self._add_artifacts(self._artifacts_in[folder], OLD_SETTINGS)

    def _files_of_record(self, path: str) -> list[str]:
        """Return a record and its copy, in an order in which a kill between their deletions leaves no new damage.

        `verify` takes a copy alone for a lost record. But if the two differ, the copy may be the only sound one.
        """
        copy = paths.COPIES + path
        are_equal = copy in self._inventory.sizes and self._store.checksum(copy) == self._store.checksum(path)
        return [copy, path] if are_equal else [path, copy]

    def _find_removed_rows(self) -> None:
        """Find the chunks that nothing needs, and the unneeded rows of the other chunks, in every stage."""
        folders = [(stage, folder) for stage in CHUNKED for folder in self._artifacts_in if _top(folder) == stage.name]
        for digest in self._unreferenced:
            self._add_artifacts([f"{folder}/{digest}" for _, folder in folders], REMOVED_ROWS)
        for digest, rows in self._live.unneeded_rows.items():
            if rows:
                self._plan_compaction(digest, rows, {f"{folder}/{digest}": stage for stage, folder in folders})

    def _plan_compaction(self, digest: str, rows: set[int], stages: dict[str, ChunkedStage]) -> None:
        """Add a compaction if any of a chunk's artifacts still holds one of the rows. `stages` is keyed by artifact."""
        compaction = Compaction(digest)
        for path, stage in stages.items():
            if path not in self._inventory.artifacts or path in self._listed:
                continue
            artifact = Artifact(self._store, path)
            with suppress(Damaged):
                if held := stage.rows_held(artifact, rows):
                    manifest = artifact.manifest()
                    compaction.rows |= held
                    compaction.artifacts.append((stage, artifact))
                    compaction.bytes += manifest.bytes * len(held) // max(len(held), manifest.facts.get("rows", 0))
        if compaction.rows:
            self.compactions.append(compaction)
            for path in stages:  # unfinished answers may hold those rows too
                saved = filter(_is_saved, self._inventory.artifacts.get(path, ()))
                self._add(f"{path}/{paths.SAVED}", REMOVED_ROWS, saved)

    def _find_quotes(self) -> None:
        """Find ids and text of removed rows and prompts outside the chunks. A run rewrites what is still needed."""
        erased = {*self._unreferenced, *(compaction.digest for compaction in self.compactions)}
        quotes = StaleQuotes(self._inventory, self._live, erased)
        self._add_artifacts(quotes.reports(), QUOTES)
        for path in (*quotes.contamination_records(), *quotes.prompt_sets):
            self._add(path, QUOTES, [path])

    def _find_old_drafts(self) -> None:
        """Find the drafts that are not kept, with their metrics, and the checkpoints that no training will resume."""
        in_training = {spec.fingerprint for spec in self._live.newest if not spec.draft(self._store).committed()}
        for version in self._live.versions:
            spec = version.inputs
            draft = spec.draft(self._store).path
            old = [path for path in (draft, spec.start) if path and path not in self._live.drafts]
            self._add_artifacts(old, OLD_DRAFT)
            if paths.draft(spec.fingerprint) in old:
                metrics = paths.metrics(spec.fingerprint)
                self._add(metrics, OLD_DRAFT, self._inventory.metrics.get(metrics, ()))
            if spec.fingerprint not in in_training:
                self._add_artifacts(self._artifacts_in.get(paths.checkpoint.folder(spec.fingerprint), ()), CHECKPOINT)

    def _find_orphans(self) -> None:
        """Find the files of writers that died before they committed, or that lost the race to commit."""
        for path, files in self._inventory.artifacts.items():
            has_manifest = f"{path}/{paths.MANIFEST}" in files
            writers = {posixpath.dirname(file) for file in files} - {path}
            if path in self._listed or (has_manifest and len(writers) < 2):
                continue
            artifact = Artifact(self._store, path)
            manifest = artifact.committed()
            # Unless a readable manifest says otherwise, any folder of a draft may be the one that servers load.
            if not manifest and (has_manifest or paths.draft.matches(path)):
                continue
            orphans = [file for file in artifact.leftovers(manifest) if self._is_abandoned(file)]
            if not manifest:  # a later writer resumes from saved work
                orphans = [file for file in orphans if not _is_saved(file)]
            if artifact.committed() == manifest:
                self._add(path, ORPHAN, orphans)

    def _is_abandoned(self, file: str) -> bool:
        """Return whether hs-assets wrote the file, in a process that has ended."""
        is_ours = bool(paths.KNOWN_FILE_NAME.fullmatch(posixpath.basename(file)))
        return is_ours and writer_process(file) not in self._running

    def _find_scratch(self) -> None:
        """Find temporary files. Those that may hold rows are garbage as soon as no run is in progress."""
        for path, files in self._inventory.scratch.items():
            if (_may_hold_rows(path) and not self.busy) or self._are_stale(files):
                self._add(path, TRIAL if paths.trial.matches(path) else SCRATCH, files)

    def _are_stale(self, files: list[str]) -> bool:
        return all((age or 0) > SCRATCH_SECONDS for age in self._store.each(self._store.age, files))

    def _add_artifacts(self, candidates: Iterable[str], why: str) -> None:
        new = [path for path in candidates if path in self._inventory.artifacts and path not in self._listed]
        for path, files in zip(new, self._store.each(self._inventory.files_of, new), strict=True):
            self._add(path, why, files)

    def _add(self, path: str, why: str, files: Iterable[str]) -> None:
        """Add an item for those of the files that exist, unless the path has one already."""
        sizes = self._inventory.sizes
        existing = [file for file in files if file in sizes]
        if existing and path not in self._listed:
            self._listed.add(path)
            self.items.append(Item(path, why, existing, sum(sizes[file] for file in existing)))


def _top(path: str) -> str:
    """Return the top-level folder of a store path."""
    return path.partition("/")[0]


def _may_hold_rows(path: str) -> bool:
    folders = [stage.name for stage in CHUNKED] + [paths.file_index.folder()]
    folders += [template.folder() for template in (paths.snapshot, paths.prompts, paths.profiling_run, paths.trial)]
    return _top(path.removeprefix(paths.COPIES)) in folders


def _is_saved(file: str) -> bool:
    """Return whether the file holds unfinished work that a later writer may resume."""
    return file.split("/")[-2] == paths.SAVED
