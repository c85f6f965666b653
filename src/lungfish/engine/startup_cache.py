"""The results of start-up checks and measurements, kept on disk so that a restarted runner need not repeat them.

A record holds only for the build that wrote it. One that is missing or damaged only costs the time.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lungfish.build import versions


def load(file: Path, conditions: str) -> Any:
    """What was stored under the same conditions, or None."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(file.read_bytes())
        if (record["build"], record["conditions"]) == (versions(), conditions):
            return record["found"]
    return None


def store(file: Path, conditions: str, found: Any) -> None:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"build": versions(), "conditions": conditions, "found": found}))
