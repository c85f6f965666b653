"""Holds conversations with a real server while its processes are killed and frozen and its files are damaged."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from ops.soak.run import soak
from tests.support.models import KINDS

parser = argparse.ArgumentParser(
    prog="python -m ops.soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
)
parser.add_argument("--model", choices=KINDS, default="qwen3_5", help="the architecture of the first tiny random model")
parser.add_argument("--seed", type=int, default=0, help="fixes the conversations and the order of the faults")
parser.add_argument("--faults", type=int, default=500, help="stop after this many")
parser.add_argument("--seconds", type=float, default=1800, help="or after this long; checking the replies comes on top")
arguments = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="lungfish-soak-"))
print(f"The servers' logs are in {folder}, which is kept if the soak fails.", file=sys.stderr)
report = soak(arguments.model, arguments.seed, arguments.faults, arguments.seconds, folder)
print(json.dumps(report, indent=2))
if report["problems"]:
    sys.exit(1)
shutil.rmtree(folder)
