"""The bytes of each token, which is all that a runner needs of a tokenizer.

Loading a tokenizer takes a hundred times the memory of the answer, by an amount that nothing tells beforehand. So a
child process does it, whose program is this module, and the answer is kept in the home folder.
"""

import json
import subprocess
import sys
from array import array
from base64 import b64decode, b64encode
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import xxhash

from lungfish.engine import startup_cache
from lungfish.errors import StartupError
from lungfish.settings import ModelSpec

_PATIENCE = 120.0  # Within the deadline of a runner's command.


class TokenizerError(Exception):
    """The model's tokenizer could not be read."""


class Spellings:
    def __init__(self, record: dict[str, Any]) -> None:
        self.special: dict[str, int] = record["special"]
        self._text = b64decode(record["text"])
        self._starts = array("I", b64decode(record["starts"]))
        self.size = len(self._starts) - 1

    def spell(self, token: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        return self._text[self._starts[token] : self._starts[token + 1]] if token < self.size else b""


class SpellingSource:
    """Notes the folder as it is when the weights are loaded, so that a record is found even if it moves later."""

    def __init__(self, spec: ModelSpec, home: Path) -> None:
        self._spec = spec
        self._file = home / "spellings" / f"{xxhash.xxh3_64_hexdigest(bytes(spec.path))}.json"
        self._conditions = f"{spec.trust_remote_code}"
        with suppress(OSError):
            files = [(path.name, path.stat()) for path in sorted(spec.path.iterdir()) if path.is_file()]
            self._conditions += "".join(f"; {name} {it.st_size} {it.st_ctime_ns}" for name, it in files)

    def load(self) -> Spellings:
        with suppress(ValueError, LookupError, TypeError):  # There is no record, or a damaged one.
            return Spellings(startup_cache.load(self._file, self._conditions))
        record = self._ask_child()
        startup_cache.store(self._file, self._conditions, record)
        return Spellings(record)

    def _ask_child(self) -> dict[str, Any]:
        program, question = [sys.executable, "-P", "-m", __name__], self._spec.model_dump_json().encode()
        try:
            answer = subprocess.run(program, input=question, capture_output=True, timeout=_PATIENCE, check=True).stdout
        except subprocess.SubprocessError as error:
            raise TokenizerError(f"The tokenizer in {self._spec.path} was not read: {error}") from None
        record: dict[str, Any] = json.loads(answer[answer.rfind(b"\n") + 1 :])  # A model's own code may print too.
        if "error" in record:
            raise TokenizerError(record["error"])
        return record


def record_spellings(spec: ModelSpec, home: Path) -> None:
    """For a runner's start, when the folder is that of its weights and no stream waits for the child."""
    with suppress(TokenizerError):  # Only the requests that need them fail.
        SpellingSource(spec, home).load()


def _record(spec: ModelSpec) -> dict[str, Any]:
    from lungfish.chat.vocabulary import Vocabulary

    try:
        vocabulary = Vocabulary.load(spec)
    except StartupError as error:
        return {"error": str(error)}
    spelled = [vocabulary.spell(token) for token in range(vocabulary.size)]
    added = vocabulary.tokenizer.get_added_tokens_decoder()
    return {
        "special": {it.content: token for token, it in added.items() if it.special},
        "text": b64encode(b"".join(spelled)).decode(),
        "starts": b64encode(array("I", accumulate(map(len, spelled), initial=0))).decode(),
    }


if __name__ == "__main__":
    sys.stdout.write("\n" + json.dumps(_record(ModelSpec.model_validate_json(sys.stdin.read()))))
