"""Ollama's dialect without a server: its bodies, its writers, and what it tells of a model's files."""

import json
import math
from types import SimpleNamespace

import numpy as np
import ollama
import pytest
import trio
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from lungfish import models
from lungfish.api.errors import ApiError
from lungfish.api.ollama import listing
from lungfish.api.ollama.request import ChatBody, GenerateBody
from lungfish.api.routes import App
from lungfish.chat.abilities import read_abilities
from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Ended, Text
from lungfish.front.front import Front
from lungfish.front.stream import Timing, TokenUsage
from lungfish.messages.admission import Abilities
from lungfish.messages.conversation import InfillPrompt, TextPrompt, Thinking
from lungfish.models.facts import facts_of
from lungfish.settings import ModelSpec, SamplingWishes, Settings
from tests.support.models import tiny_model, write_tokenizer

HI = [{"role": "user", "content": "Hi"}]


def chat(**fields):
    return ChatBody.parse({"messages": HI} | fields).request()


def generate(**fields):
    return GenerateBody.parse({"prompt": "Hi"} | fields).request()


def writer_of(body):
    return body.writer(SimpleNamespace(id="1", model="m", usage=TokenUsage(9, 0, 1), timing=Timing(1, 0.5, 0)))


def test_options_become_sampling_and_their_negative_values_turn_them_off():
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "presence_penalty": 1}
    asked = chat(options=sampling | {"repeat_penalty": 1.1, "seed": 0, "num_predict": 7.0, "stop": "x", "mirostat": 2})
    assert asked.sampling == SamplingWishes(repetition_penalty=1.1, **sampling)
    assert (asked.seed, asked.max_tokens, asked.stop_strings) == (0, 7, ("x",))
    asked = chat(options={"top_k": -1, "seed": -1, "num_predict": -2, "temperature": None})
    assert (asked.sampling, asked.seed, asked.max_tokens) == (SamplingWishes(top_k=0), None, None)


def test_think_and_format_have_two_forms_each():
    wishes = [chat(think=think).prompt.thinking for think in (None, True, False, "high")]
    assert wishes == [Thinking(), Thinking(enabled=True), Thinking(enabled=False), Thinking(effort="high")]
    schemas = [chat(format=format).prompt.output_schema for format in ("", "json", {"type": "array"})]
    assert schemas == [None, {"type": "object"}, {"type": "array"}]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(0, 0), ("0", 0), ("0s", 0), (1.5, 1.5), ("300", 300), ("1h30m", 5400), ("250ms", 0.25), (".5m", 30)]
    + [(forever, math.inf) for forever in (-1, "-1", "-1m", 10**300)],
)
def test_keep_alive_is_seconds_or_a_duration(value, seconds):
    assert chat(keep_alive=value).keep_alive == seconds


@pytest.mark.parametrize(
    ("ask", "fields", "param"),
    [
        *((chat, {"keep_alive": value}, "keep_alive") for value in ("soon", "5 m", "1d", True, [1], "1" * 99 + "x")),
        (chat, {"format": "yaml"}, "format"),
        (chat, {"think": "hard"}, "think"),
        (chat, {"stream": "no"}, "stream"),
        (chat, {"options": {"repeat_penalty": "high"}}, "options.repeat_penalty"),
        (chat, {"messages": [{"role": "robot"}]}, "messages.0.role"),
        (generate, {"context": [128006, 882]}, "context"),
        (generate, {"context": [-1]}, "context"),
        (generate, {"template": "[INST] {{ .Prompt }} [/INST]"}, "template"),
        (generate, {"raw": True, "system": "Be brief."}, "system"),
        (generate, {"raw": True, "images": ["AAAA"]}, "images"),
        (generate, {"suffix": "}", "format": "json"}, "format"),
    ],
)
def test_a_bad_field_is_named(ask, fields, param):
    with pytest.raises(ApiError) as caught:
        ask(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_editors_get_a_prompt_without_the_chat_template():
    assert generate(template="{{ .Prompt }}").prompt == generate(raw=True, suffix="z").prompt == TextPrompt(text="Hi")
    assert generate(prompt="", suffix="z").prompt == InfillPrompt(prefix="", suffix="z")


@pytest.mark.parametrize(
    ("results", "answered"),
    [
        ([{}, {}, {}, {}], [0, 1, 2, None]),
        ([{"tool_name": "list"}, {"name": "read"}, {"tool_name": "read"}], [1, 0, 2]),
        ([{"tool_call_id": "c", "tool_name": "read"}, {"tool_name": "read"}, {"tool_call_id": "?"}], [2, 0, 1]),
    ],
)
def test_a_result_finds_its_call_by_id_then_by_name_then_by_order(results, answered):
    named = zip("abc", ("read", "list", "read"), strict=True)
    calls = [{"id": id, "function": {"name": name, "arguments": {}}} for id, name in named]
    messages = [{"role": "Assistant", "tool_calls": calls}, *({"role": "tool"} | result for result in results)]
    answer, *turns = chat(messages=messages).prompt.turns
    places = {call.id: place for place, call in enumerate(answer.calls)}
    assert [places.get(turn.call_id) for turn in turns] == answered


def test_a_union_of_types_from_the_python_client_becomes_a_schema():
    def find(key: int | str): ...

    tool = ollama._utils.convert_function_to_tool(find).model_dump(exclude_none=True)
    assert chat(tools=[tool]).prompt.tools[0].parameters["properties"]["key"]["type"] == ["integer", "string"]


def test_a_last_assistant_message_is_continued():
    assert chat(messages=[*HI, {"role": "assistant", "content": "Well"}]).prompt.continue_last_turn


def test_a_context_keeps_any_text():
    context = []
    for text in ("", 'é"\u2028🐟', "ab"):
        writer = writer_of(GenerateBody.parse({"prompt": f"Q{text}", "context": context}))
        context = list(writer.feed([Text(text), Ended("end_turn")]))[-1]["context"]
    texts = [turn.text for turn in generate(context=context).prompt.turns]
    assert texts == ["Q", "", 'Qé"\u2028🐟', 'é"\u2028🐟', "Qab", "ab", "Hi"]


def test_only_whole_calls_are_calls_and_a_stream_adds_up_to_the_whole_answer():
    events = [CallStarted("read"), CallArguments('{"path": "a"'), CallEnded(complete=False)]
    events += [CallStarted("scale"), CallArguments('{"by": 1e999}'), CallEnded(complete=True), Ended("length")]
    writer = writer_of(ChatBody.parse({"messages": HI}))
    text, call, last = map(json.loads, writer.encode(writer.feed(events)).splitlines())
    assert text["message"] == {"role": "assistant", "content": '[Incomplete call to read: {"path": "a"]'}
    [function] = (it["function"] for it in call["message"]["tool_calls"])
    assert (function["index"], function["name"], math.isfinite(function["arguments"]["by"])) == (0, "scale", True)
    assert writer.whole()["message"] == call["message"] | text["message"]
    durations = [last[f"{name}_duration"] for name in ("total", "load", "prompt_eval", "eval")]
    assert durations == [1_500_000_000, 10**9, 500_000_000, 1]


def test_beyond_loopback_and_without_a_key_a_page_needs_to_be_allowed(tmp_path):
    settings = Settings(model=ModelSpec(name="m", path=tmp_path), home=tmp_path, allow_origin=("app://notes",))

    async def statuses():
        client = App(Front(settings), loopback=False).test_client()
        origins = ({}, {"origin": "app://notes"}, {"origin": "https://example.com"})
        return [(await client.post("/api/generate", json={"keep_alive": 0}, headers=it)).status_code for it in origins]

    assert trio.run(statuses) == [200, 200, 403]


def test_a_name_may_have_the_tag_or_be_configured_with_it(tmp_path):
    tables = {"plain": "", "other": "aliases = ['llama3.2:latest']"}
    text = "".join(f"[models.{name}]\npath = '{tiny_model()}'\n{more}\n" for name, more in tables.items())
    (tmp_path / "models.toml").write_text(text)
    settings = Settings(model=ModelSpec(name="default", path=tmp_path), home=tmp_path)
    names = ("plain:latest", "llama3.2:latest", "plain:7b")
    assert [models.lookup(name, settings).name for name in names] == ["plain", "other", "default"]


def test_a_model_that_is_not_loaded_shows_the_context_that_memory_would_leave(tmp_path):
    def shown(budget):
        spec = ModelSpec(name="m", path=tmp_path)
        settings = Settings(model=spec, home=tmp_path, memory_budget=budget)
        return listing.shown(spec, settings, Abilities(), None)["model_info"]["llama.context_length"]

    config = json.loads((tiny_model() / "config.json").read_text()) | {"max_position_embeddings": 2**30}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert 0 < shown(2**30) < shown(2**31) < 2**30


def test_packed_weights_count_as_their_parameters_and_damage_hides_no_model(tmp_path):
    quantisation = {"bits": 4, "group_size": 64, "wide": {"bits": 8, "group_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization": quantisation}))
    tensors = {f"{layer}.weight": np.zeros((2, 16), np.uint32) for layer in ("narrow", "wide")}
    save_file(tensors | {"wide.scales": np.zeros(2), "norm.weight": np.zeros(5)}, tmp_path / "model.safetensors")
    spec = ModelSpec(name="m", path=tmp_path)
    assert (facts_of(spec).parameters, facts_of(spec).precision) == (2 * 128 + 2 * 64 + 5, "Q4")
    (tmp_path / "model.safetensors").write_bytes(b"damaged")
    listed = ollama.ListResponse(**listing.tags(Settings(model=spec, home=tmp_path))).models[0]
    assert (listed.model, listed.details.family) == ("m:latest", "unknown")


def test_a_model_can_insert_if_it_has_the_tokens(tmp_path):
    spec = ModelSpec(name="m", path=tmp_path)
    write_tokenizer(tmp_path)
    assert not read_abilities(spec).fills
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert read_abilities(spec).fills


def test_a_template_of_the_users_is_the_one_that_is_shown(tmp_path):
    (file := tmp_path / "own.jinja").write_text(source := "{% for it in messages %}{{ it.content }}{% endfor %}<think>")
    abilities = read_abilities(ModelSpec(name="m", path=tiny_model(), chat_template=file))
    assert (abilities.template, abilities.thinks) == (source, True)
