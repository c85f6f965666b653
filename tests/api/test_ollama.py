"""Ollama's API on a real server, through its official client and as curl and editors call it."""

import json
from datetime import UTC, datetime, timedelta

import jsonschema
import ollama
import pytest
from pytest import approx  # noqa: PT013

from tests.support.chat import ARGUMENTS, CALLS, THOUGHT, THOUGHTS, WRITE
from tests.support.pooling import LENGTH, encoder, encoder_vector, unit
from tests.support.scripted import scripted_model
from tests.support.server import PATIENCE, Server, wait_until

pytest.importorskip("mlx_vlm")

from tests.support.vision import file_of, picture

TOOLS = [{"type": "function", "function": WRITE.model_dump(include={"name", "description", "parameters"})}]
HELLO = [{"role": "user", "content": "Greetings"}]
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "M"]}},
    "required": ["size"],
    "additionalProperties": False,
}
CONTEXT = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    encoder(folder / "finder")
    encoder(folder / "ranker", scores=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    cues = {"Greetings": "Hello there.", "Saved": "All done."}
    talker = scripted_model(THOUGHTS["qwen3"] + CALLS["qwen3"], cues=cues, on_image="A fish!")
    (home := folder / "home").mkdir()
    paths = {"talker": talker, "finder": folder / "finder", "ranker": folder / "ranker"}
    (home / "models.toml").write_text("".join(f"[models.{name}]\npath = '{path}'\n" for name, path in paths.items()))
    flags = ("--context", CONTEXT, "--drain-timeout", 0)
    with Server("talker", *flags, home=home, env={"HF_HOME": str(home / "hf")}, gated=True) as it:
        yield it


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url, headers={"authorization": "Bearer none"}, timeout=PATIENCE, trust_env=False) as it:
        yield it


def loaded(client):
    return {model.model: model for model in client.ps().models}


def refusal(call, *arguments, **options):
    with pytest.raises(ollama.ResponseError) as caught:
        call(*arguments, **options)
    return caught.value.status_code, caught.value.error


def test_models_are_listed_and_shown_without_being_loaded(client, folder):
    talker, finder = client.list().models
    assert (talker.model, finder.model) == ("talker:latest", "finder:latest")
    assert finder.size == (folder / "finder" / "model.safetensors").stat().st_size
    assert (talker.details.families, finder.details.families) == (["idefics3", "clip"], ["bert"])
    assert talker.digest != finder.digest
    shown = client.show(talker.model)
    assert shown.capabilities == ["completion", "tools", "thinking", "vision"]
    assert "<tool_call>" in shown.template
    shown = client.show(finder.model)
    assert (shown.capabilities, shown.modelinfo["bert.context_length"]) == (["embedding"], LENGTH)
    assert list(loaded(client)) == ["talker:latest"]


def test_copilot_and_enchanted_find_what_they_read(server):
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    assert server.http.head("/").status_code == 200
    listed = server.http.get("/api/tags").json()["models"][0]
    assert {"parent_model", "format"} <= listed["details"].keys()
    shown = server.http.post("/api/show", json={"name": listed["name"]}).json()
    assert all(isinstance(shown[field], str) for field in ("license", "template", "modelfile", "parameters"))
    info = shown["model_info"]
    assert (info["general.basename"], info[f"{info['general.architecture']}.context_length"]) == ("talker", CONTEXT)
    assert server.http.post("/api/show", json={"model": "", "name": "finder"}).json()["capabilities"] == ["embedding"]
    assert server.http.get("/v1/models/finder:latest").json()["id"] == "finder"


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_has_its_thought_its_call_and_its_answer(client, stream):
    def chat(messages):
        answer = client.chat("talker:latest", messages, tools=TOOLS, stream=stream)
        return list(answer) if stream else [answer]

    messages = [{"role": "user", "content": "Write it."}]
    *pieces, last = frames = chat(messages)
    assert "".join(it.message.thinking or "" for it in frames) == THOUGHT
    assert not any(it.message.content for it in frames)
    [call] = [call for it in frames for call in it.message.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("write", ARGUMENTS)
    assert (last.model, last.done, last.done_reason) == ("talker:latest", True, "stop")
    assert not any(it.done for it in pieces)
    assert all(
        1 < it < last.total_duration for it in (last.load_duration, last.prompt_eval_duration, last.eval_duration)
    )

    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_name": "write", "content": "Saved"},
    ]
    assert "".join(it.message.content for it in chat(messages)) == "All done."


def test_a_conversation_is_the_same_prompt_as_in_chat_completions(server, client):
    def counts(think):
        answer = client.chat("talker", HELLO, think=think)
        return answer.prompt_eval_count, answer.eval_count

    body = {"messages": HELLO, "enable_thinking": False}
    usage = server.http.post("/v1/chat/completions", json=body).json()["usage"]
    assert counts(think=False) == (usage["prompt_tokens"], usage["completion_tokens"]) != counts(think=True)


def test_options_end_a_reply(client):
    cut = client.chat("talker", HELLO, options={"num_predict": 1, "num_ctx": 8}, logprobs=True, top_logprobs=2)
    assert (cut.message.content, cut.done_reason) == ("Hel", "length")
    assert [(it.token, len(it.top_logprobs)) for it in cut.logprobs] == [("Hel", 2)]
    stopped = client.chat("talker", HELLO, options={"stop": [" the"], "num_predict": -1})
    assert (stopped.message.content, stopped.done_reason) == ("Hello", "stop")


def test_a_format_holds_with_and_without_the_template(client):
    jsonschema.validate(json.loads(client.chat("talker", HELLO, format=SCHEMA, think=False).message.content), SCHEMA)
    jsonschema.validate(json.loads(client.generate("talker", "Greetings", format=SCHEMA, raw=True).response), SCHEMA)
    status, message = refusal(client.generate, "talker", "Hi", format={"type": "nothing"}, raw=True)
    assert (status, message.partition(":")[0]) == (400, "format")


def test_an_image_reaches_the_model_on_both_routes(client):
    images = [file_of(picture())]
    assert client.chat("talker", [HELLO[0] | {"images": images}]).message.content == "A fish!"
    assert client.generate("talker", "Greetings", images=images).response == "A fish!"


def test_generate_goes_on_from_its_context_and_raw_has_no_template(client):
    first = client.generate("talker", "Greetings", system="Be brief.")
    second = client.generate("talker", "And?", context=first.context)
    history = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": first.response}]
    same = client.chat("talker", [*history, {"role": "user", "content": "And?"}])
    assert (second.response, second.prompt_eval_count) == ("Hello there.", same.prompt_eval_count)
    raw = client.generate("talker", "Greetings", raw=True)
    assert (raw.response, raw.prompt_eval_count, raw.context) == ("Hello there.", 1, None)
    assert "no fill-in-the-middle tokens" in refusal(client.generate, "talker", "def ", suffix="pass")[1]


def test_an_empty_request_loads_and_keep_alive_says_for_how_long(server, client):
    answer = server.http.post("/api/chat", json={"model": "talker", "keep_alive": "2h"}).json()
    assert (answer["done_reason"], answer["message"]["content"]) == ("load", "")
    soon = datetime.now(UTC) + timedelta(hours=3)
    wait_until(lambda: soon - timedelta(hours=2) < loaded(client)["talker:latest"].expires_at < soon)
    assert client.generate("talker", keep_alive=-1).done_reason == "load"
    wait_until(lambda: loaded(client)["talker:latest"].expires_at > soon)
    assert refusal(client.generate, "stranger", keep_alive=0)[0] == 404
    assert loaded(client)["talker:latest"].context_length == CONTEXT


def test_texts_are_embedded_until_their_model_is_unloaded(client, folder):
    assert client.embed("finder", "").embeddings == []
    wait_until(lambda: "finder:latest" in loaded(client))
    texts = ["a lungfish", "breathes air"]
    answer = client.embed("finder:latest", texts)
    vectors = [encoder_vector(folder / "finder", text) for text in texts]
    assert answer.embeddings == [approx(unit(vector), abs=1e-4) for vector in vectors]
    assert client.embeddings("finder", texts[0]).embedding == approx(vectors[0], abs=1e-4)
    assert client.embed("finder", texts[0], dimensions=4).embeddings == [approx(unit(vectors[0][:4]), abs=1e-4)]
    assert client.embed("finder", "fish " * 999).prompt_eval_count == LENGTH
    assert refusal(client.embed, "finder", "fish " * 999, truncate=False)[0] == 400
    assert "is a chat model" in refusal(client.embed, "talker", "fish")[1]

    assert client.generate("finder", keep_alive=0).done_reason == "unload"
    wait_until(lambda: list(loaded(client)) == ["talker:latest"])


def test_a_request_cannot_change_the_models(client):
    refusals = {
        "lungfish pull": refusal(lambda: list(client.pull("other", stream=True))),
        "lungfish rm": refusal(client.delete, "finder"),
        "models.toml": refusal(client.create, "other", from_="talker"),
        "aliases": refusal(client.copy, "talker", "other"),
    }
    for advice, (status, message) in refusals.items():
        assert (status, advice in message) == (400, True)


def test_curl_needs_no_content_type_and_a_foreign_page_cannot_post(server):
    form = {"content": json.dumps({"model": "llama3.2", "prompt": "Greetings"})}
    headers = {"content-type": "application/x-www-form-urlencoded"}
    answer = server.http.post("/api/generate", headers=headers, **form)
    assert answer.headers["content-type"] == "application/x-ndjson"
    frames = [json.loads(line) for line in answer.text.splitlines()]
    assert "".join(frame["response"] for frame in frames) == "Hello there."
    assert {frame["model"] for frame in frames} == {"talker"}
    for origin in ("https://example.com", "null"):
        refused = server.http.post("/api/generate", headers=headers | {"origin": origin}, **form)
        assert refused.status_code == 403
        assert refused.json()["error"].startswith("The Origin")


def test_an_error_ends_the_stream(server, client):
    """The last, since it stops the server."""
    with server.gate(reply=1):
        frames = client.chat("talker", HELLO, stream=True)
        assert next(frames).message.content == "Hel"
        server.process.terminate()
        assert "shutting down" in refusal(list, frames)[1]
