"""Whether two models give their tokens the same ids.

Reading a tokenizer takes a second and memory that a process does not give back. So a child does it, whose program is
this module, and a match is noted in the home folder.
"""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import xxhash

from lungfish.errors import StartupError, unreadable

_FULL = "tokenizer.json"
_OTHER_FORMS = ("tokenizer.model", "tiktoken.model", "vocab.json")
_PATIENCE = 120.0


def difference(model: Path, drafter: Path, home: Path) -> str | None:
    """A clause that says how the drafter's vocabulary differs. Added tokens may, as they do within a family."""
    name = next((it for it in (_FULL, *_OTHER_FORMS) if (model / it).is_file() and (drafter / it).is_file()), None)
    if not name:
        return f"{drafter if (model / _FULL).is_file() else model} has no {_FULL} to compare"
    digests = {_digest(model / name), _digest(drafter / name)}
    matched = home / "same-vocabulary" / "-".join(sorted(digests))
    if len(digests) == 1 or matched.exists():
        return None
    if name != _FULL:
        return f"its {name} is not the model's"
    if found := _ask_child(model / name, drafter / name):
        return found
    with suppress(OSError):
        matched.parent.mkdir(parents=True, exist_ok=True)
        matched.touch()
    return None


def _digest(file: Path) -> str:
    digest = xxhash.xxh3_64()
    try:
        with file.open("rb") as stream:
            while piece := stream.read(1 << 16):
                digest.update(piece)
    except OSError as error:
        raise unreadable(file, error) from None
    return digest.hexdigest()


def _ask_child(model: Path, drafter: Path) -> str:
    program = [sys.executable, "-P", "-m", __name__, str(model), str(drafter)]
    try:
        child = subprocess.run(program, capture_output=True, encoding="utf-8", timeout=_PATIENCE, check=False)
    except subprocess.TimeoutExpired:
        raise StartupError(f"Comparing {drafter} with {model} took over {_PATIENCE:.0f} s. Try again.") from None
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise StartupError(f"Cannot compare the drafter's tokenizer with the model's: {cause}. Download it again.")
    return child.stdout


def _read(file: str) -> tuple[dict[int, str], set[int]]:
    """Each token's spelling, and which tokens were added."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(file)
    except Exception as error:  # The library raises nothing narrower.
        sys.exit(f"{file} is damaged ({error})")
    return {token: text for text, token in tokenizer.get_vocab().items()}, set(tokenizer.get_added_tokens_decoder())


def _compare(model_file: str, drafter_file: str) -> str:
    (model, added), (drafter, also_added) = _read(model_file), _read(drafter_file)
    ordinary = (model.keys() | drafter.keys()) - added - also_added
    if not (differing := sorted(token for token in ordinary if model.get(token) != drafter.get(token))):
        return ""
    theirs, ours = (repr(it[differing[0]]) if differing[0] in it else "unused" for it in (drafter, model))
    return (
        f"it has {len(drafter):,} tokens and the model {len(model):,}, and {len(differing):,} differ "
        f"(token {differing[0]} is {theirs} in the drafter and {ours} in the model)"
    )


if __name__ == "__main__":
    sys.stdout.buffer.write(_compare(*sys.argv[1:]).encode())
