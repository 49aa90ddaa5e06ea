"""Every path that hs-assets writes in a store. Any other file there is the user's, and is never touched.

Each template both builds a path and recognises it, so `gc` knows every path that can be built.
"""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

# Inside an artifact's folder.
MANIFEST = "manifest.json"
SAVED = "saved"  # the subfolder of unfinished work that a later writer may resume
WRITER_FILE = rf"(?:[0-9a-f]{{16}}/[^/]+|{SAVED}/[0-9a-f]{{32}}\.json)"  # where writers put their files
CARD_FILE = "README.md"
REPORT_FILE = "report.html"
# Where no manifest lists a writer's files, only these names are taken for ours.
KNOWN_FILE_NAME = re.compile(
    r".+\.safetensors|(?:conversations|samples|index|segments)\.parquet|README\.md|report\.html"
    r"|(?:config|learnt|evaluation|findings|[0-9a-f]{32})\.json"
)

COPIES = "copies/"  # the prefix of a record's second copy
_STAGED = r"\.[0-9a-f]{32}\.tmp"  # the suffix of a small file that is not in place yet
_FIELD = re.compile(r"\{(\w+)\}")
_FIELD_PATTERNS = {
    "id": "(?:[0-9a-f]{20}|rehearsal)",  # a fingerprint or a digest, or the stand-in for one in a profiling run
    "lease": r"[0-9a-f]{16}\.(?:work|gc)",
    "name": "[^/]+",
    "number": "[0-9]+",
    "stage": "[a-z][a-z0-9_]*",
    "uuid": "[0-9a-f]{32}",
    "version": "v[0-9]+",
}


class Kind(Enum):
    """What lies at a path."""

    ARTIFACT = auto()  # a folder with a manifest: see artifacts.py
    RECORD = auto()  # a JSON document
    METRICS = auto()  # a folder of TensorBoard's files
    SCRATCH = auto()  # of no use once its process has ended
    NESTED_STORE = auto()  # a store within the store, whose files are all scratch
    COORDINATION = auto()  # a file that processes make and remove themselves


@dataclass(frozen=True)
class Template:
    """A path with fields, such as "drafts/{id}". Call it with a value for each field, in order."""

    kind: Kind
    text: str
    copied: bool = False  # whether the records in its top-level folder are kept twice, since no run could redo them

    def __call__(self, *values: object) -> str:
        if len(values) != len(_FIELD.findall(self.text)):
            raise TypeError(f"{self.text} cannot be filled with {len(values)} values.")
        return _FIELD.sub("{}", self.text).format(*values)

    def folder(self, *values: object) -> str:
        """Return the folder to list for the next field's values, given those of the fields before it."""
        known = "{}".join(_FIELD.sub("{}", self.text).split("{}")[: len(values) + 1])
        return known.rpartition("/")[0].format(*values)

    def matches(self, path: str) -> bool:
        """Return whether this template builds the path."""
        return bool(re.fullmatch(self.pattern, path))

    @property
    def pattern(self) -> str:
        """The regular expression for the paths that it builds. It has no groups."""
        parts = _FIELD.split(self.text)  # literal text and field names, in turns
        return "".join(_FIELD_PATTERNS[part] if place % 2 else re.escape(part) for place, part in enumerate(parts))


TEMPLATES: list[Template] = []


def _declare(kind: Kind, text: str, copied: bool = False) -> Template:
    template = Template(kind, text, copied)
    TEMPLATES.append(template)
    return template


# A chunk of any stage after `conversations`: the stage's name, its fingerprint and the chunk's digest.
chunk = Template(Kind.ARTIFACT, "{stage}/{id}/{id}")

# Datasets.
conversations = _declare(Kind.ARTIFACT, "conversations/{id}")  # the chunk's digest
row_keys = _declare(Kind.RECORD, "rosters/{id}.json")  # the chunk's digest
chunk_pointer = _declare(Kind.RECORD, "datasets/{id}/chunks/{number}.json", copied=True)  # the dataset, the chunk's key
snapshot = _declare(Kind.RECORD, "datasets/{id}/snapshots/{id}.json", copied=True)  # the dataset, its reader
file_index = _declare(Kind.RECORD, "file_indexes/{id}.json")  # a hash of the path of its snapshot
prompts = _declare(Kind.RECORD, "prompts/{id}.json")  # their source
contamination = _declare(Kind.RECORD, "prompts/{id}/{id}.json")  # the prompts' digest, the chunk or its answers

# Recipes, and what is pinned for them.
owner = _declare(Kind.RECORD, "owners/{name}.json", copied=True)
gc_root = _declare(Kind.RECORD, "recipes/{id}.json", copied=True)
target_pin = _declare(Kind.RECORD, "targets/{id}.json", copied=True)
defaults = _declare(Kind.RECORD, "defaults/{stage}-{id}.json", copied=True)
warm_start_pin = _declare(Kind.RECORD, "starts/{id}.json")
warm_start = _declare(Kind.ARTIFACT, "starts/{id}")  # a copy of the draft that `draft.start` names

# Versions. The first id is the fingerprint of a draft's spec, and a name is a recipe's.
version = _declare(Kind.RECORD, "versions/{name}/{version}.json", copied=True)
checkpoint = _declare(Kind.ARTIFACT, "checkpoints/{id}/{number}")
metrics = _declare(Kind.METRICS, "metrics/{id}")
draft = _declare(Kind.ARTIFACT, "drafts/{id}")
evaluation = _declare(Kind.ARTIFACT, "evaluations/{id}")
evaluation_with_settings = _declare(Kind.ARTIFACT, "evaluations/{id}-{id}")
last_evaluation = _declare(Kind.RECORD, "evaluations/{id}-last.json")
decision = _declare(Kind.RECORD, "releases/{name}/{number}.json", copied=True)
report = _declare(Kind.ARTIFACT, "reports/{name}/{version}-{id}")

# Automation, by recipe.
retry_state = _declare(Kind.RECORD, "automation/{name}/ledger.json")
prepared = _declare(Kind.RECORD, "automation/{name}/prepared.json")
sent_events = _declare(Kind.RECORD, "automation/{name}/webhook.json")
production = _declare(Kind.RECORD, "production/{name}.json", copied=True)  # the monitor's readings

# What is needed only while a process runs.
rendezvous = _declare(Kind.SCRATCH, "meetings/{name}/{number}.json")  # a training job, one of its nodes
write_probe = _declare(Kind.SCRATCH, "probes/{uuid}.json")
trial = _declare(Kind.NESTED_STORE, "trials/{name}")
profiling_run = _declare(Kind.NESTED_STORE, "rehearsals/{uuid}")
lease = _declare(Kind.COORDINATION, "leases/{lease}")
conditional_write_probe = _declare(Kind.COORDINATION, "conditional-write")

COPIED = tuple(sorted({f"{template.folder()}/" for template in TEMPLATES if template.copied}))


def staged(path: str, uuid: str) -> str:
    """Return where a small file is written before it is put in place."""
    return f"{path}.{uuid}.tmp"


class StoreLayout:
    """Recognises the files of a store. `chunked_stages` names the stages that keep their results at `chunk`."""

    def __init__(self, chunked_stages: Iterable[str]) -> None:
        chunks = [Template(chunk.kind, chunk.text.replace("{stage}", stage)) for stage in chunked_stages]
        templates = [*TEMPLATES, *chunks]
        folders = {template.folder() for template in templates} | {COPIES.rstrip("/")}
        self.folders = sorted(folders - {""})  # those at the top level
        paths = {kind: "|".join(one.pattern for one in templates if one.kind is kind) for kind in Kind}
        in_artifact = rf"({paths[Kind.ARTIFACT]})/(?:{re.escape(MANIFEST)}|{WRITER_FILE})"
        record = f"(?:{COPIES})?({paths[Kind.RECORD]})"
        # The first group of each is the unit that the file belongs to.
        patterns = [
            (Kind.SCRATCH, f"((?:{record}|{in_artifact}){_STAGED})"),
            (Kind.ARTIFACT, in_artifact),
            (Kind.RECORD, record),
            (Kind.METRICS, rf"({paths[Kind.METRICS]})/events\.out\.tfevents\.[^/]+"),
            (Kind.SCRATCH, f"({paths[Kind.SCRATCH]})(?:{_STAGED})?"),
            (Kind.COORDINATION, f"({paths[Kind.COORDINATION]})"),
        ]
        self._patterns = [(kind, re.compile(pattern)) for kind, pattern in patterns]
        self._in_nested_store = re.compile(f"({paths[Kind.NESTED_STORE]})/(.+)")

    def classify(self, file: str) -> tuple[Kind, str] | None:
        """Return what a file is part of: the kind, and the path of that artifact, record or folder.

        The copy of a record gives the record's path. Any file of a nested store gives that store, as scratch.
        Returns None for a file that is not ours.
        """
        nested = self._in_nested_store.fullmatch(file)
        if nested:
            return (Kind.SCRATCH, nested[1]) if self._classify_plain(nested[2]) else None
        return self._classify_plain(file)

    def _classify_plain(self, file: str) -> tuple[Kind, str] | None:
        for kind, pattern in self._patterns:
            if match := pattern.fullmatch(file):
                # A job's nodes write at different times, and their files are kept or removed together.
                is_rendezvous = kind is Kind.SCRATCH and rendezvous.matches(match[1])
                return kind, posixpath.dirname(file) if is_rendezvous else match[1]
        return None
