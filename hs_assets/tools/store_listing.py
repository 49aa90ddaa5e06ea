"""Lists a store's files by kind. A file that store/paths.py does not describe is the user's, and is never touched."""

from collections import defaultdict
from dataclasses import dataclass, field

from hs_assets.stages.table import CHUNKED
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.paths import Kind
from hs_assets.store.store import Store


@dataclass
class Inventory:
    """A store's files by kind. `artifacts`, `metrics` and `scratch` map a folder to its files."""

    store: Store
    sizes: dict[str, int] = field(default_factory=dict)
    records: set[str] = field(default_factory=set)  # including those of which only the second copy is left
    artifacts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    metrics: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    scratch: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # useless once its process ends
    foreign: list[str] = field(default_factory=list)

    def files_of(self, path: str) -> list[str]:
        """Return the files of an artifact that hs-assets wrote, with its manifest first."""
        manifest = Artifact(self.store, path).committed()
        files = [f"{path}/{paths.MANIFEST}"]
        for file in self.artifacts.get(path, ()):
            writer, _, name = file.removeprefix(f"{path}/").partition("/")
            if manifest and writer == manifest.writer:
                is_ours = name in manifest.files
            else:
                is_ours = bool(paths.KNOWN_FILE_NAME.fullmatch(name))
            if is_ours:
                files.append(file)
        return [file for file in files if file in self.sizes]


def store_layout() -> paths.StoreLayout:
    """Return the layout of a store, with a folder for each chunked stage in the table."""
    return paths.StoreLayout(stage.name for stage in CHUNKED if stage.needs_target)


def take_inventory(store: Store) -> Inventory:
    """List all the folders that hs-assets writes to, and return their files by kind."""
    layout = store_layout()
    inventory = Inventory(store)
    for sizes in store.each(store.files, layout.folders):
        inventory.sizes |= sizes
    for file in sorted(inventory.sizes):
        match layout.classify(file):
            case None:
                inventory.foreign.append(file)
            case (Kind.ARTIFACT, path):
                inventory.artifacts[path].append(file)
            case (Kind.RECORD, path):
                inventory.records.add(path)
            case (Kind.METRICS, path):
                inventory.metrics[path].append(file)
            case (Kind.SCRATCH, path):
                inventory.scratch[path].append(file)
    return inventory
