"""A rank that hangs leaves the others waiting inside MLX, so only the supervisor can end it."""

import os
import signal

from tests.support.models import tiny_model
from tests.support.server import Server
from tests.support.streams import decoding, in_background, runner_held, stream

BODY = {"prompt": "abc", "max_tokens": 60, "temperature": 0}


def test_a_hung_rank_restarts_the_group_and_the_text_is_unchanged(tmp_path):
    with Server(tiny_model(), "--shards", 2, home=tmp_path) as server:
        undisturbed = stream(server, BODY)
        [future] = in_background(server, [BODY])
        with runner_held(server, decoding(1)):
            os.kill(server.actor("runner", 0)["pid"], signal.SIGCONT)
        assert future.result() == undisturbed
        assert [death["cause"] for death in server.logged("actor died")] == ["its heartbeats stopped"]
        assert [server.actor("runner", nth)["restarts"] for nth in (0, 1)] == [1, 1]
