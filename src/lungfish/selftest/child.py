"""Loads the model without a server, to weigh a request or to run mlx-lm.

Each question gets a process, whose program is this module: a back end changes MLX and mlx-lm for good, and only an
exit frees all of a model's memory.
"""

import os
import sys
from pathlib import Path
from typing import TypeVar

from lungfish.engine.backends import select_backend
from lungfish.errors import StartupError
from lungfish.logs import configure_logging
from lungfish.messages.selftest import Compare, Peak, Reference, Weigh
from lungfish.selftest.scratch import Scratch, TrialError, wait_for

_CHUNK = 256  # A size that a runner on any device takes.
_Answer = TypeVar("_Answer", Peak, Reference)


def ask(scratch: Scratch, question: Weigh | Compare, kind: type[_Answer]) -> _Answer:
    file = scratch.folder / kind.__name__
    file.write_text(question.model_dump_json())
    # On a GPU, MLX may otherwise round the factors of a float32 product.
    variables = {"MLX_ENABLE_TF32": "0"} if kind is Reference else {}
    with scratch.run(__name__, str(file), variables=variables) as program:
        who = "mlx-lm" if kind is Reference else "The runner's engine"
        wait_for(lambda: program.process.poll() is not None, who[0].lower() + who[1:])
    if program.process.returncode:
        raise TrialError(f"{who} failed: {program.last_words()}")
    return kind.model_validate_json(file.read_bytes())


def _answer(file: Path) -> Peak | Reference:
    question = (Compare if file.name == Reference.__name__ else Weigh).model_validate_json(file.read_bytes())
    settings = question.settings
    configure_logging(settings, "selftest")
    backend = select_backend(settings)
    # Only now may MLX be imported.
    if isinstance(question, Compare):
        from lungfish.engine.reference import compare

        return compare(question, backend)
    from lungfish.engine.loading import prepare
    from lungfish.engine.peak import measure_request
    from lungfish.engine.speculation.loading import load_drafter

    # The home is the server's, so the estimate is the one that it measured and planned with.
    loaded = load_drafter(prepare(settings.model, settings, backend, restarted=True))
    return measure_request(loaded, question.prompt, min(_CHUNK, question.prompt))[0]


if __name__ == "__main__":
    try:
        Path(sys.argv[1]).write_text(_answer(Path(sys.argv[1])).model_dump_json())
    except StartupError as error:
        sys.exit(str(error))
    os._exit(0)  # As a runner leaves, without tearing the device down.
