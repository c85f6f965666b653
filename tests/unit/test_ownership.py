"""The lint rule that no module changes the fields of another's objects."""

import re
import subprocess
import sys
from pathlib import Path

PLUGIN = Path(__file__).parents[2] / "ops" / "ownership.py"
OWNER = """
class Tier:
    size: int = 0
    keys: list[str] = []
    ends: dict[str, list[int]] = {}

    def add(self, key: str) -> None:
        self.keys.append(key)

def empty(tier: Tier) -> None:
    tier.size = 0
    tier.keys.clear()
"""
ALLOWED = ["print(tier.size, tier.keys.count(''))", "tier.add('')", "list(tier.keys).pop()", "OSError().errno = 1"]
FORBIDDEN = [
    "tier.size = 1",
    "tier.size += 1",
    "_, tier.size = 1, 2",
    "tier.keys.append('')",
    "tier.ends[''] = []",
    "tier.ends[''].append(1)",
    "del tier.ends['']",
    "tier.ends.update({})",
]


def test_only_the_owning_module_may_change_a_field(tmp_path):
    package = tmp_path / "lungfish"
    package.mkdir()
    lines = ["from lungfish.owner import Tier", "tier = Tier()", *ALLOWED, *FORBIDDEN]
    for name, text in {"__init__": "", "owner": OWNER, "other": "\n".join(lines)}.items():
        (package / f"{name}.py").write_text(text)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nplugins = {PLUGIN}\n")
    output = subprocess.run([sys.executable, "-m", "mypy", "lungfish"], cwd=tmp_path, capture_output=True, text=True)
    errors = re.findall(r"(\w+)\.py:(\d+): error: Only lungfish.owner", output.stdout)
    assert [(name, lines[int(number) - 1]) for name, number in errors] == [("other", line) for line in FORBIDDEN]
