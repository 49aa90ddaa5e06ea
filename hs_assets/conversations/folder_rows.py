"""Gather the rows of a source's files, and read only the files that the last ingest did not see as they are now."""

import posixpath
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from sqlite3 import Connection

import numpy as np

from hs_assets.conversations.conversation import EXAMPLES_PER_REASON, DropStats
from hs_assets.conversations.file_index import FileEntry, FileRows, inode_of, markers_of, pack, unpack
from hs_assets.conversations.labels import clean_label
from hs_assets.conversations.readers.files import DatasetFiles
from hs_assets.conversations.reading import is_as_listed
from hs_assets.conversations.row_index import RowIndex
from hs_assets.conversations.source import DUPLICATE, Source
from hs_assets.conversations.window import TOO_OLD, Row, fill_times, in_window
from hs_assets.store.fingerprints import fingerprint
from hs_assets.utils.progress import Progress


@dataclass
class _Reading:
    """What has been read of one file so far."""

    stats: DropStats = field(default_factory=DropStats)
    references: array = field(default_factory=lambda: array("q"))
    times: array = field(default_factory=lambda: array("d"))
    repeats: dict[int, str] = field(default_factory=dict)


class FolderRows:
    """The usable rows of a source as its files are now. Building it reads the files that are not among `known`."""

    def __init__(
        self,
        source: Source,
        files: DatasetFiles,
        known: list[FileRows],
        index: RowIndex,
        database: Connection,
        progress: Progress,
    ) -> None:
        self._source = source
        self._files = files
        self._index = index
        self._progress = progress
        self._readings: dict[str, _Reading] = defaultdict(_Reading)
        with source.reader(files, database, lambda name: self._readings[name].stats) as self._reader:
            self._reused = self._unchanged_files(known)
            self._read_changed_files(known)
        self.files = [self._reused.get(name) or self._rows_read_from(name) for name in files.infos]
        self.references = np.concatenate([file.references for file in self.files])
        self.times = np.concatenate([file.times for file in self.files])
        self.is_inside = in_window(self.times, source.window)

    def checked_stats(self) -> DropStats:
        """Return the statistics of all the files together. Raises UserError if too few rows are usable."""
        total = DropStats()
        self._reader.count_unread(total)
        for file in self.files:
            total.add(file.entry.stats)
        inside = np.flatnonzero(self.is_inside)
        firsts = np.unique(self._index.resolved(self.references[inside]), return_index=True)[1]
        ends = np.cumsum([len(file.references) for file in self.files])
        for reason, rows in ((TOO_OLD, np.flatnonzero(~self.is_inside)), (DUPLICATE, np.delete(inside, firsts))):
            if len(rows):
                examples = [self._place_of(row, ends) for row in rows[:EXAMPLES_PER_REASON]]
                total.add(DropStats(dropped={reason: len(rows)}, examples={reason: examples}))
        self._source.require_usable(total, self._reader, has_read_all=not self._reused)
        return total

    def _place_of(self, row: int, ends: np.ndarray) -> str:
        """Return a row's place if it is known, and otherwise its file's. `ends` says where each file's rows end."""
        number = np.searchsorted(ends, row, side="right")
        file = self.files[number]
        return file.entry.repeats.get(row - ends[number] + len(file.references), file.entry.path)

    def _unchanged_files(self, known: list[FileRows]) -> dict[str, FileRows]:
        """Return those of the known files that are still there, renamed or not, by their present names."""
        by_markers = {file.entry.markers: file for file in known if file.entry.markers}
        by_inode = {file.entry.inode: file for file in known if file.entry.inode}
        unchanged = {}
        for name in self._files.infos if known else ():
            markers = markers_of(self._files, name)
            if markers in by_markers:
                unchanged[name] = by_markers[markers]
            elif (file := by_inode.get(inode_of(self._files, name))) and file.entry.path != self._path_of(name):
                unchanged[name] = replace(file, entry=_renamed(file.entry, self._path_of(name), markers))
        return unchanged

    def _read_changed_files(self, known: list[FileRows]) -> None:
        """Read the files that are not reused, and those whose rows are or were joined to theirs."""
        in_use = {id(file.references) for file in self._reused.values()}
        changed_ids = [unpack(file.entry.joined_ids) for file in known if id(file.references) not in in_use]
        names = [name for name in self._files.infos if name not in self._reused]
        while True:
            for name in names:
                self._queue(self._reader.file_rows(name))
                changed_ids.append(np.array(self._reader.joined_ids.get(name, ()), np.int64))
            names = self._files_with_ids(np.concatenate(changed_ids)) if changed_ids else []
            if not names:
                break
            for name in names:
                del self._reused[name]
        self._queue(self._reader.joined_rows())

    def _files_with_ids(self, ids: np.ndarray) -> list[str]:
        """Return the reused files that hold half of a call with one of these ids."""
        wanted = set(ids.tolist())
        packed = {name: file.entry.joined_ids for name, file in self._reused.items() if wanted}
        return [name for name, text in packed.items() if text and not wanted.isdisjoint(unpack(text).tolist())]

    def _queue(self, rows: Iterable[Row]) -> None:
        for row in rows:
            reading = self._readings[row.file]
            reference, is_repeat = self._index.add(row.conversation)
            if is_repeat and len(reading.repeats) < EXAMPLES_PER_REASON:
                reading.repeats[len(reading.references)] = _printable(row.place)
            reading.references.append(reference)
            reading.times.append(row.time)
            self._progress.advance(1)

    def _rows_read_from(self, name: str) -> FileRows:
        files = self._files
        reading = self._readings.pop(name, None) or _Reading()
        is_reusable = not self._source.settings.limit  # a limit may have been reached in the file, or before it
        inode = inode_of(files, name) if is_reusable else ""
        entry = FileEntry(
            path=self._path_of(name),
            folder=fingerprint(posixpath.dirname(name)),
            markers=markers_of(files, name) if is_reusable else "",
            # If the files have been rotated since the listing, what was read under this name may be another one.
            inode=inode if inode and is_as_listed(files, name) else "",
            stats=reading.stats,
            repeats=reading.repeats,
            joined_ids=pack(np.array(self._reader.joined_ids.get(name, ()), np.int64)),
        )
        times = np.array(reading.times)
        times = fill_times(times, files.infos[name]) if self._source.settings.window else np.zeros(len(times))
        return FileRows(entry, np.array(reading.references, np.int64), times)

    def _path_of(self, name: str) -> str:
        return _printable(self._reader.redacted(self._files.root + name))


def _renamed(entry: FileEntry, path: str, markers: str) -> FileEntry:
    """Return the entry of a file that has a new name, with that name in its examples."""

    def moved(place: str) -> str:
        return place.replace(entry.path, path, 1)

    stats = entry.stats.model_copy()
    stats.examples = {reason: list(map(moved, places)) for reason, places in stats.examples.items()}
    stats.unread_examples = list(map(moved, stats.unread_examples))
    repeats = {row: moved(place) for row, place in entry.repeats.items()}
    return entry.model_copy(update={"path": path, "markers": markers, "stats": stats, "repeats": repeats})


def _printable(place: str) -> str:
    return clean_label(place.encode(errors="replace").decode())
