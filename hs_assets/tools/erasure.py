"""Finds the records and reports that quote a row or an evaluation prompt which nothing has any more."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from hs_assets.conversations.catalog import all_snapshots, identities_of
from hs_assets.registry.eval_prompts import Prompts
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Damaged
from hs_assets.tools.live_set import Needs
from hs_assets.tools.store_listing import Inventory

FINDINGS = "findings.json"


class Quotes:
    """`erased` holds the digests of the chunks that this collection deletes, or takes rows out of."""

    def __init__(self, inventory: Inventory, needs: Needs, erased: set[str]) -> None:
        self._inventory, self._needs, self._erased = inventory, needs, erased
        store = self._store = inventory.store
        records = sorted(path for path in inventory.records if path.startswith("prompts/"))
        self._repeats = [path for path in records if path.count("/") == 2]
        prompt_sets = [path for path in records if path.count("/") == 1]
        self.prompt_sets = [path for path in prompt_sets if not needs.keeps_prompts(path)]
        kept = (store.read(path, Prompts) for path in prompt_sets if path not in self.prompt_sets)
        self._prompts = list(filter(None, kept))
        snapshots = (snapshot for path, snapshot in all_snapshots(store).items() if path not in needs.retired)
        self._examples = {text for snapshot in snapshots for text in _texts(snapshot.account.examples)}

    def repeats(self) -> Iterator[str]:
        """Yield the records of rows that repeat a prompt, which hold the rows' ids, where either side has changed."""
        asked = {prompts.digest for prompts in self._prompts}
        for path in self._repeats:
            _, prompts, chunk = path.removesuffix(".json").split("/")
            if prompts not in asked or chunk in self._erased:
                yield path

    def reports(self) -> Iterator[str]:
        """Yield the reports to delete. Only those with the fact `quotes` hold any text of a dataset."""
        for path in self._inventory.artifacts:
            if not path.startswith("reports/"):
                continue
            report = Artifact(self._store, path)
            with suppress(Damaged):  # `verify` deals with that
                manifest = report.committed()
                if manifest and "quotes" in manifest.facts and self._quotes_removed(json.loads(report.read(FINDINGS))):
                    yield path

    @cached_property
    def _erased_ids(self) -> set[str]:
        """The ids of the rows that are about to go, cut as an example cuts them."""
        return {
            row_id[:80]
            for digest in self._erased
            for row, (_, row_id) in enumerate(identities_of(self._store, digest))
            if self._is_removed(digest, row)
        }

    def _is_removed(self, digest: str, row: int) -> bool:
        return digest in self._needs.spent or row in self._needs.removed.get(digest, ())

    def _quotes_removed(self, findings: dict[str, Any]) -> bool:
        for example in _texts(findings["rows"].get("examples", {})):  # of the rows that were dropped
            if named := re.search(r", id (.*?)(?: \(.*)?$", example, re.S):
                if named[1] in self._erased_ids:
                    return True
            elif example not in self._examples and ", chunk " not in example:
                return True
        if not (answer := findings["answer"]):
            return False
        if answer["row"]:
            return self._is_removed(*answer["row"])
        turns = (row.messages[-1]["content"] for prompts in self._prompts for row in prompts.rows if row.messages)
        return not any(_is_whole_turn(turn, answer["prompt"]) for turn in turns)


def _texts(examples: dict[str, list[str]]) -> Iterator[str]:
    return (text for texts in examples.values() for text in texts)


def _is_whole_turn(turn: str, templated: str) -> bool:
    """Return whether the text stands between a template's markers, and so is not just a part of a longer prompt."""
    return turn.strip() in templated and bool(re.search(rf"[\n>\]] ?{re.escape(turn.strip())}\s*[<\[]", templated))
