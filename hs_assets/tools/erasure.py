"""Finds the records and reports that quote a row or an evaluation prompt that has been removed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from hs_assets.conversations.catalog import all_snapshots, identities_of
from hs_assets.registry.eval_prompts import Prompts
from hs_assets.store import paths
from hs_assets.store.artifacts import Artifact
from hs_assets.store.store import Damaged
from hs_assets.tools.live_set import LiveSet
from hs_assets.tools.store_listing import Inventory

FINDINGS = "findings.json"
ID_CHARACTERS = 80  # of a row's id, in an example of a dropped row


class StaleQuotes:
    """The places outside the chunks that still hold ids or text of removed rows and prompts.

    `erased` holds the digests of the chunks that this collection deletes or takes rows out of.
    """

    def __init__(self, inventory: Inventory, live: LiveSet, erased: set[str]) -> None:
        self._inventory = inventory
        self._store = inventory.store
        self._live = live
        self._erased = erased
        prompt_sets = sorted(filter(paths.prompts.matches, inventory.records))
        self.prompt_sets = [path for path in prompt_sets if not live.keeps_prompts(path)]  # those to delete
        kept = (self._store.read(path, Prompts) for path in prompt_sets if path not in self.prompt_sets)
        self._kept_prompts = list(filter(None, kept))
        snapshots = (snapshot for path, snapshot in all_snapshots(self._store).items() if path not in live.retired)
        self._kept_examples = {text for snapshot in snapshots for text in _texts(snapshot.account.examples)}

    def contamination_records(self) -> Iterator[str]:
        """Yield the records of rows that repeat a prompt, which hold row ids, if the rows or prompts have changed."""
        kept = {prompts.digest for prompts in self._kept_prompts}
        for path in sorted(filter(paths.contamination.matches, self._inventory.records)):
            _, prompts, chunk = path.removesuffix(".json").split("/")
            if prompts not in kept or chunk in self._erased:
                yield path

    def reports(self) -> Iterator[str]:
        """Yield the reports to delete. Only those with `quotes` in their manifest hold any text from a dataset."""
        for path in filter(paths.report.matches, self._inventory.artifacts):
            report = Artifact(self._store, path)
            with suppress(Damaged):  # `verify` deals with that
                manifest = report.committed()
                if manifest and "quotes" in manifest.facts and self._is_stale(json.loads(report.read(FINDINGS))):
                    yield path

    def _is_stale(self, findings: dict[str, Any]) -> bool:
        """Return whether a report quotes removed data, as an example of a dropped row or in its sample answer."""
        if any(map(self._is_stale_example, _texts(findings["rows"].get("examples", {})))):
            return True
        answer = findings["answer"]
        if not answer:
            return False
        if answer["row"]:
            return self._is_removed(*answer["row"])
        rows = (row for prompts in self._kept_prompts for row in prompts.rows if row.messages)
        return not any(_is_whole_turn(row.messages[-1]["content"], answer["prompt"]) for row in rows)

    def _is_stale_example(self, example: str) -> bool:
        if row_id := re.search(r", id (.*?)(?: \(.*)?$", example, re.S):
            return row_id[1] in self._erased_ids
        return example not in self._kept_examples and ", chunk " not in example

    @cached_property
    def _erased_ids(self) -> set[str]:
        """The ids of the rows that are about to be deleted, shortened as an example shortens them."""
        return {
            row_id[:ID_CHARACTERS]
            for digest in self._erased
            for row, (_, row_id) in enumerate(identities_of(self._store, digest))
            if self._is_removed(digest, row)
        }

    def _is_removed(self, digest: str, row: int) -> bool:
        return digest in self._live.unreferenced or row in self._live.unneeded_rows.get(digest, ())


def _texts(examples: dict[str, list[str]]) -> Iterator[str]:
    return (text for texts in examples.values() for text in texts)


def _is_whole_turn(turn: str, templated: str) -> bool:
    """Return whether the text stands between a template's markers, and so is not just part of a longer prompt."""
    return turn.strip() in templated and bool(re.search(rf"[\n>\]] ?{re.escape(turn.strip())}\s*[<\[]", templated))
