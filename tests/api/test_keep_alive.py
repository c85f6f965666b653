"""A connection is either fit for the next request or says that it is closing."""

import http.client
import json

import pytest

from tests.support.http import CHAT, body_for
from tests.support.models import tiny_model
from tests.support.server import PATIENCE, Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tiny_model(), home=tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def connection(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)
    yield connection
    connection.close()


@pytest.mark.parametrize(("route", "length", "status"), [("/v2", 2, 404), ("/health", 2, 405), (CHAT, 2**30, 413)])
def test_an_answer_that_comes_before_the_body_announces_the_close(connection, route, length, status):
    connection.request("POST", route, headers={"content-length": length})
    response = connection.getresponse()
    assert (response.status, response.will_close) == (status, True)


def test_one_connection_outlasts_a_head_an_error_and_a_stream(connection):
    requests = [
        ("HEAD", "/api/hello", None, 200),
        ("POST", CHAT, "{", 400),
        ("POST", CHAT, json.dumps(body_for(CHAT, stream=True)), 200),
        ("GET", "/health", None, 200),
    ]
    for method, route, body, status in requests * 10:
        connection.request(method, route, body)
        response = connection.getresponse()
        response.read()
        assert (response.status, response.will_close) == (status, False)
