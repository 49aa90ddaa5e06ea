import os
from contextlib import closing

import pytest

from hs_assets.engines.generation import GenerationRequest, generate
from hs_assets.engines.replicas import ReplicatedEngine
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.echo_engine import FATAL, REFUSED, EchoEngine, fail_to_load


def requests_for(tokens):
    return [GenerationRequest([token], 1, []) for token in tokens]


def test_each_request_gets_its_own_reply_from_one_of_the_processes_which_all_end():
    with closing(ReplicatedEngine(EchoEngine, 2)) as engine:
        assert engine.concurrency == 6
        replies = list(generate(engine, requests_for(range(50)), engine.concurrency))
    assert sorted((key, reply.token_ids[0]) for key, reply in replies) == [(number, number) for number in range(50)]
    processes = {reply.token_ids[1] for _, reply in replies}
    assert len(processes - {os.getpid()}) == 2
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize(("token", "message"), [(REFUSED, "That prompt is refused"), (FATAL, "Run again to resume")])
def test_a_replica_that_fails_stops_the_work_with_its_cause(token, message):
    with closing(ReplicatedEngine(EchoEngine, 2)) as engine, pytest.raises(UserError, match=message):
        list(generate(engine, requests_for([1, 2, token, 4]), engine.concurrency))


def test_a_replica_that_cannot_load_gives_its_cause():
    with pytest.raises(UserError, match="There is no room"):
        ReplicatedEngine(fail_to_load, 2)
