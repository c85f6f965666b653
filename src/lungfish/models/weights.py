"""Where weights are, and what their files say. Nothing here uses the network."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lungfish.errors import StartupError, unreadable
from lungfish.model_files import ADAPTER_FILES, WEIGHT_FILES, weights_size
from lungfish.models import gguf, lm_studio
from lungfish.models.heads import HEAD_TYPE

_RECORDS = "hub-v1"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json")


class HubUnreachableError(StartupError):
    """The Hub cannot be asked just now."""


class DrafterUnreachableError(HubUnreachableError):
    """The same, where it is a model's drafter that is not here."""

    def __init__(self, drafter: str, cause: HubUnreachableError) -> None:
        super().__init__(str(cause))
        self.drafter = drafter


@dataclass(frozen=True)
class Metadata:
    """Enough to judge whether weights fit."""

    config: dict[str, Any]
    size: int


@dataclass(frozen=True)
class Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def local(self) -> Path | None:
        return None if folder_problem(self.path) else self.path


@dataclass(frozen=True)
class Repo:
    id: str

    def __str__(self) -> str:
        return self.id

    @staticmethod
    def holding(snapshot: Path) -> "Repo | None":
        """The repository that a folder is a snapshot of, in any machine's Hugging Face cache."""
        match = re.search(r"/models--([^/]+)--([^/]+)/snapshots/[^/]+$", str(snapshot))
        return Repo(name) if match and is_repo_id(name := f"{match[1]}/{match[2]}") else None

    @staticmethod
    def recorded(home: Path) -> "list[Repo]":
        """Those that `pull`, `serve` or a model's entry has made known to that home. They may not be downloaded."""
        names = (file.stem.replace("--", "/") for file in sorted((home / _RECORDS).glob("*.json")))
        return [Repo(name) for name in names if is_repo_id(name)]

    def record(self, home: Path) -> Path:
        """The file that makes it known, and holds its metadata."""
        return home / _RECORDS / f"{self.id.replace('/', '--')}.json"

    def make_known(self, home: Path, metadata: Metadata) -> None:
        """Raises OSError."""
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.record(home).parent.mkdir(exist_ok=True)
        self.record(home).write_text(json.dumps(asdict(metadata)))

    @property
    def storage(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE).absolute() / f"models--{self.id.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.storage / "snapshots" / commit

    def local(self) -> Path | None:
        """A whole snapshot in the Hugging Face cache: the main branch's, or else the newest."""
        try:
            snapshots = sorted((self.storage / "snapshots").iterdir(), key=os.path.getmtime, reverse=True)
            main = self.storage / "refs" / "main"
            commit = main.read_text(errors="replace").strip() if main.exists() else None
        except OSError:
            return None
        snapshots.sort(key=lambda path: path.name != commit)
        return next((path for path in snapshots if not folder_problem(path)), None)


Weights = Folder | Repo
Progress = Callable[[str, int, int], None]  # Takes the repository, the bytes downloaded, and the total.


def absence_mark(snapshot: Path, name: str) -> Path:
    """The file by which the Hugging Face cache notes that a snapshot's commit has none of that name."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def expand(text: str, base: Path) -> Path:
    return base / os.path.expanduser(text)  # noqa: PTH111  (pathlib raises for an unknown ~user)


def is_repo_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", text, re.ASCII)) and not re.search(r"--|\.\.", text)


def weights_from(text: str, base: Path) -> Weights:
    """A Hub id, also as its page's URL, unless a folder has that name."""
    path = expand(text, base)
    name = re.sub(r"^(https://)?(huggingface|hf)\.co/([^/]+/[^/]+)(/tree/main)?/?$", r"\3", text)
    if not is_repo_id(name) or os.path.exists(path):  # noqa: PTH110
        return Folder(path)
    return weights_of_id(name) if name == text else Repo(name)


def weights_of_id(id: str) -> Weights:
    """LM Studio's copy spares a download."""
    copies = (folder for name, folder in lm_studio.folders().items() if name.casefold() == id.casefold())
    copy = next((folder for folder in copies if not folder_problem(folder)), None)
    return Folder(copy) if copy and not Repo(id).local() else Repo(id)


def folder_problem(folder: Path) -> str | None:
    """Why this folder holds no whole model."""
    try:
        # In the Hugging Face cache a file is a link, which may have lost its target.
        names = {entry.name for entry in folder.iterdir() if entry.exists()}
    except NotADirectoryError:
        return gguf.about_path(folder) or f"{folder} is a file. Name the model's folder."
    except FileNotFoundError:
        return f"The model folder {folder} does not exist. Check the path."
    except OSError as error:
        return f"Cannot read the model folder {folder}: {error.strerror}."
    return files_problem(names, folder) or tokenizer_problem(names, folder, lambda: read_metadata(folder).config)


def files_problem(names: set[str], place: object) -> str | None:
    weights = [name for name in names if Path(name).match(WEIGHT_FILES) and "/" not in name]
    if not weights and (foreign := gguf.about_files(names, place)):
        return foreign
    if "config.json" not in names:
        return f"{place} has no config.json, so it is not a model. Name one with config.json and safetensors weights."
    if not weights:
        step = _lacking(place, "Download it again, or convert it with mlx_lm.convert.")
        return f"{place} has no weights ({WEIGHT_FILES}). {step}"
    # Counted from the file names, since converted models often carry the original's index file.
    shards = [int(match[1]) for name in weights if (match := re.search(r"-of-(\d+)\.", name))]
    if shards and len(shards) < min(shards):
        return f"{place} has {len(shards)} of its {min(shards)} weight files. {_lacking(place)}"
    return None


def tokenizer_problem(names: set[str], place: object, config: Callable[[], dict[str, Any]]) -> str | None:
    """A head needs none, since it reads its model's tokens."""
    with suppress(StartupError):
        if not names.isdisjoint(_TOKENIZERS) or config().get("model_type") == HEAD_TYPE:
            return None
    return f"{place} has no tokenizer (tokenizer.json). {_lacking(place)}"


def _lacking(place: object, here: str = "Download it again.") -> str:
    """The next step. No download mends what is wrong on the Hub."""
    return "Choose another model, or look for this one under mlx-community." if isinstance(place, Repo) else here


def parse_model_config(content: bytes, place: object) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise StartupError(f"The config.json of {place} is damaged: it is not a JSON object. {_lacking(place)}")
    return config


def read_metadata(folder: Path) -> Metadata:
    try:
        config = parse_model_config((folder / "config.json").read_bytes(), folder)
        return Metadata(config, weights_size(folder))
    except OSError as error:
        raise unreadable(error.filename, error) from None


def check_adapter(folder: Path) -> None:
    for name in ADAPTER_FILES:
        if not os.path.isfile(folder / name):  # noqa: PTH113  (pathlib raises for a name that is too long)
            raise StartupError(f"The adapter folder {folder} has no {name}. Name a folder that mlx_lm.lora wrote.")
