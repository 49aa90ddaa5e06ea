"""Every kind of path that we write in a store. Anything else there is somebody's own, and is never touched."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from hs_assets.store import leases
from hs_assets.store.artifacts import LEFT, MANIFEST, Artifact
from hs_assets.store.s3 import PROBE
from hs_assets.store.store import COPIES, Store

ID = "(?:[0-9a-f]{20}|rehearsal)"
NAME = "[^/]+"
ARTIFACTS = (
    f"conversations/{ID}",
    f"(?:answers|tokens|states)/{ID}/{ID}",
    f"checkpoints/{ID}/[0-9]+",
    f"(?:drafts|starts)/{ID}",
    f"evaluations/{ID}(?:-{ID})?",
    f"reports/{NAME}/v[0-9]+-{ID}",
)
RECORDS = (
    f"datasets/{ID}/(?:chunks/[0-9]+|snapshots/{ID})",
    f"(?:recipes|rosters|starts|targets)/{ID}",
    f"defaults/[a-z]+-{ID}",
    f"owners/{NAME}",
    f"prompts/{ID}(?:/{ID})?",
    f"(?:versions|releases)/{NAME}/v?[0-9]+",
    f"evaluations/{ID}-last",
    f"automation/{NAME}/(?:ledger|prepared)",
)
# Where no manifest lists a folder's files, their names must tell.
UNLISTED = re.compile(
    r".+\.safetensors|(?:conversations|samples|index)\.parquet|README\.md|report\.html"
    r"|(?:config|learnt|evaluation|findings|[0-9a-f]{32})\.json"
)

_ARTIFACT = f"({'|'.join(ARTIFACTS)})"
_RECORD = rf"(?:{COPIES})?((?:{'|'.join(RECORDS)})\.json)"
IN_ARTIFACT = re.compile(rf"{_ARTIFACT}/(?:{MANIFEST}|{LEFT})")
RECORD = re.compile(_RECORD)
STAGED = re.compile(rf"(?:{_RECORD}|{_ARTIFACT}/(?:{MANIFEST}|{LEFT}))\.[0-9a-f]{{32}}\.tmp")
METRICS = re.compile(rf"(metrics/{ID})/events\.out\.tfevents\.{NAME}")
MEETING = re.compile(rf"(meetings/{NAME})/[0-9]+\.json(?:\.[0-9a-f]{{32}}\.tmp)?")
PROBED = re.compile(r"(probes/[0-9a-f]{32})\.json(?:\.[0-9a-f]{32}\.tmp)?")
OTHER = re.compile(f"{PROBE}|{leases.FOLDER}/{leases.NAME}")
NESTED = re.compile(f"(trials/{NAME}|rehearsals/[0-9a-f]{{32}})/(.+)")  # a store within the store
FOLDERS = (
    *("answers", "automation", "checkpoints", "conversations", "copies", "datasets", "defaults", "drafts"),
    *("evaluations", "leases", "meetings", "metrics", "owners", "probes", "prompts", "recipes", "rehearsals"),
    *("releases", "reports", "rosters", "starts", "states", "targets", "tokens", "trials", "versions"),
)


@dataclass
class Inventory:
    """A store's files by kind. Each of the mappings leads from a folder to its files."""

    store: Store
    sizes: dict[str, int] = field(default_factory=dict)
    records: set[str] = field(default_factory=set)  # with those of which only the copy is left
    artifacts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    metrics: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    scratch: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # of no use once its process ends
    foreign: list[str] = field(default_factory=list)

    def files_of(self, path: str) -> list[str]:
        """Those of an artifact that we wrote, with its manifest first."""
        manifest, files = Artifact(self.store, path).committed(), []
        for file in self.artifacts.get(path, ()):
            folder, _, name = file.removeprefix(f"{path}/").partition("/")
            if name in manifest.files if manifest and folder == manifest.writer else UNLISTED.fullmatch(name):
                files.append(file)
        return [file for file in (f"{path}/{MANIFEST}", *files) if file in self.sizes]


def take_inventory(store: Store) -> Inventory:
    found = Inventory(store)
    for sizes in store.each(store.files, FOLDERS):
        found.sizes |= sizes
    for path in sorted(found.sizes):
        if STAGED.fullmatch(path):
            found.scratch[path].append(path)
        elif match := IN_ARTIFACT.fullmatch(path):
            found.artifacts[match[1]].append(path)
        elif match := RECORD.fullmatch(path):
            found.records.add(match[1])
        elif match := METRICS.fullmatch(path):
            found.metrics[match[1]].append(path)
        elif match := MEETING.fullmatch(path) or PROBED.fullmatch(path) or _nested(path):
            found.scratch[match[1]].append(path)
        elif not OTHER.fullmatch(path):
            found.foreign.append(path)
    return found


def _nested(path: str) -> re.Match[str] | None:
    match, kinds = NESTED.fullmatch(path), (IN_ARTIFACT, RECORD, STAGED, METRICS, MEETING, PROBED, OTHER)
    return match if match and any(kind.fullmatch(match[2]) for kind in kinds) else None
