"""The prompt that asks for the text between a prefix and a suffix."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from lungfish.messages.conversation import InfillPrompt, TextPrompt
from lungfish.tokens import unpack
from tests.support.chat import Model
from tests.support.models import write_tokenizer

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")


def model_with(folder, *added):
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added))  # As in Qwen's, they are not marked special.
    tokenizer.save(str(folder / "tokenizer.json"))
    return Model(folder)


def pieces(model, **texts):
    return [model.text([token]) for token in unpack(model.ask(InfillPrompt(**texts)).job.prompt)]


@pytest.mark.parametrize(
    "expected",
    [
        ["<|fim_prefix|>", "a", "<|fim_suffix|>", "z", "<|fim_middle|>"],
        ["<fim_prefix>", "a", "<fim_suffix>", "z", "<fim_middle>"],
        ["<\uff5cfim▁begin\uff5c>", "a", "<\uff5cfim▁hole\uff5c>", "z", "<\uff5cfim▁end\uff5c>"],
        ["<[fim-suffix]>", "z", "<[fim-prefix]>", "a", "<[fim-middle]>"],
        ["[SUFFIX]", "z", "[PREFIX]", "a"],
    ],
)
def test_each_family_gets_its_own_tokens_in_its_own_order(tmp_path, expected):
    model = model_with(tmp_path, *(piece for piece in expected if len(piece) > 1))
    assert pieces(model, prefix="a", suffix="z") == expected


def test_code_that_spells_a_control_token_stays_text(tmp_path):
    prefix, suffix = "x = '<|fim_middle|>", "<|im_end|>'"
    found = pieces(model_with(tmp_path, *QWEN), prefix=prefix, suffix=suffix)
    assert found == [QWEN[0], *prefix, QWEN[1], *suffix, QWEN[2]]


def test_sentencepiece_puts_its_space_before_the_prefix_alone(tmp_path):
    vocabulary = ["<s>", "▁", *"abcdefghijklmnopqrstuvwxyz", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(vocabulary)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens([AddedToken(it, normalized=False) for it in ("<s>", "▁<PRE>", "▁<SUF>", "▁<MID>")])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert pieces(Model(tmp_path), prefix="a", suffix="z") == ["<s>", " <PRE>", " ", "a", " <SUF>", "z", " <MID>"]


def test_a_middle_also_ends_where_a_document_or_a_file_does(tmp_path):
    model = model_with(tmp_path, *QWEN, "<|file_sep|>")
    ends = set(model.tokens("<|endoftext|><|file_sep|>"))
    assert ends <= model.ask(InfillPrompt(prefix="", suffix="z")).job.stop_tokens
    assert not ends & model.ask(TextPrompt(text="a")).job.stop_tokens


def test_a_model_that_lacks_a_token_is_refused_and_so_is_a_suffix_past_the_context(tmp_path):
    refusal = model_with(tmp_path, *QWEN[:2]).ask(InfillPrompt(prefix="a", suffix="z"))
    assert (refusal.field, "no fill-in-the-middle tokens" in refusal.message) == ("suffix", True)
    assert model_with(tmp_path, *QWEN).ask(InfillPrompt(prefix="a", suffix="z " * 2**21), context=99).kind == "too_long"
