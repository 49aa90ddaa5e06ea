"""Three nights of new data through the real pipeline, beside retraining; then a sabotaged night.

    python -m benchmarks.nights DATA WORK

DATA holds gsm8k_train.jsonl, gpteacher_codegen.json and oasst_validation.jsonl. WORK keeps the store and the
figures, and the same command resumes.
"""

import argparse
import json
import os
import random
import time
from pathlib import Path

import yaml

from hs_assets.defs.local import run
from hs_assets.pipeline.drafts import Drafts
from hs_assets.pipeline.pipeline import Pipeline
from hs_assets.recipe import load_recipe
from hs_assets.utils.progress import Progress

KINDS = {
    "maths": ("gsm8k_train.jsonl", 360),
    "code": ("gpteacher_codegen.json", 140),
    "chat": ("oasst_validation.jsonl", 100),
}
BROKEN_ROWS = 30
BROKEN_WORDS = ["error", "null", "timeout", "retry", "undefined", "NaN", "503", "request", "failed"]


class Nights:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, options.work.absolute()
        self.datasets = {
            kind: {"path": str(options.data.absolute() / file), "limit": round(rows * options.scale)}
            for kind, (file, rows) in KINDS.items()
        }

    def pipeline(self, name: str, datasets: dict, **sections: dict) -> Pipeline:
        recipe = {
            "target": {"model": self.options.model},
            "datasets": datasets,
            "tokens": {"max_length": 320},
            "draft": {"epochs": 2},
            "evaluation": {"validation_share": 0.2, "serve": False, "samples": 256},
            **sections,
        }
        (file := self.work / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
        return Pipeline(load_recipe(file))

    def capture(self, kind: str) -> dict:
        """Apart, because a refresh and a retraining both pay it, once."""
        return {"seconds": cpu_seconds(self.pipeline("capture", {kind: self.datasets[kind]}), "states")}

    def night(self, count: int, name: str = "nights", more: dict | None = None, **sections: dict) -> dict:
        pipeline = self.pipeline(name, dict(list(self.datasets.items())[:count]) | (more or {}), **sections)
        cpu_seconds(pipeline, "states")
        training, judging = cpu_seconds(pipeline, "draft"), cpu_seconds(pipeline, "release")
        version, releases = pipeline.versions()[-1], pipeline.releases()
        facts = version.inputs.draft(pipeline.store).manifest().facts
        return {
            "recipe": name,
            "version": version.name,
            "tokens": facts["tokens"],
            "seconds": None if facts["resumed_tokens"] else training,
            "judging_seconds": judging,
            "released": releases.pointer.released == version.name,
            "why": releases.pointer.why,
        }

    def sabotage(self) -> dict:
        """An export gone wrong, whose answers are a few words in any order, on a night with replay switched off."""
        shuffler = random.Random(0)
        rows = [
            {"question": f"Ticket {n}", "answer": " ".join(shuffler.choices(BROKEN_WORDS, k=80))}
            for n in range(BROKEN_ROWS)
        ]
        (self.work / "broken.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.night(3, more={"broken": {"path": "broken.jsonl", "weight": 4}}, refresh={"replay": 0})

    def lengths(self, night: dict) -> list[str]:
        """Return each kind's acceptance length: the released draft's and the night's, or else the evaluation's."""
        drafts = Drafts(Pipeline(load_recipe(self.work / f"{night['recipe']}.yaml")))
        evaluated = drafts.report_of(drafts.releases.versions[night["version"]]).manifest().facts["lengths"]
        cells = {name: f"{length:.2f}" for name, length in evaluated.items()}
        decision = drafts.releases.gate_decision(night["version"])
        for comparison in decision.comparisons:
            if comparison.against == decision.against:
                cells[comparison.on] = f"{comparison.released:.2f} → {comparison.candidate:.2f}"
        return [cells.get(f"dataset {kind}", "") for kind in KINDS]


def cpu_seconds(pipeline: Pipeline, until: str) -> float:
    began = time.process_time()
    run.run(pipeline, until, Progress())
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    parser.add_argument("--steps", type=int, help="stop after this many of the steps that are left")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["HS_ASSETS_HOME"] = str(options.work.absolute() / "home")
    os.environ.pop("HS_ASSETS_STORE", None)

    nights, file = Nights(options), options.work / "figures.json"
    done = json.loads(file.read_text()) if file.exists() else {}
    trainings = {f"night {n}: {kind}": lambda n=n: nights.night(n) for n, kind in enumerate(KINDS, 1)}
    trainings |= {"sabotaged": nights.sabotage, "retrained on all": lambda: nights.night(3, "retrained")}
    steps = {f"capture {kind}": lambda kind=kind: nights.capture(kind) for kind in KINDS} | trainings
    for name in [name for name in steps if name not in done][: options.steps]:
        done[name] = steps[name]()
        file.write_text(json.dumps(done, indent=1))
        print(name, done[name], flush=True)
    print(f"\n| Draft | {' | '.join(KINDS)} | Tokens trained | CPU seconds | Released |")
    for name, result in ((name, done[name]) for name in trainings if name in done):
        seconds = "resumed" if result["seconds"] is None else round(result["seconds"])
        lengths = " | ".join(nights.lengths(result))
        print(f"| {name} | {lengths} | {result['tokens']:,} | {seconds} | {result['released']} |")


if __name__ == "__main__":
    main()
