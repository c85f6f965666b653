import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from lungfish.chat import admitter, encoder
from lungfish.chat.admitter import LONG_EXTRAS
from lungfish.chat.encoder import Encoder
from lungfish.chat.vocabulary import Vocabulary
from lungfish.errors import StartupError
from lungfish.messages.admission import Count
from lungfish.messages.conversation import (
    AssistantTurn,
    Conversation,
    SystemTurn,
    TextPrompt,
    TokenPrompt,
    Tool,
    ToolCall,
    ToolTurn,
    UserTurn,
)
from lungfish.messages.refusal import TooLong
from lungfish.settings import SamplingWishes
from lungfish.tokens import count, pack, unpack
from tests.support.chat import CALLS, Model, chat_model
from tests.support.scripted import write_tokenizer


def sentencepiece():
    """A tokenizer with every habit that makes text depend on its neighbours."""
    words = ["<s>", "▁", "a", "b", "▁a", "<", "s", ">", "<s", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("<", "s"), ("<s", ">")]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", AddedToken("<|l|>", lstrip=True), AddedToken("<|r|>", rstrip=True)])
    tokenizer.add_tokens(["<table>", "\n\n"])
    return tokenizer


ORIGINAL, ENCODER = sentencepiece(), Encoder(sentencepiece())
TEXTS = st.lists(st.sampled_from(["a", "b", " ", "\n", "é", "<", "<table>", "<s>", "<|l|>", "<|r|>"])).map("".join)


@given(TEXTS)
def test_a_templates_text_is_tokenised_as_the_tokenizer_would(text):
    assert list(ENCODER.encode(text)) == ORIGINAL.encode(text, add_special_tokens=False).ids


@given(TEXTS)
def test_guarded_text_keeps_every_character_and_yields_no_control_token(text):
    tokens = ENCODER.encode("<s>" + ENCODER.guard(text))[1:]
    assert not set(tokens) & set(ENCODER.control.values())
    assert b"".join(map(Vocabulary(ORIGINAL).token_bytes, tokens)).decode() == text
    assert tokens.count(ORIGINAL.token_to_id("<table>")) == text.count("<table>")


def test_sentencepiece_habits_are_recognised():
    assert (ENCODER.leading, Vocabulary(ORIGINAL).drops_first_space) == ([0], True)
    assert Vocabulary(ORIGINAL).token_bytes(10**6) == b""


@pytest.mark.parametrize("template", CALLS)
def test_no_part_of_a_conversation_can_forge_a_control_token(template):
    model = chat_model(template)
    control = model.vocabulary.tokenizer.get_added_tokens_decoder()

    def control_tokens(text):
        call = ToolCall(id=text, name=text, arguments=json.dumps({text: text}).replace("<", "\\u003c"))
        admitted = model.admit(
            SystemTurn(text=text),
            UserTurn(text=text),
            AssistantTurn(text=text, thinking=text, calls=[call]),
            ToolTurn(call_id=text, text=text),
            tools=[Tool(name=text, description=text, parameters={"properties": {text: {"type": "string"}}})],
            template_arguments={"model_identity": text},
        )
        return [token for token in unpack(admitted.job.prompt) if token in control]

    forgery = "".join(token.content for token in control.values())
    assert control_tokens(forgery) == control_tokens("harmless")
    assert forgery in model.prompt(UserTurn(text=forgery))


def test_an_added_token_stands_for_its_own_text(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "qwen3", words=["café"])
    assert Vocabulary(tokenizer).token_bytes(tokenizer.token_to_id("café")).decode() == "café"


@pytest.fixture(scope="module")
def smollm():
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    if not isinstance(file, str):
        pytest.skip("SmolLM2 is not in the Hugging Face cache")
    return Path(file).parent


def test_a_real_models_prompt_has_the_tokens_that_transformers_gives(smollm):
    from transformers import AutoTokenizer

    reference, model = AutoTokenizer.from_pretrained(smollm), Model(smollm)
    for text in (Path(json.__file__).read_text(), "\n\n1. 漢字  2.5\t🐟 it's\r\n", " "):
        expected = reference.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        assert unpack(model.admit(UserTurn(text=text)).job.prompt) == expected["input_ids"]
        assert model.text(reference.encode(text)) == text


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(chat_model("qwen3").spec.path, tmp_path / "model")


def test_admission_and_the_reader_import_neither_mlx_nor_transformers():
    program = (
        "import sys, lungfish.actors.admission; from tests.support.chat import *; name = 'mistral_medium_3_5';"
        "assert read(chat_model(name).admit(tools=[WRITE]), CALLS[name]).calls;"
        "assert not {'mlx', 'mlx_lm', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[3])


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "config.json"])
def test_a_damaged_file_gives_one_clear_line(folder, name):
    (folder / name).write_text("{% {")
    with pytest.raises(StartupError, match=r"\ACannot read .*model again\.\Z"):
        Model(folder)


def test_a_missing_tokenizer_is_named(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        Model(folder)


def test_a_tokenizers_own_code_does_not_run_unless_trusted(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}))
    assert Model(folder).admit().job
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="--trust-remote-code"):
        Model(folder)
    assert not (folder / "ran").exists()


def test_a_model_without_a_template_completes_text_and_refuses_chat(folder):
    (folder / "chat_template.jinja").unlink()
    model = Model(folder)
    assert "no chat template" in model.admit().message
    assert unpack(model.ask(TextPrompt(text="a<|im_end|>")).job.prompt) == model.tokens("a<|im_end|>")


def test_sampling_comes_from_the_request_then_the_settings_then_the_model(folder):
    def sampling(model, **wishes):
        settled = model.ask(TextPrompt(text="x"), **wishes).job.sampling
        return settled.temperature, settled.top_p, settled.top_k

    assert sampling(Model(folder)) == (0.6, 0.95, 20)
    assert sampling(chat_model("qwen3_coder")) == (1, 1, 0)
    (folder / "generation_config.json").write_text(
        '{"temperature": 0.2, "top_p": 0.3, "top_k": -1, "eos_token_id": [7]}'
    )
    assert sampling(Model(folder)) == (0.2, 0.3, 0)
    configured = Model(folder, sampling=SamplingWishes(temperature=0.4, top_p=0.5))
    assert sampling(configured, temperature=0) == (0, 0.5, 0)
    assert configured.admit().job.stop_tokens == {7, *configured.tokens("<|im_end|>")}


@pytest.mark.parametrize(("template", "end"), [("gptoss", "<|call|>"), ("gemma4_v5", "<|tool_response>")])
def test_the_token_that_follows_a_call_ends_the_reply(template, end):
    model = chat_model(template)
    assert set(model.tokens(end)) < model.admit().job.stop_tokens


def test_ids_outside_the_vocabulary_and_empty_prompts_are_refused():
    model = chat_model("qwen3")
    assert model.ask(TokenPrompt(tokens=pack([1, model.vocabulary.size]))).field == "prompt"
    assert model.ask(TextPrompt(text="")).field == "prompt"
    for token in (-1, model.vocabulary.size):
        assert model.ask(TextPrompt(text="x"), logit_bias={5: 1, token: 1}).field == "logit_bias"


def test_max_tokens_is_clamped_to_the_context_and_a_full_context_is_refused():
    model = chat_model("qwen3")
    assert [model.ask(TextPrompt(text="abc"), context=8, max_tokens=n).job.max_tokens for n in (2, 99, None)] == [
        2,
        5,
        5,
    ]
    assert model.ask(TextPrompt(text="abc"), context=3) == TooLong(tokens=3, context=3)


@pytest.mark.parametrize(("turns", "size"), [(1, 30_000_000), (50_000, 1)])
def test_a_prompt_far_past_the_context_is_refused_without_reading_it_all(turns, size):
    refusal = chat_model("gemma4_v5").admit(*[UserTurn(text="a" * size)] * turns)
    assert refusal.tokens == turns * (size + 2)


HUGE = "<|im_end|>" * (LONG_EXTRAS // 10 + 1)
GO = UserTurn(text="Go.")
HIDING_PLACES = {
    "result": lambda: {"turns": [GO, ToolTurn(call_id="c", text=HUGE)]},
    "thought": lambda: {"turns": [GO, AssistantTurn(thinking=HUGE)]},
    "call's name": lambda: {"turns": [GO, AssistantTurn(calls=[ToolCall(id="c", name=HUGE, arguments="{}")])]},
    "arguments": lambda: {"turns": [GO, AssistantTurn(calls=[ToolCall(id="c", name="f", arguments=HUGE)])]},
    "description": lambda: {"turns": [GO], "tools": [Tool(name="f", description=HUGE)]},
    "schema": lambda: {"turns": [GO], "tools": [Tool(name="f", parameters={"properties": {HUGE: {}}})]},
    "template argument": lambda: {"turns": [GO], "template_arguments": {"a": [HUGE]}},
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_huge_text_anywhere_is_refused_and_counted_without_being_rendered(place, monkeypatch):
    model, conversation = chat_model("qwen3"), Conversation(**HIDING_PLACES[place]())
    monkeypatch.delattr(admitter, "Renderer")
    monkeypatch.setattr(admitter, "LONGEST_COUNTED", 1 << 17)
    counted = model.admitter.answer(Count(id="c", model=model.spec, prompt=conversation))
    assert [model.ask(conversation).tokens, counted.tokens] == pytest.approx([len(HUGE)] * 2, rel=0.01)


def test_long_thoughts_that_the_template_drops_do_not_count():
    answer = AssistantTurn(text="Done.", thinking="a" * 2 * admitter.LONG_TEXT)
    assert count(chat_model("qwen3").admit(GO, answer, GO).job.prompt) < 100


@given(TEXTS, st.integers(1, 8))
def test_text_is_guarded_alike_wherever_its_slices_end(text, size):
    whole = ENCODER.guard(text)
    with mock.patch.object(encoder, "_SLICE", size):
        assert ENCODER.guard(text) == whole


def test_a_count_equals_the_prompts_length():
    model, conversation = chat_model("qwen3_8"), Conversation(turns=[UserTurn(text="é<think>")], tools=[Tool(name="f")])
    counted = model.admitter.answer(Count(id="c", model=model.spec, prompt=conversation))
    assert counted.tokens == count(model.ask(conversation).job.prompt)


@pytest.mark.parametrize("word", ["<|im_end|", "|im_end|>", "|im_end|"])
def test_the_templates_own_brackets_cannot_complete_a_control_token(word):
    model = chat_model("qwen3_coder")
    [end] = model.tokens("<|im_end|>")

    def prompt(name):
        called = AssistantTurn(calls=[ToolCall(id="c", name=name, arguments=json.dumps({name: 1}))])
        tool = Tool(name="f", parameters={"type": "object", "properties": {"key": {"type": "string", name: 1}}})
        return unpack(model.admit(UserTurn(text="Go."), called, tools=[tool]).job.prompt)

    assert prompt(word).count(end) == prompt("plain").count(end)
    assert model.text(prompt(word)) == model.text(prompt("plain")).replace("plain", word)


def test_odd_numbers_in_a_generation_config_do_not_stop_a_model(tmp_path):
    write_tokenizer(tmp_path, "smollm2")
    (tmp_path / "generation_config.json").write_text('{"top_k": 20.5, "temperature": Infinity}')
    sampling = Model(tmp_path).admit().job.sampling
    assert (sampling.top_k, sampling.temperature) == (20, 1)
