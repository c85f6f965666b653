"""What a report says about the machine and the model, and what it must not say about its user."""

import getpass
import os
import platform
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from lungfish import macos
from lungfish.build import versions
from lungfish.chat.files import read_object
from lungfish.device import device_kind, device_name
from lungfish.memory.ceiling import Ceiling
from lungfish.message import Json
from lungfish.model_files import text_config, weights_size
from lungfish.models.drafts import draft_size
from lungfish.models.heads import HEAD_TYPE
from lungfish.models.tasks import model_type_of
from lungfish.settings import ModelSpec
from lungfish.sizes import format_size

# A folder's name may have spaces, where another part follows it.
_PATH = re.compile(r"(?<![\w/.:>])~?(?:/[^/\s'\"]+(?: [^/\s'\":;,]+){0,3}(?=/))*/[^\s'\",;:)]*[^\s'\",;:).]")


def facts(spec: ModelSpec, ceiling: Ceiling) -> dict[str, str]:
    system = f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.system()
    return {
        "versions": f"{versions()}, Python {platform.python_version()}",
        "machine": f"{device_name()} ({device_kind()}), {system} on {platform.machine()}, {os.cpu_count()} CPUs, "
        f"{format_size(psutil.virtual_memory().total)}",
        "memory": ceiling.summary() + (f"; {_mac_memory()}" if macos.is_mac() else ""),
        "model": _describe(spec.path, weights_size(spec.path)) + (", with an adapter" if spec.adapter else ""),
    }


def _mac_memory() -> str:
    """All that the memory rules go by, so that a report is enough to replay them."""
    sizes = macos.read_memory()._asdict()
    pressure, _ = sizes.pop("pressure"), sizes.pop("total")
    listed = ", ".join(f"{name.replace('_', '-')} {format_size(size)}" for name, size in sizes.items())
    return f"pressure {pressure}; {listed}; iogpu.wired_limit_mb={macos.wired_limit() // 2**20}"


def drafts(spec: ModelSpec, served: Json) -> Json:
    """What the server's `/status` said of the model's drafts, with the drafter's shape in place of its name."""
    drafter = None
    if spec.draft and served.get("drafter"):
        size = draft_size(spec)
        apart = model_type_of(spec.draft.path) == HEAD_TYPE
        is_head = apart or size < weights_size(spec.draft.path)
        drafter = f"an MTP head, {format_size(size)}" if is_head else _describe(spec.draft.path, size)
    counts = {name: served.get(name, 0) for name in ("drafted_tokens", "accepted_tokens")}
    return {"drafter": drafter, **counts, "acceptance": served.get("acceptance")}


def drafts_rows(found: Json) -> list[tuple[str, str]]:
    share, drafted = found["acceptance"], found["drafted_tokens"]
    acceptance = (
        "nothing was drafted"
        if share is None
        else f"{share:.0%} of {drafted:,} drafted tokens, prompt lookup's included"
    )
    return [("drafter", found["drafter"] or "none"), ("accepted", acceptance)]


def _describe(folder: Path, size: int) -> str:
    """By its shape. Its name may be a folder, or hold an account on the Hub."""
    config = read_object(folder / "config.json")
    text, quantisation = text_config(config), config.get("quantization")
    parts = [
        str(config.get("model_type")),
        (layers := text.get("num_hidden_layers")) and f"{layers} layers",
        text.get("dtype") or text.get("torch_dtype"),
        isinstance(quantisation, dict) and f"{quantisation.get('bits')}-bit",
        format_size(size),
    ]
    return ", ".join(map(str, filter(None, parts)))


def anonymous(text: str, private: Mapping[str, str]) -> str:
    """Text from a log or an error, without paths, the names of the user and the host, or the keys of `private`."""
    names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
    with suppress(OSError, KeyError, RuntimeError):  # A container's user may have no name.
        names |= {getpass.getuser(): "<user>", str(Path.home()): "~"}
    names |= private
    # The longest first, since a path may hold the others.
    words = sorted(filter(lambda word: word.strip("/"), names), key=len, reverse=True)
    known = re.compile("|".join(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])" for word in words))
    paths_known = known.sub(lambda match: names[match[0]] if "/" in match[0] else match[0], text)
    return known.sub(lambda match: names[match[0]], _PATH.sub("<path>", paths_known))
