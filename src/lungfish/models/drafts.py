"""Whether a drafter suits its model, and what loading it reads, told from their files."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lungfish.errors import StartupError, unreadable
from lungfish.model_files import WEIGHT_FILES, is_encoder, text_config, weights_size
from lungfish.models import vocabularies
from lungfish.models.heads import HEAD_FAMILIES, HEAD_TYPE, head_tensors, tensor_sizes
from lungfish.models.tasks import task_of
from lungfish.models.weights import Metadata, Repo, folder_problem, read_metadata
from lungfish.settings import DraftSpec, ModelSpec

Config = dict[str, Any]

OR_NONE = 'or use --draft none (in models.toml, draft = "none").'


def check_draft(spec: ModelSpec, home: Path) -> Literal["head", "model"]:
    """Which kind `spec.draft` is. Raises `StartupError` if it cannot draft for the model."""
    draft = spec.draft
    assert draft
    if Repo.holding(draft.path) and not draft.path.exists():
        raise StartupError(f"The drafter {draft.name} is not downloaded. Run `lungfish pull {draft.name}`.")
    if problem := folder_problem(draft.path):
        raise StartupError(f"The drafter {draft.name} cannot be used. {problem}")
    model, drafter = read_metadata(spec.path).config, read_metadata(draft.path).config
    _require_whole_weights(draft)
    if drafter.get("model_type") == HEAD_TYPE or (_same_model(model, drafter) and head_tensors(draft.path)):
        _require_matching_head(spec.name, model, draft.name, drafter)
        return "head"
    step = f"Name a smaller chat model of the same family as {spec.name}, {OR_NONE}"
    if is_encoder(drafter) or task_of(draft.path) != "chat":
        raise StartupError(f"The drafter {draft.name} is for {task_of(draft.path)}, and writes no text. {step}")
    if difference := vocabularies.difference(spec.path, draft.path, home):
        raise StartupError(f"The drafter {draft.name} needs the vocabulary of {spec.name}, but {difference}. {step}")
    return "model"


def draft_size(spec: ModelSpec) -> int:
    """The bytes of weights that loading the drafter reads. 0 without one, or if its files cannot be read."""
    return part.size if (part := _part_of(spec)) else 0


def required_drafter(spec: ModelSpec) -> Metadata | None:
    """What an estimate of memory must count beside the model. An optional head takes only what is left."""
    return _part_of(spec) if spec.draft and spec.draft.required else None


def required_size(spec: ModelSpec) -> int:
    """The bytes of all the weights without which the model does not start."""
    drafter = required_drafter(spec)
    return weights_size(spec.path, spec.adapter) + (drafter.size if drafter else 0)


def loaded_part(model: Config, drafter: Metadata, folder: Path | None) -> Metadata:
    """What is loaded of a drafter, as a model of its own. `folder` is None until it is downloaded."""
    one_layer = text_config(model) | {"text_config": None, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    if drafter.config.get("model_type") == HEAD_TYPE:
        return Metadata(one_layer, drafter.size)
    if not _same_model(model, drafter.config):
        return drafter
    if not folder:
        layers = text_config(model).get("num_hidden_layers")
        return Metadata(one_layer, drafter.size // layers) if isinstance(layers, int) and layers > 0 else drafter
    size = sum(size for tensors in head_tensors(folder).values() for size in tensors.values())
    return Metadata(one_layer, size) if size else drafter


def _part_of(spec: ModelSpec) -> Metadata | None:
    if spec.draft:
        with suppress(StartupError):  # Its runner will say what is wrong.
            return loaded_part(read_metadata(spec.path).config, read_metadata(spec.draft.path), spec.draft.path)
    return None


def _same_model(model: Config, checkpoint: Config) -> bool:
    """Whether a head in that checkpoint would be the model's. Some small dense models are as wide as a sparse one."""
    if not all(it.get("model_type") in HEAD_FAMILIES for it in (model, checkpoint)):
        return False
    shape = ("hidden_size", "num_hidden_layers")
    return all(text_config(model).get(key) == text_config(checkpoint).get(key) for key in shape)


def _require_whole_weights(draft: DraftSpec) -> None:
    for file in draft.path.glob(WEIGHT_FILES):
        try:
            tensor_sizes(file)
        except OSError as error:
            raise unreadable(file, error) from None
        except ValueError as error:
            raise StartupError(f"The drafter's {file} is damaged: {error}. Download it again, {OR_NONE}") from None


def _require_matching_head(model_name: str, model: Config, head_name: str, head: Config) -> None:
    if model.get("model_type") not in HEAD_FAMILIES:
        raise StartupError(
            f"{head_name} is an MTP head for Qwen3.5, 3.6 or 3.8, and {model_name} is of type "
            f"{model.get('model_type')}. Name a smaller model of its own family, {OR_NONE}"
        )
    for key, what in (("hidden_size", "width"), ("vocab_size", "vocabulary")):
        if (its := text_config(head).get(key)) != (wanted := text_config(model).get(key)) and its is not None:
            raise StartupError(
                f"The head {head_name} has a {what} of {its}, and {model_name} of {wanted}. "
                f"Name the head that was made for this model, {OR_NONE}"
            )
