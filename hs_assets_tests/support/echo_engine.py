"""A generation engine for a replica's process. It imports little, so that the process starts quickly."""

import os

from hs_assets.engines.generation import Reply
from hs_assets.utils.errors import UserError

REFUSED, FATAL = -1, -2


class EchoEngine:
    """Answers one request in each step, with its prompt and the id of the process."""

    concurrency = 3

    def __init__(self):
        self._waiting = []

    def submit(self, key, request):
        if request.prompt_ids == [REFUSED]:
            raise UserError("That prompt is refused.")
        if request.prompt_ids == [FATAL]:
            os._exit(1)
        self._waiting.append((key, Reply(cut=False, token_ids=[*request.prompt_ids, os.getpid()])))

    def collect(self):
        return [self._waiting.pop()]


def fail_to_load():
    raise UserError("There is no room.")
