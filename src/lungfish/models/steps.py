"""The path that a model's steps take on this machine: the one that a runner last found, or else the one to expect."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import xxhash

from lungfish.build import versions
from lungfish.device import device_kind, first_gpu
from lungfish.errors import StartupError
from lungfish.messages.status import Steps
from lungfish.model_files import is_encoder, last_writes
from lungfish.models.catalogue import ModelEntry
from lungfish.models.heads import HEAD_TYPE
from lungfish.settings import ModelSpec, Task

# The families of mlx-lm that the fast path takes. The engine cannot be asked without MLX, so tests hold these to it.
ON_MLX_OPS = frozenset({"llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"})
ON_KERNELS = ON_MLX_OPS | {"gpt_oss", "gemma4", "gemma4_text", "glm4_moe_lite", "nemotron_h"}
# Model types that are loaded as one of those.
FAMILY_OF = dict.fromkeys(("mistral", "iquestcoder", "xverse", "idefics3", "smolvlm"), "llama")
FAMILY_OF |= {"gemma4_unified": "gemma4"}


@dataclass(frozen=True)
class StepPaths:
    """For runners with these settings."""

    home: Path
    kernels: bool  # False under --no-kernels.
    kernels_missing: bool  # They were not built at install.
    shards: int

    def record(self, spec: ModelSpec, steps: Steps) -> None:
        with suppress(OSError, StartupError):
            file = self._file(spec)
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps({"conditions": self._conditions(spec), "steps": _as_served(steps, spec.task)}))

    def recorded(self, spec: ModelSpec) -> Steps | None:
        with suppress(OSError, StartupError, ValueError, LookupError, TypeError):
            record = json.loads(self._file(spec).read_bytes())
            steps: Steps = record["steps"]
            if record["conditions"] == self._conditions(spec) and steps in get_args(Steps):
                return steps
        return None

    def expected(self, model: ModelEntry, config: Mapping[str, Any]) -> Steps | None:
        """`config` is empty if it cannot be had. Only a start tells whether the check passes and every size fits."""
        model_type = config.get("model_type") or model.built_in_type
        task = model.task or "chat"
        if not isinstance(model_type, str) or model_type == HEAD_TYPE or (task != "chat" and self.shards > 1):
            return None  # It is unknown, or is not served.
        if is_encoder({"model_type": model_type}):
            return "batched"
        fast = "model_file" not in config and self._takes(FAMILY_OF.get(model_type, model_type))
        return _as_served("fast" if fast else "batched", task)

    def _takes(self, family: str) -> bool:
        if self.shards > 1:
            return False
        if device_kind() == "metal" or not self.kernels:
            return family in ON_MLX_OPS
        return family in ON_KERNELS and not self.kernels_missing

    def _file(self, spec: ModelSpec) -> Path:
        folders = [str(folder.resolve()) for folder in (spec.path, spec.adapter) if folder]
        key = json.dumps([folders, spec.task, spec.kv_bits, self.kernels, self.shards])
        return self.home / "steps" / f"{xxhash.xxh3_64_hexdigest(key.encode())}.json"

    def _conditions(self, spec: ModelSpec) -> str:
        """The host's name stands for its device, whose own name would cost each start a call of nvidia-smi."""
        files = [(path.name, *write) for path, write in last_writes(spec).items()]
        machine = [platform.node(), device_kind(), first_gpu(), self.kernels_missing]
        return xxhash.xxh3_64_hexdigest(json.dumps([versions(), machine, files]).encode())


def _as_served(steps: Steps, task: Task) -> Steps:
    """Off the fast path, a decoder that pools takes its inputs one at a time."""
    return steps if task == "chat" or steps == "fast" else "one at a time"
