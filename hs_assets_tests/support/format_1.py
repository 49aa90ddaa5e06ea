"""Two projects on one store, as commit dc40b4b wrote them. upgrade/write_format_1.py says how they were made.

model/                      the target of all three recipes
support/.hs-assets/         a home, with the store that both projects use
support/prod/chat.yaml      v0001, v0002 and v0004, which was rolled back. It has regenerated answers and prompts
support/try/chat.yaml       its namesake, with other rows: v0003 and v0005
school/recipes/maths.yaml   v0001, from a home of its own
examples/recipes/           the recipes that dc40b4b shipped, with made-up pins in a store of their own
"""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

from hs_assets import api
from hs_assets.store.fingerprints import fingerprint

FOLDER = Path(__file__).parents[1] / "upgrade"
PRODUCTION, EXPERIMENT, MATHS = RECIPES = (
    "support/prod/chat.yaml",
    "support/try/chat.yaml",
    "school/recipes/maths.yaml",
)
STORE = "support/.hs-assets/store"


def unpack(root):
    """Write the projects into `root`, and return what dc40b4b said about them, with paths under `root`."""
    with tarfile.open(FOLDER / "format-1.tar.xz") as archive:
        archive.extractall(root, filter="data")
    _refile_pin(root)
    return json.loads((FOLDER / "format-1.json").read_text().replace("ROOT", str(root)))


def environment(root, recipe):
    """The variables with which the recipe's project was run."""
    home = root / Path(recipe).parts[0] / ".hs-assets"
    return {"HS_ASSETS_HOME": str(home), "HS_ASSETS_STORE": str(root / STORE)}


def name_the_experiment(root):
    """Take the upgrade step for namesakes: the younger one gets a name of its own."""
    file = root / EXPERIMENT
    file.write_text(f"name: experiment\n{file.read_text()}")


def sample_digests(file, split):
    """What `unpack` returns as a recipe's samples, read from the store now."""
    digests = []
    for sample in api.Samples(file, split):
        assert sample.layer_states.shape == (len(sample.input_ids), 3, 16)
        content = json.dumps([sample.input_ids.tolist(), sample.loss_mask.tolist()])
        digests.append(hashlib.sha256(content.encode()).hexdigest()[:12])
    return sorted(digests)


def _refile_pin(root):
    """Format 1 files a folder's pin under its files' inodes and times, which an upgrade keeps and an archive cannot."""
    stats = {file.name: file.stat() for file in sorted((root / "model").iterdir())}
    listing = {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for name, stat in stats.items()}
    for folder in ("targets", "copies/targets"):
        [pin] = (root / STORE / folder).iterdir()
        shutil.move(pin, pin.with_name(f"{fingerprint(listing)}.json"))
