"""The real clients: how each is installed, kept to itself, and run without a terminal."""

import base64
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lungfish.build import PACKAGE
from lungfish.cli.agents import AGENTS
from tests.support.cli import command
from tests.support.server import Server

KEY = "not-a-secret"
_SERVERS_NOTE = "was left out here"

# Telemetry, update checks, model lists, plugins and downloads.
_SWITCHES = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"),
    *("DISABLE_AUTOUPDATER", "OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH"),
    *("OPENCODE_DISABLE_DEFAULT_PLUGINS", "OPENCODE_DISABLE_LSP_DOWNLOAD", "OPENCODE_PURE"),
)
_CODEX_CONFIG = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[features]
api_key_model_discovery = false
apps = false
daemon_auto_start = false
daemon_updates = false
model_catalog_lookup = false
plugins = false
remote_plugin = false
"""


@dataclass(frozen=True)
class Prompt:
    """What one run of a client is given."""

    arguments: tuple[str, ...]
    stdin: str = ""
    files: Mapping[str, str] = field(default_factory=dict)  # Written to its project first.


@dataclass(frozen=True)
class Client:
    name: str
    arguments: tuple[str, ...]  # Before the prompt.
    again: tuple[str, ...]  # Between those and the prompt, to go on with the last session.
    shell: tuple[str, str]  # The tool that runs a command, and its argument.
    write: tuple[str, str] | None  # The tool that writes a file, and its argument for the path.
    view: tuple[str, str]  # The same for the one that reads an image.
    paste: Callable[[str, Path], Prompt]  # Puts a PNG in the user's message, as a paste in its terminal does.
    compact: Callable[[str, int], Prompt]  # Makes it compact now, given the model and the size of its last prompt.
    # What a model that does not see reads in the place of a pasted image, and of one that it asked a tool for.
    unseen: tuple[str, str]
    # With a token a byte: a context in which it works without compacting, and the kB of tool output that overflow it.
    context: int
    flood: int


def _as_blocks(text: str, image: Path) -> Prompt:
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image.read_bytes()).decode()}
    content = [{"type": "text", "text": text}, {"type": "image", "source": source}]
    line = json.dumps({"type": "user", "message": {"role": "user", "content": content}})
    return Prompt(("--input-format=stream-json", "--output-format=stream-json", "--verbose"), stdin=f"{line}\n")


def _with_limit(model: str, tokens: int) -> Prompt:
    """`opencode run` has no /compact. Its limit must leave room for a summary, or it would compact for ever."""
    limit = {"context": tokens, "input": tokens, "output": 1}
    config = {"provider": {"lungfish": {"models": {model: {"limit": limit}}}}}
    compaction = {"reserved": 0, "tail_turns": 0}
    return Prompt(("Please go on.",), files={"opencode.json": json.dumps(config | {"compaction": compaction})})


CLIENTS = {
    client.name: client
    for client in (
        Client(
            "claude",
            ("--allowedTools=Write,Bash(cat:*)", "--permission-mode=dontAsk", "--print"),
            ("--continue",),
            shell=("Bash", "command"),
            write=("Write", "file_path"),
            view=("Read", "file_path"),
            paste=_as_blocks,
            compact=lambda *_: Prompt(("/compact",)),
            unseen=(_SERVERS_NOTE, _SERVERS_NOTE),
            context=112_000,
            flood=56,
        ),
        Client(
            "codex",
            ("exec", "--skip-git-repo-check", "--sandbox=workspace-write"),
            ("resume", "--last"),
            shell=("exec_command", "cmd"),
            write=None,
            view=("view_image", "path"),
            paste=lambda text, image: Prompt((text, f"--image={image}")),
            compact=lambda *_: Prompt(("-c", "model_auto_compact_token_limit=1000", "Please go on.")),
            unseen=(_SERVERS_NOTE, "unsupported call"),
            context=84_000,
            flood=56,  # Enough that its request for a summary overflows too.
        ),
        Client(
            "opencode",
            ("run",),
            ("--continue",),
            shell=("bash", "command"),
            write=("write", "filePath"),
            view=("read", "filePath"),
            paste=lambda text, image: Prompt((text, f"--file={image}")),
            compact=_with_limit,
            unseen=("does not support image input", "does not support image input"),
            context=64_000,
            flood=32,
        ),
    )
}


def install(folder: Path) -> dict[str, str]:
    """The newest releases, unless the folder has some already. Returns their versions."""
    packages = [agent.package for agent in AGENTS.values()]
    npm = [shutil.which("npm") or "npm", "--prefix", str(folder), "--no-audit", "--no-fund", "--no-update-notifier"]
    variables = environment(folder, folder / "home")
    if not all((folder / "node_modules" / package).exists() for package in packages):
        subprocess.run([*npm, "install", "--ignore-scripts", *packages], check=True, stdout=subprocess.DEVNULL)
        # Their scripts put the programs in place and try them, so they get the clean environment.
        subprocess.run([*npm, "rebuild"], env=variables, check=True, stdout=subprocess.DEVNULL)
    asked = {"env": variables, "text": True, "stderr": subprocess.DEVNULL}
    return {name: subprocess.check_output([name, "--version"], **asked).strip() for name in CLIENTS}


def environment(installed: Path, home: Path) -> dict[str, str]:
    """Makes a scratch home. Nothing of the real home or of this shell's variables reaches a client."""
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    if not (config := home / ".codex" / "config.toml").exists():
        config.write_text(_CODEX_CONFIG)
    tools = [str(Path(found).parent) for name in ("node", "rg") if (found := shutil.which(name))]
    path = os.pathsep.join([str(installed / "node_modules" / ".bin"), *tools, os.defpath])
    return {"HOME": str(home), "PATH": path, "npm_config_offline": "true", **dict.fromkeys(_SWITCHES, "1")}


@dataclass(frozen=True)
class Session:
    """One client's home and project, for one or more runs."""

    client: Client
    installed: Path
    folder: Path

    @property
    def project(self) -> Path:
        (self.folder / "project").mkdir(parents=True, exist_ok=True)
        return self.folder / "project"

    @property
    def answer(self) -> str:
        return (self.folder / "stdout").read_text()

    @property
    def output(self) -> str:
        return self.answer + (self.folder / "stderr").read_text()

    def start(self, server: Server, prompt: Prompt, *, again: bool = False) -> subprocess.Popen:
        client = self.client
        arguments = [*client.arguments, *(client.again if again else ()), *prompt.arguments]
        variables = environment(self.installed, self.folder / "home")
        # So that `launch` is this checkout's, whichever one is installed.
        variables |= {"PYTHONPATH": str(PACKAGE.parent), "LUNGFISH_API_KEY": KEY, "PWD": str(self.project)}
        for name, text in prompt.files.items():
            (self.project / name).write_text(text)
        (self.folder / "stdin").write_text(prompt.stdin)
        with (
            (self.folder / "stdin").open() as stdin,
            (self.folder / "stdout").open("a") as stdout,
            (self.folder / "stderr").open("a") as stderr,
        ):
            return subprocess.Popen(
                command("launch", client.name, "--url", server.url, "--", *arguments),
                env=variables,
                cwd=self.project,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
