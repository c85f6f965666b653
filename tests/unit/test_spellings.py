import shutil
import subprocess

import pytest

from lungfish.engine.spellings import SpellingSource, TokenizerError
from lungfish.settings import ModelSpec
from tests.support.models import EOS, VOCABULARY, tiny_model


def test_spellings_are_read_once_until_their_record_is_damaged_or_the_tokenizer_changes(tmp_path, monkeypatch):
    folder, children, run = shutil.copytree(tiny_model(), tmp_path / "model"), [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *given, **named: children.append(given) or run(*given, **named))

    def load():
        return SpellingSource(ModelSpec(name="tiny", path=folder), tmp_path).load()

    for spellings in (load(), load()):
        assert list(map(spellings.spell, (65, 255, EOS, VOCABULARY - 1))) == [b"A", b"\xff", b"<|im_end|>", b""]
        assert (spellings.special["<|im_end|>"], len(children)) == (EOS, 1)
    next(tmp_path.glob("spellings/*")).write_text("{")
    assert (load().spell(65), len(children)) == (b"A", 2)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(TokenizerError, match="Cannot read the tokenizer in"):
        load()
