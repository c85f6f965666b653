"""A rank that hangs leaves the others waiting inside MLX, so only the supervisor can end it."""

import signal

from tests.support.models import tiny_model
from tests.support.server import Server
from tests.support.streams import stream

BODY = {"prompt": "abc", "max_tokens": 6, "temperature": 0}


def test_a_hung_rank_restarts_the_group_and_the_text_is_unchanged(tmp_path):
    with Server(tiny_model(), "--shards", 2, home=tmp_path) as server:
        undisturbed = stream(server, BODY)
        server.signal("runner", signal.SIGSTOP, nth=1)
        assert stream(server, BODY) == undisturbed
        assert [server.actor("runner", nth)["restarts"] for nth in (0, 1)] == [1, 1]
