"""Tokens are decoded by what the vocabulary is, and a tokenizer that garbles text is refused."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from lungfish.chat.vocabulary import Vocabulary
from lungfish.engine.spellings import SpellingSource
from lungfish.errors import StartupError
from lungfish.settings import ModelSpec

TEXT = "Good morning,\n\tĠ é 漢 🐟"
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
LETTERS = list("dgimnor")
DECODERS = {
    "byte-level": decoders.ByteLevel(),
    "sentencepiece": decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    ),
    "metaspace": decoders.Metaspace(),
    "none": None,
}


def numbered(pieces):
    return {piece: token for token, piece in enumerate(pieces)}


def assembled(model, **parts):
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def byte_level(**parts):
    model = models.BPE(numbered([*ALPHABET, "Ġm"]), [("Ġ", "m")])
    return assembled(model, **{"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False)} | parts)


def sentencepiece(**parts):
    """As a multilingual one does, it has every character that a byte-level vocabulary has."""
    pieces = [*ALPHABET, "▁", "▁m", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE(numbered(pieces), [("▁", "m")], byte_fallback=True)
    return assembled(model, **{"pre_tokenizer": pre_tokenizers.Metaspace()} | parts)


def saved(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return ModelSpec(name="m", path=folder)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(("kind", "lead"), [(byte_level, ""), (sentencepiece, " ")])
def test_text_comes_back_whichever_decoder_the_file_names(kind, lead, decoder, tmp_path):
    tokenizer = kind(decoder=DECODERS[decoder])
    vocabulary = Vocabulary.load(saved(tokenizer, tmp_path))
    assert b"".join(map(vocabulary.token_bytes, tokenizer.encode(TEXT).ids)).decode() == lead + TEXT
    assert vocabulary.drops_first_space == bool(lead)


def test_a_runner_spells_tokens_by_the_vocabulary_too(tmp_path):
    tokenizer = byte_level(decoder=DECODERS["sentencepiece"])
    spellings = SpellingSource(saved(tokenizer, tmp_path), tmp_path / "home").load()
    assert b"".join(map(spellings.spell, tokenizer.encode(TEXT).ids)).decode() == TEXT


@pytest.mark.parametrize(
    ("tokenizer", "garbled"),
    [
        (byte_level(pre_tokenizer=pre_tokenizers.Metaspace()), "goodmorning"),
        (sentencepiece(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False)), "goodĠmorning"),
    ],
)
def test_a_tokenizer_that_garbles_text_is_refused_with_an_example(tokenizer, garbled, tmp_path):
    with pytest.raises(StartupError, match=f"turns 'good morning.* into '{garbled}.*Replace its tokenizer.json"):
        Vocabulary.load(saved(tokenizer, tmp_path))


SOUND = {
    "decomposes": byte_level(normalizer=normalizers.NFKD()),
    "replaces": byte_level(normalizer=normalizers.Replace("o", "0")),
    "marks spaces as it normalises": sentencepiece(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), pre_tokenizer=None
    ),
    "drops what it lacks": assembled(models.BPE(numbered([" ", *LETTERS]), [])),
    "marks what it lacks": assembled(
        models.Unigram([(piece, -1.0) for piece in ("[?]", "▁", *LETTERS)], 0), pre_tokenizer=pre_tokenizers.Metaspace()
    ),
    "lists words": assembled(
        models.WordPiece(numbered(["[UNK]", "good", "morn", "##ing", "e", "漢"])),
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    ),
}


@pytest.mark.parametrize("habit", SOUND)
def test_a_tokenizer_that_normalises_or_lacks_characters_is_not_refused(habit, tmp_path):
    vocabulary = Vocabulary.load(saved(SOUND[habit], tmp_path))
    text = b"".join(map(vocabulary.token_bytes, SOUND[habit].encode("good morning").ids)).decode()
    assert text.strip() == ("g00d m0rning" if habit == "replaces" else "good morning")
