"""The `lungfish` command, with a scheduler that leases no sequence past the limits in a file. See `Server.gate`.

A tiny model writes a thousand tokens a second, so a test that only watched for its moment would sometimes miss it.
Each child of the server imports this file again, as it does any main script. With ALWAYS_DRAFT, no clock decides
whether a runner drafts.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from lungfish.cli import main


def install_gate(file):
    from lungfish.scheduling.sequence import Sequence

    horizon = Sequence.horizon

    def gated(sequence, chunk):
        limits = json.loads(file.read_text())
        by_reply = sequence.request.prompt_length + limits["reply"] - 1
        return min(horizon(sequence, chunk), limits["computed"], by_reply)

    Sequence.horizon = gated


if multiprocessing.current_process().name == "lungfish scheduler":
    install_gate(Path(os.environ["GATE_FILE"]))
elif "ALWAYS_DRAFT" in os.environ and multiprocessing.current_process().name in ("lungfish runner", "lungfish spare"):
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support.drafters import always_drafting

    (_no_clock := always_drafting()).__enter__()

if __name__ == "__main__":
    main()
