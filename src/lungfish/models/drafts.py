"""Whether a drafter suits its model, and what loading it reads, told from their files."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lungfish.errors import StartupError, unreadable
from lungfish.model_files import WEIGHT_FILES, is_encoder, text_config
from lungfish.models import vocabularies
from lungfish.models.heads import HEAD_FAMILIES, HEAD_TYPE, head_tensors, tensor_sizes
from lungfish.models.tasks import task_of
from lungfish.models.weights import folder_problem, read_metadata
from lungfish.settings import DraftSpec, ModelSpec

Config = dict[str, Any]

_OR_NONE = "or use --draft none."


def check_draft(spec: ModelSpec, home: Path) -> Literal["head", "model"]:
    """Which kind `spec.draft` is. Raises `StartupError` if it cannot draft for the model."""
    draft = spec.draft
    assert draft
    if problem := folder_problem(draft.path):
        raise StartupError(f"The drafter {draft.name} cannot be used. {problem}")
    model, drafter = read_metadata(spec.path).config, read_metadata(draft.path).config
    _require_whole_weights(draft)
    if drafter.get("model_type") == HEAD_TYPE or _holds_head_of(model, drafter, draft.path):
        _require_matching_head(spec.name, model, draft.name, drafter)
        return "head"
    step = f"Name a smaller chat model of the same family as {spec.name}, {_OR_NONE}"
    if is_encoder(drafter) or task_of(draft.path) != "chat":
        raise StartupError(f"The drafter {draft.name} is for {task_of(draft.path)}, and writes no text. {step}")
    if difference := vocabularies.difference(spec.path, draft.path, home):
        raise StartupError(f"The drafter {draft.name} needs the vocabulary of {spec.name}, but {difference}. {step}")
    return "model"


def draft_size(spec: ModelSpec) -> int:
    """The bytes of weights that loading the drafter reads. 0 without one, or if its files cannot be read."""
    with suppress(OSError, StartupError):
        if spec.draft:
            return size_beside(read_metadata(spec.path).config, spec.draft.path)
    return 0


def size_beside(model: Config, folder: Path) -> int:
    """The same, for a model of which only the config need be here. Raises `StartupError`."""
    drafter = read_metadata(folder)
    if _holds_head_of(model, drafter.config, folder):
        return sum(size for tensors in head_tensors(folder).values() for size in tensors.values())
    return drafter.size


def _holds_head_of(model: Config, checkpoint: Config, folder: Path) -> bool:
    """Whether it is the model itself, or its original. Some small dense models are as wide as a large sparse one."""
    if not all(it.get("model_type") in HEAD_FAMILIES for it in (model, checkpoint)):
        return False
    shape = ("hidden_size", "num_hidden_layers")
    alike = all(text_config(model).get(key) == text_config(checkpoint).get(key) for key in shape)
    return alike and bool(head_tensors(folder))


def _require_whole_weights(draft: DraftSpec) -> None:
    for file in draft.path.glob(WEIGHT_FILES):
        try:
            tensor_sizes(file)
        except OSError as error:
            raise unreadable(file, error) from None
        except ValueError as error:
            raise StartupError(f"The drafter's {file} is damaged: {error}. Download it again, {_OR_NONE}") from None


def _require_matching_head(model_name: str, model: Config, head_name: str, head: Config) -> None:
    if model.get("model_type") not in HEAD_FAMILIES:
        raise StartupError(
            f"{head_name} is an MTP head for Qwen3.5, 3.6 or 3.8, and {model_name} is of type "
            f"{model.get('model_type')}. Name a smaller model of its own family, {_OR_NONE}"
        )
    for key, what in (("hidden_size", "width"), ("vocab_size", "vocabulary")):
        if (its := text_config(head).get(key)) != (wanted := text_config(model).get(key)) and its is not None:
            raise StartupError(
                f"The head {head_name} has a {what} of {its}, and {model_name} of {wanted}. "
                f"Name the head that was made for this model, {_OR_NONE}"
            )
