"""Write rows to a file, and read a path as a recipe would."""

import json

from hs_assets.conversations.conversation import DropStats
from hs_assets.conversations.source import Source
from hs_assets.recipe.data import DatasetSettings


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def source(path, **settings):
    return Source("d", DatasetSettings(path=str(path), **settings), str(path))


def read(path, **settings):
    account = DropStats()
    return list(source(path, **settings).conversations(account)), account


def ids(path, **settings):
    return [row.id for row in read(path, **settings)[0]]


def lines(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def jsonl(folder, rows, name="rows.jsonl"):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(lines(rows))
    return file
