"""`/v1/embeddings` and `/v1/rerank` on a real server, beside chat, and through deaths."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import openai
import psutil
import pytest
from pytest import approx  # noqa: PT013

from tests.support.models import tiny_model
from tests.support.pooling import (
    LENGTH,
    decoder_embedder,
    decoder_states,
    embedding_files,
    encoder,
    encoder_logit,
    encoder_vector,
    modules,
    passages,
    sigmoid,
    unit,
)
from tests.support.server import Server

pytest.importorskip("mlx_vlm")

MANY = passages(600)  # Four jobs.
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    encoder(folder / "finder")
    encoder(folder / "ranker", scores=True)
    encoder(folder / "dense", files={"modules.json": modules("Pooling", "Dense")})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    (home := folder / "home").mkdir()
    tables = (f"[models.{name}]\npath = '{folder / name}'\n" for name in ("finder", "ranker", "dense"))
    (home / "models.toml").write_text(f"[models.talker]\npath = '{tiny_model()}'\n{''.join(tables)}")
    flags = ("--max-running-requests", 4, "--max-queued-requests", 2)
    with Server("talker", *flags, home=home, env={"HF_HOME": str(home / "hf")}, gated=True) as it:
        yield it


def embed(server, texts, model="finder", **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        return client.embeddings.create(model=model, input=texts, **options)


def vectors(answer):
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data])


def runner_of(server, model):
    return next(psutil.Process(it["pid"]) for it in server.status()["actors"] if it["model"] == model)


def held_at(server, computed):
    """Waits until two of a request's jobs, and no more, have reached the gate."""
    return server.wait_for(
        lambda it: [job["computed_tokens"] >= computed for job in it.get("requests", ())] == [True] * 2
    )


def test_the_sdk_gets_each_text_s_vector_in_either_encoding(server, folder):
    texts = passages(70)
    expected = np.array([encoder_vector(folder / "finder", text) for text in texts])
    for options in ({}, {"encoding_format": "float"}):
        answer = embed(server, texts, **options)
        assert vectors(answer) == approx(expected, abs=1e-4)
    assert (answer.model, answer.usage.prompt_tokens) == ("finder", sum(len(text) + 2 for text in texts))
    assert vectors(embed(server, texts[0], dimensions=16))[0] == approx(unit(expected[0, :16]), abs=1e-4)
    assert 'lungfish_inputs_total{model="finder"}' in server.http.get("/metrics").text
    listed = {it["id"]: (it["task"], it["max_input_tokens"]) for it in server.http.get("/v1/models").json()["data"]}
    assert (listed["finder"], listed["talker"][0], listed["ranker"][0]) == (("embedding", LENGTH), "chat", "reranking")


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(server, folder, route):
    documents = passages(9, longest=60)
    scores = [sigmoid(encoder_logit(folder / "ranker", "which", it)) for it in documents]
    body = {
        "query": "which",
        "documents": [{"text": documents[0]}, *documents[1:]],
        "top_n": 4,
        "return_documents": True,
    }
    assert server.http.post(route, json=body).json()["results"] == [
        {"index": index, "relevance_score": approx(scores[index], abs=1e-4), "document": {"text": documents[index]}}
        for index in np.argsort(scores)[::-1][:4]
    ]


@pytest.mark.parametrize(
    ("route", "body", "param", "said"),
    [
        ("embeddings", {"input": ["a", "b" * LENGTH]}, "input.1", f"{LENGTH + 2} tokens"),
        ("embeddings", {"input": [9906, 1917]}, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[72, 105]]}, "input", "token ids"),
        ("embeddings", {"input": []}, "input", "empty"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "the most is 2048"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions", "1"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ("embeddings", {"input": "a", "model": "talker"}, "model", "is a chat model"),
        ("embeddings", {"input": "a", "model": "dense"}, "model", "Dense module"),
        ("rerank", {"query": "a", "documents": ["b"]}, "model", "is an embedding model"),
        ("rerank", {"query": "a", "documents": ["b", "c" * 200], "model": "ranker"}, "documents.1", "truncate"),
        ("rerank", {"query": "a" * 200, "documents": ["b"], "model": "ranker"}, "query", "204 tokens"),
        ("rerank", {"documents": ["b"]}, "query", "required"),
        ("chat/completions", CHAT, "model", "is an embedding model"),
        ("messages/count_tokens", CHAT, "model", "is an embedding model"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(server, route, body, param, said):
    answer = server.http.post(f"/v1/{route}", json={"model": "finder"} | body)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)
    assert said in answer.json()["error"]["message"]


def test_a_large_request_holds_up_neither_a_query_nor_a_chat_and_ends_with_its_client(server):
    with server.gate(computed=1000), closing(HTTPConnection(server.url.removeprefix("http://"))) as leaving:
        leaving.request("POST", "/v1/embeddings", json.dumps({"model": "finder", "input": MANY}))
        assert held_at(server, 1000)["memory"]["live"] > 0
        assert len(embed(server, "a query").data) == 1
        assert server.http.post("/v1/chat/completions", json=CHAT).json()["usage"]["completion_tokens"] == 8
        leaving.close()
        server.wait_for(lambda it: not it["requests"] and not it["memory"]["live"])


def test_a_burst_of_requests_fills_neither_the_slots_nor_the_queue(server):
    def admitted():
        return float(re.search(r'inputs_total{model="finder"} (.*)', server.http.get("/metrics").text)[1])

    embed(server, "loaded")
    before, texts = admitted(), ["a" * 90] * 80
    with ThreadPoolExecutor(10) as pool:
        with server.gate(computed=100):
            answers = [pool.submit(embed, server, texts) for _ in range(10)]
            server.wait_for(lambda it: len(it["requests"]) >= 3 and admitted() == before + 800)
            assert server.http.post("/v1/chat/completions", json=CHAT).status_code == 200
        assert [len(answer.result().data) for answer in answers] == [80] * 10


def test_killed_runners_and_schedulers_lose_no_request(server):
    expected = vectors(embed(server, MANY))
    with ThreadPoolExecutor() as pool:
        with server.gate(computed=1000):
            answer = pool.submit(embed, server, MANY)
            held_at(server, 1000)
            runner_of(server, "finder").kill()
            server.wait_for(lambda it: it["counters"]["resumed_streams"] == 2)
            held_at(server, 1000)
            pid = server.signal("scheduler")
            server.wait_for(lambda it: server.actor("scheduler")["pid"] not in (None, pid))
        assert vectors(answer.result()) == approx(expected, abs=1e-5)


def test_an_embedder_can_be_the_default_and_never_mixes_two_sets_of_weights(tmp_path):
    model, home = encoder(tmp_path / "model", files=embedding_files(length=128)), tmp_path / "home"
    flags = ("--max-running-requests", 1, "--max-queued-requests", 0)
    with Server(model, *flags, home=home, gated=True) as server, ThreadPoolExecutor() as pool:
        assert "/v1/embeddings" in server.output
        texts = ["a" * 126] * 64 + ["b" * 100] * 60  # A job of 8,192 tokens, and one of 6,120.
        with server.gate(computed=7000):
            answer = pool.submit(embed, server, texts, model=str(model))
            server.wait_for(lambda it: it["queued"] and it["requests"][0]["computed_tokens"] >= 7000)
            assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["error"]["code"] == "queue_full"
            model.rename(tmp_path / "old")
            decoder_embedder(model)
            server.signal("runner")
        expected = [unit(decoder_states(tiny_model("qwen3"), text)[-1]) for text in (texts[0], texts[-1])]
        assert vectors(answer.result())[[0, -1]] == approx(np.array(expected), abs=1e-3)
