"""Installs Claude Code, Codex and opencode, and runs each through `lungfish launch` against a scripted model."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ops.clients.clients import CLIENTS, Session, install
from ops.clients.trials import SLOW, TRIALS, Failure

parser = argparse.ArgumentParser(prog="python -m ops.clients", description=__doc__)
parser.add_argument("--client", nargs="+", choices=CLIENTS, default=list(CLIENTS))
parser.add_argument(
    "--trial",
    nargs="+",
    choices=TRIALS,
    default=[name for name in TRIALS if name not in SLOW],
    help=" ".join(f"{name}: {trial.__doc__}" for name, trial in TRIALS.items()) + " Default: all but wait and late.",
)
parser.add_argument("--installed", type=Path, metavar="DIR", help="keep the clients here between runs")
parser.add_argument("--keep", action="store_true", help="keep the logs even if every trial passes")
arguments = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="lungfish-clients-")).resolve()
print(f"The logs are in {folder}, which is kept if a trial fails.", file=sys.stderr)
installed = (arguments.installed or folder / "npm").resolve()
versions = install(installed)
failed = False
for name in arguments.client:
    print(f"{name}: {versions[name]}", flush=True)
    for trial in arguments.trial:
        try:
            outcome = TRIALS[trial](Session(CLIENTS[name], installed, folder / f"{name}-{trial}"))
        except (Failure, AssertionError, subprocess.TimeoutExpired) as error:
            outcome, failed = f"FAILED: {error}", True
        print(f"  {trial}: {outcome}", flush=True)
if not (failed or arguments.keep):
    shutil.rmtree(folder)
sys.exit(failed)
