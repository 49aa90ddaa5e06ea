"""What the teams that share a store have, and what they may expect of it. It knows nothing of the product's code."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from hs_assets_tests.support import tiny


@dataclass(frozen=True)
class Target:
    folder: Path
    hidden_size: int
    model: object = field(repr=False, compare=False)


def make_targets(folder):
    """Two sets of weights of one shape, and one of another."""
    targets = []
    for seed, hidden_size in enumerate([16, 16, 24]):
        config = tiny.smallest_config(hidden_size)
        saved = tiny.save_target(folder / f"model-{seed}", config, seed)
        targets.append(Target(saved, hidden_size, tiny.make_model(config, seed)))
    return targets


@dataclass(eq=False)
class Project:
    folder: Path
    home: Path
    homes_lost: int = 0  # each new home makes a new project of it


@dataclass(frozen=True)
class Request:
    """What a recipe asks for."""

    rows: tuple[int, ...]
    target: Target
    strict: bool = False  # with a gate that no draft can pass


@dataclass(eq=False)
class Recipe:
    project: Project
    path: str  # in the project's folder
    request: Request
    name: str = "chat"
    rows_read: tuple[int, ...] = ()  # by its last run

    @property
    def file(self):
        return self.project.folder / self.path

    def __str__(self):
        return f"{self.project.folder.name}/{self.path} ({self.name})"

    def write(self):
        """Every recipe writes the same path and limit for its own rows."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        rows = (tiny.sums(number, number + 1)[0] for number in self.request.rows)
        self.file.with_name("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        document = {
            "target": {"model": str(self.request.target.folder), "dtype": "float32"},
            "datasets": {"main": {"path": "data.jsonl", "chunk_rows": 8, "limit": 1000, "max_lost": 1}},
            "states": {"layers": [0, 1, 2], "engine": "torch"},
            "draft": {"epochs": 1, "batch_tokens": 512},
            "evaluation": {"validation_share": 0.25, "max_tokens": 4, "serve": False},
            "refresh": {"adapt_share": 1},  # so that a recipe always reads all its rows
            "release": {"tolerance": 1, "min_length": 3.9 if self.request.strict else 1},
        }
        self.file.write_text(yaml.safe_dump(document | ({"name": self.name} if self.name != self.file.stem else {})))


@dataclass(frozen=True)
class Draft:
    version: str
    path: str
    target: Target

    def fits(self, target):
        return self.target.hidden_size == target.hidden_size


@dataclass
class Name:
    """A recipe's name in the store, as the last run under it left things."""

    owner: Recipe
    homes_lost: int
    file: Path
    home: Path
    request: Request
    drafts: dict[str, Draft] = field(default_factory=dict)  # by version
    releases: list[Draft] = field(default_factory=list)  # those that were not rolled back, oldest first

    @property
    def released(self):
        return self.releases[-1] if self.releases else None

    def is_owned_by(self, recipe):
        """The owner stays the owner when its home moves, or the project with its home, but not when both part."""
        if recipe is not self.owner or recipe.project.homes_lost != self.homes_lost:
            return False
        from_home = os.path.relpath(recipe.file, recipe.project.home)
        return recipe.file == self.file or from_home == os.path.relpath(self.file, self.home)

    def release(self, draft):
        self.releases = [*(earlier for earlier in self.releases if earlier.version < draft.version), draft]
