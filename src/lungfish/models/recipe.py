"""How a pooling model turns its network's output into a vector or a score, as its sentence-transformers files say.

Whatever those files ask for that is not done here is an error, since the result would look right and be wrong.
"""

import json
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

from lungfish.errors import StartupError, unreadable
from lungfish.memory.geometry import context_limit
from lungfish.message import Json
from lungfish.models.servable import ENCODERS, pooling_problem, unserved
from lungfish.models.tasks import MODULES_FILE, module_name, qwen_task
from lungfish.models.weights import Repo, absence_mark
from lungfish.settings import ModelSpec

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Sigmoid", "Tanh"]

# Before version 5.4, a flag for each. They are joined in this order.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_UNSERVED_SETTINGS = ("query_length", "document_length", "query_expansion")


@dataclass(frozen=True)
class Recipe:
    config: Json
    length: int  # The most tokens that it is meant to read.
    positions: int  # The most that it can.
    modes: tuple[Mode, ...]
    normalised: bool = False
    activation: Activation = "Identity"
    dimensions: int | None = None  # Its results are cut to these.
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    answers: tuple[int, ...] = ()  # The tokens with which a decoder says yes and perhaps no, if they are stated.
    template_arguments: Json = field(default_factory=dict)
    assumed: bool = False  # It has no file that says how to pool, so it pools as most of its kind do.

    @property
    def encoder(self) -> bool:
        return self.config["model_type"] in ENCODERS

    @property
    def width(self) -> int:
        """How many numbers a result has."""
        whole: int = self.config["hidden_size"] * len(self.modes)
        return min(whole, self.dimensions or whole)


def read_recipe(spec: ModelSpec) -> Recipe:
    """Raises `StartupError` if the model cannot be served as its files ask."""
    try:
        return _Reader(spec).recipe()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(
            f"The sentence-transformers files in {spec.path} are damaged ({type(error).__name__}: {error}). "
            "Download the model again."
        ) from None


class _Reader:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._config: Json = self._read("config.json") or {}
        self._encoder = self._config.get("model_type") in ENCODERS
        self._network: Json = self._read("sentence_bert_config.json") or {}
        self._model: Json = self._read("config_sentence_transformers.json") or {}
        self._modules = [(module_name(it), it["path"]) for it in self._read(MODULES_FILE) or []]

    def recipe(self) -> Recipe:
        self._check_network()
        own = self._embedding() if self._spec.task == "embedding" else self._reranking()
        if self._encoder and not find_spec("mlx_vlm"):
            raise StartupError(
                f"{self._spec.name} is an encoder model, which needs the vlm extra. Install it with "
                "`pip install 'lungfish[vlm]'`, or choose a Qwen3 embedding or reranking model."
            )
        positions = context_limit(self._config)
        if ENCODERS.get(self._config["model_type"]) == "xlm_roberta":  # Its positions begin after the padding's.
            positions -= self._config.get("pad_token_id", 1) + 1
        stated = self._network.get("max_seq_length") or (self._read("tokenizer_config.json") or {}).get(
            "model_max_length"
        )
        prompts = {name: text or "" for name, text in (self._model.get("prompts") or {}).items()}
        if (default := self._model.get("default_prompt_name")) and default not in prompts:
            raise KeyError(default)
        return Recipe(
            self._config,
            length=min(int(stated or positions), positions),
            positions=positions,
            lower_case=bool(self._network.get("do_lower_case")),
            prompts=prompts,
            default_prompt=default,
            **own,
        )

    def _check_network(self) -> None:
        if problem := pooling_problem(self._config, self._spec.name, self._spec.task):
            raise StartupError(problem)
        if setting := next(filter(self._network.get, _UNSERVED_SETTINGS), None):
            raise self._unserved(f"sets {setting}")
        if self._spec.adapter:
            raise self._unserved("has an adapter", "Fuse it into the weights first.")

    def _embedding(self) -> dict[str, Any]:
        paths = self._paths("Pooling", "Normalize")
        if "message" in self._network.get("modality_config", ()) or self._network.get("processing_kwargs"):
            raise self._unserved("prepares its texts with a template or options of its own")
        own = {"dimensions": self._model.get("truncate_dim"), "normalised": "Normalize" in paths}
        if self._modules and "Pooling" not in paths:
            raise self._unserved("has no Pooling module")
        if self._modules and (pooling := self._module_config(paths["Pooling"])) is not None:
            return own | {"modes": self._modes(pooling), "pools_prompt": pooling.get("include_prompt", True)}
        if not self._encoder:
            return own | {
                "modes": ("lasttoken",),
                "normalised": own["normalised"] or not self._modules,
                "assumed": True,
            }
        # transformers downloads none of sentence-transformers' files, so a snapshot may lack what its commit has.
        partial = Repo.holding(self._spec.path) and not absence_mark(self._spec.path, MODULES_FILE).exists()
        if partial or self._network or self._model or "quantization" in self._config:
            raise self._lacks(MODULES_FILE)
        return own | {"modes": ("mean",), "assumed": True}

    def _modes(self, pooling: Json) -> tuple[Mode, ...]:
        named = pooling.get("pooling_mode") or [mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)]
        modes: tuple[Any, ...] = (named,) if isinstance(named, str) else tuple(named or ["mean"])
        if unknown := next((mode for mode in modes if mode not in get_args(Mode)), None):
            raise self._unserved(f"pools by {unknown}")
        return modes

    def _reranking(self) -> dict[str, Any]:
        options = dict(self._network.get("processing_kwargs") or {})
        own = {
            "dimensions": 1,
            "activation": self._activation(),
            "template_arguments": options.pop("chat_template", {}),
        }
        if options:
            raise self._unserved("prepares its texts with options of its own")
        if self._encoder:
            self._paths()
            return own | {"modes": ("cls",)}
        path = self._paths("LogitScore").get("LogitScore")
        if path is not None and (scoring := self._module_config(path)):
            no = scoring.get("false_token_id")
            own["answers"] = (scoring["true_token_id"],) + (() if no is None else (no,))
        return own | {"modes": ("lasttoken",)}

    def _activation(self) -> str:
        """In the order in which sentence-transformers looks. Each of its versions wrote it somewhere else."""
        path: str = (
            self._model.get("activation_fn")
            or self._config.get("sentence_transformers", {}).get("activation_fn")
            or self._config.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )
        if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in get_args(Activation):
            raise self._unserved(f"passes its scores through {path}")
        return name

    def _paths(self, *served: str) -> dict[str, str]:
        """The folder of each module. After the network there may be only those, in that order."""
        remaining = iter(("Transformer", *served))
        for name, path in self._modules:
            if name not in remaining or (name == "Transformer" and path):
                raise self._unserved(f"has a {name} module in {path or 'its folder'}")
        return dict(self._modules)

    def _module_config(self, folder: str) -> Json | None:
        """Conversions leave out the modules' folders. That is None only for a model whose recipe is known."""
        config: Json | None = self._read(name := f"{folder}/config.json")
        if config is None and qwen_task(self._spec.path, self._config) != self._spec.task:
            raise self._lacks(name)
        return config

    def _lacks(self, name: str) -> StartupError:
        repo = Repo.holding(self._spec.path)
        step = f"Run `lungfish pull {repo}`. If it is still missing, copy" if repo else "Copy"
        return StartupError(
            f"{self._spec.path} has no {name}, which says how to make its results. {step} it from the original model."
        )

    def _unserved(self, what: str, step: str = "Choose another model.") -> StartupError:
        return StartupError(unserved(self._spec.name, what, self._spec.task, step))

    def _read(self, name: str) -> Any:
        """None if the file is missing."""
        file: Path = self._spec.path / name
        try:
            return json.loads(file.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(file, error) from None
        except (ValueError, RecursionError):
            raise StartupError(f"{file} is damaged: it is not JSON. Download the model again.") from None
