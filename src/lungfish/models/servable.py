"""What a model's config.json alone rules out. It errs towards letting the runner try."""

import ast
import functools
from collections.abc import Mapping
from typing import Any

from lungfish.build import mlx_lm_folder
from lungfish.model_files import is_encoder, text_config
from lungfish.models.heads import HEAD_TYPE
from lungfish.settings import Task

# For each model type, its architecture in mlx-vlm.
ENCODERS = {
    "bert": "bert",
    "modernbert": "modernbert",
    **dict.fromkeys(("xlm-roberta", "roberta", "camembert"), "xlm_roberta"),
}
DECODERS = ("qwen3", "qwen2", "llama", "mistral")  # Their head is one product with the last hidden state.
SMOLVLM_TYPES = ("idefics3", "smolvlm")  # mlx-lm does not know them, and the engine loads them itself.

_METHODS = ("awq", "bitnet", "compressed-tensors", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")  # That mlx-lm reads.
_PACKED_FORMATS = ("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
# Each family unpacks FP8 for itself. These common ones do not.
_WITHOUT_FP8 = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe")


def config_problem(config: Mapping[str, Any], name: object, task: Task | None = None) -> str | None:
    """Why it cannot be served for that task. Without one, why it cannot for any."""
    kind = config.get("model_type")
    task = task or ("embedding" if is_encoder(config) else "chat")
    if task != "chat":
        problem = pooling_problem(config, name, task)
    elif "model_file" in config or kind == HEAD_TYPE:
        problem = None
    elif not isinstance(kind, str):
        problem = f"{name} has no model_type in its config.json, so it is not a language model. Choose another model."
    elif _is_chat_type(kind):
        problem = None
    else:
        problem = (
            f"{name} is of the {_shown(kind)} architecture, which the installed mlx-lm does not support. "
            "Choose another model, or upgrade Lungfish if this is a new language model."
        )
    if not problem and (packing := _unread_packing(config)):
        problem = (
            f"{name} is quantised with {_shown(packing)}, which MLX cannot load. "
            "Choose the same model under mlx-community, or its unquantised original."
        )
    return problem


def own_code_problem(config: Mapping[str, Any], name: str, trusted: bool) -> str | None:
    if "model_file" in config and not trusted:
        return f"{name} brings Python code of its own. If you trust it, add --trust-remote-code."
    return None


def pooling_problem(config: Mapping[str, Any], name: object, task: Task) -> str | None:
    kind = config.get("model_type")
    if kind not in (served := (*ENCODERS, *DECODERS)):
        step = f"Choose a model of one of these: {', '.join(served)}."
        return unserved(name, f"is of the {_shown(kind)} architecture", task, step)
    if "model_file" in config or any(key.startswith("AutoModel") for key in _table(config.get("auto_map"))):
        return unserved(name, "brings a network of its own, as Python code", task)
    if (positions := config.get("position_embedding_type", "absolute")) != "absolute" and kind != "modernbert":
        return unserved(name, f"has {_shown(positions)} position embeddings", task)
    causal = config.get("is_causal", not config.get("use_bidirectional_attention"))
    if config.get("is_decoder") if kind in ENCODERS else not causal:
        return unserved(name, f"attends in another direction than {kind} does", task)
    return _scoring_problem(config, name, encoder=kind in ENCODERS) if task == "reranking" else None


def unserved(name: object, what: str, task: Task, step: str = "Choose another model.") -> str:
    return f"{name} {what}, which Lungfish does not serve for {task}. {step}"


def is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def _scoring_problem(config: Mapping[str, Any], name: object, encoder: bool) -> str | None:
    labels = len(_table(config.get("id2label"))) or config.get("num_labels", 1)
    if encoder and (not is_classifier(config) or labels != 1):
        what = f"a classifier with {_shown(labels)} labels" if is_classifier(config) else "not a classifier"
        return f"{name} is {what}, so it gives no one score. Choose a cross-encoder."
    if not encoder and is_classifier(config):
        step = "Choose the model that it was made from."
        return unserved(name, "is a decoder with a classifier's head", "reranking", step)
    return None


def _unread_packing(config: Mapping[str, Any]) -> str | None:
    packing = _table(config.get("quantization_config") or text_config(config).get("quantization_config"))
    if config.get("quantization") or "model_file" in config or not (method := packing.get("quant_method")):
        return None
    if method in ("awq", "gptq") and packing.get("bits", 4) != 4:
        return f"{method} at {packing['bits']} bits"
    if method == "gptq" and packing.get("desc_act"):
        return "gptq in activation order"
    if method == "compressed-tensors" and packing.get("format") not in _PACKED_FORMATS:
        return f"{method} ({packing.get('format')})"
    if method == "modelopt" and (algorithm := packing.get("quant_algo", "NVFP4")) != "NVFP4":
        return f"{method} ({algorithm})"
    if method == "fp8" and config.get("model_type") in _WITHOUT_FP8 and packing.get("weight_block_size") != [32, 32]:
        return "fp8"
    return None if method in _METHODS else str(method)


def _is_chat_type(kind: str) -> bool:
    return kind in SMOLVLM_TYPES or kind in _mlx_lm_modules() or kind in _mlx_lm_aliases()


@functools.cache
def _mlx_lm_modules() -> set[str]:
    return {file.stem for file in (mlx_lm_folder() / "models").glob("*.py")}


@functools.cache
def _mlx_lm_aliases() -> set[str]:
    """Read from its source, since importing mlx-lm takes seconds and starts MLX."""
    statements = ast.parse((mlx_lm_folder() / "utils.py").read_bytes()).body
    values = {ast.unparse(it.targets[0]): it.value for it in statements if isinstance(it, ast.Assign)}
    return set(ast.literal_eval(values["MODEL_REMAPPING"]))


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _shown(value: object) -> str:
    """A stranger wrote it, and it goes to a terminal."""
    return ascii(str(value)[:60])[1:-1]
