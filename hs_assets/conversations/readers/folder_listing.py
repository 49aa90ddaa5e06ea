"""Apply the `datasets` library's rules for splits and file patterns to a folder that we have already listed.

The library is shown a file system that holds the names and nothing else. So it lists nothing again, opens no file, and
cannot follow a pattern in a dataset's README out of the folder or to another host. Importing this module is slow.
"""

import glob
import posixpath
from collections.abc import Iterable
from typing import Any

import fsspec
from datasets import DownloadConfig, data_files

PROTOCOL = "hs-assets-names"
ROOT = f"{PROTOCOL}://"

Splits = dict[str, list[str]]


class _Names(fsspec.AbstractFileSystem):
    """A file system with just enough methods for `glob`."""

    protocol = PROTOCOL
    cachable = False

    def __init__(self, listing: "FolderListing") -> None:
        super().__init__()
        self._infos = listing.infos

    def find(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        return self._infos  # `glob` filters them by its pattern

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        if path not in self._infos:
            raise FileNotFoundError(path)
        return self._infos[path]


fsspec.register_implementation(PROTOCOL, _Names, clobber=True)


class FolderListing:
    """The names of a folder's files, relative to it, on which the library resolves patterns."""

    def __init__(self, names: Iterable[str]) -> None:
        self.infos = {name: {"name": name, "type": "file"} for name in names}
        self._config = DownloadConfig(storage_options={PROTOCOL: {"listing": self}})

    def matching(self, patterns: Iterable[str]) -> list[str]:
        """Return the names that match the patterns, in the order of the patterns and then of the names."""
        found: list[str] = []
        for pattern in patterns:
            if "::" in pattern:  # fsspec would open what follows as another file system
                continue
            try:
                urls = data_files.resolve_pattern(ROOT + posixpath.normpath(pattern), "", download_config=self._config)
            except FileNotFoundError:
                continue
            found += [url.removeprefix(ROOT) for url in urls]
        return found

    def default_splits(self, wanted: str | None) -> Splits:
        """Return the names in each split that the library finds when a dataset declares none.

        A `wanted` split whose name the library does not know is looked for in the way that it looks for `train`.
        """
        patterns = data_files.get_data_patterns(ROOT, self._config)
        splits = {str(split): self.matching(patterns[split]) for split in patterns}
        if wanted and wanted not in splits:
            found = self._with_keyword(wanted, data_files.KEYWORDS_IN_DIR_NAME_BASE_PATTERNS)
            folders_name_the_splits = patterns.items() <= data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME.items()
            if not found and not folders_name_the_splits:
                found = self._with_keyword(wanted, data_files.KEYWORDS_IN_FILENAME_BASE_PATTERNS)
            if found:
                splits[wanted] = found
        return splits

    def _with_keyword(self, word: str, templates: list[str]) -> list[str]:
        keyword = glob.escape(word.lower())
        return self.matching(template.format(keyword=keyword, sep=data_files.NON_WORDS_CHARS) for template in templates)
