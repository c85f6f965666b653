"""What a runner found out at an earlier start, which a restarted one has no time to find out again.

A record holds only for the build that wrote it. One that is missing or torn costs the time, and nothing else.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lungfish.build import versions


def recall(file: Path, conditions: str) -> Any:
    """What was remembered under the same conditions, or None."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(file.read_bytes())
        if (record["build"], record["conditions"]) == (versions(), conditions):
            return record["found"]
    return None


def remember(file: Path, conditions: str, found: Any) -> None:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"build": versions(), "conditions": conditions, "found": found}))
