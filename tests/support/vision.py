"""Tiny random vision models: a language model of `models.py`, with a tower in the form that mlx-vlm loads."""

import base64
import json
import shutil
from importlib import import_module
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.models import EOS, VOCABULARY, cached, tiny_model

TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
_ROPE = {"type": "default", "mrope_section": [3, 3, 2], "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_GEMMA_ROPE = {
    "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
    "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
}
GEMMA_TOKENS = 40
# As gemma-4-e4b is.
_GEMMA = {"tie_word_embeddings": True, "rope_parameters": _GEMMA_ROPE, "use_double_wide_mlp": False}
# As gemma-4-26b-a4b is. mlx-vlm lets an image see ahead in every layer, which in the last one changes no later token.
_MUTUAL = _GEMMA | {"use_bidirectional_attention": "vision", "sliding_window": 48, "sliding_window_pattern": 4}
_MUTUAL |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
KINDS = ("qwen3_5", "qwen3_5_moe", "gemma4", "gemma4-mutual", "idefics3")


def vision_model(kind):
    if kind.startswith("qwen"):
        text = tiny_model(kind, rope_parameters=_ROPE, linear_conv_kernel_dim=4)
    elif kind.startswith("gemma"):
        text = tiny_model("gemma4_text", **_MUTUAL if kind.endswith("mutual") else _GEMMA)
    else:
        text = tiny_model("llama", head_dim=16)  # mlx-vlm takes a head to be its share of the width.
    return with_tower(text)


def with_tower(text):
    """From the folder of a Qwen3.5, a Gemma 4 or a Llama, which becomes a SmolVLM. Its vocabulary needs spare ids."""
    return cached("vision", [str(text), Path(__file__).read_text()], lambda folder: _build(folder, text))


def picture(seed=0, size=(72, 40)):
    """Smooth, so that it is much the same after a lossy format."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def file_of(image, format="PNG", **options):
    file = BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encoded(image, format="PNG", **options):
    return base64.b64encode(file_of(image, format, **options)).decode()


def mlx_vlm_greedy(folder, messages, images, length):
    """The prompt, and the reply's tokens with their log-probabilities. In `messages`, an image is {"type": "image"}."""
    from mlx_vlm import load, prepare_inputs
    from mlx_vlm.generate import generate_step

    model, processor = load(str(folder))
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = dict(prepare_inputs(processor, images=images, prompts=text))
    ids, pixels, mask = (inputs.pop(name) for name in ("input_ids", "pixel_values", "attention_mask"))
    steps = generate_step(ids, model, pixels, mask, max_tokens=length, temperature=0, **inputs)
    return ids[0].tolist(), [(token, scores[token].item()) for token, scores in steps]


def _build(folder, text):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from tokenizers import Tokenizer

    shutil.copytree(text, folder, dirs_exist_ok=True)
    inner = json.loads((text / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def added(*spellings):
        tokenizer.add_special_tokens(list(spellings))
        return [tokenizer.token_to_id(it) for it in spellings]

    family = {"llama": _idefics, "gemma4_text": _gemma}.get(inner["model_type"], _qwen)
    config, processor, settings, rename = family(inner, added)
    config = {"text_config": inner, "vocab_size": inner["vocab_size"], "eos_token_id": inner["eos_token_id"]} | config
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | settings | {"pad_token": "<|im_end|>"}
    if "IMAGE" in settings and inner["eos_token_id"] == EOS and inner["vocab_size"] == VOCABULARY:
        settings["chat_template"] = TEMPLATE.replace("IMAGE", settings["IMAGE"])
    for name, content in (("config", config), ("tokenizer_config", settings), *processor.items()):
        (folder / f"{name}.json").write_text(json.dumps(content))

    module = import_module(f"mlx_vlm.models.{config['model_type']}")
    parts = {"text_config": module.TextConfig, "vision_config": module.VisionConfig}
    whole = module.ModelConfig.from_dict(json.loads(json.dumps(config)))
    for name, part in parts.items():
        setattr(whole, name, part.from_dict(json.loads(json.dumps(config[name]))))
    weights = {rename(name): array for name, array in mx.load(str(text / "model.safetensors")).items()}
    dice = np.random.default_rng(0)
    for name, default in tree_flatten(module.Model(whole).parameters()):
        if not name.startswith("language_model"):
            noise = dice.standard_normal(default.shape, np.float32)
            weights[name] = (
                default + 0.1 * mx.array(noise) if default.ndim < 2 else mx.array(noise / default[0].size ** 0.5)
            )
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})


def _qwen(text, added):
    marks = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
    tower = _TOWER | {"model_type": text["model_type"], "depth": 2, "num_heads": 2, "num_position_embeddings": 16}
    tower |= {"out_hidden_size": text["hidden_size"], "spatial_merge_size": 2, "deepstack_visual_indexes": []}
    config = {"model_type": text["model_type"], "vision_config": tower} | dict(zip(names, added(*marks), strict=True))
    processor = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 160 * 160}}
    return config, {"preprocessor_config": processor}, {"IMAGE": "".join(marks[:3])}, str


def _gemma(text, added):
    marks = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    tower = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = {"model_type": "gemma4", "vision_config": tower | {"position_embedding_size": 256, "standardize": True}}
    config |= {f"{name}_id": token for name, token in zip(marks, added(*marks.values()), strict=True)}
    processor = {"image_processor": {"patch_size": 4, "max_soft_tokens": GEMMA_TOKENS}}
    settings = {"IMAGE": marks["image_token"], "extra_special_tokens": marks}
    return config, {"processor_config": processor}, settings, "language_model.{}".format


def _idefics(text, added):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    pad, *_ = added("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles)
    tower = _TOWER | {"model_type": "idefics3", "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
    config = {"model_type": "idefics3", "vision_config": tower, "image_token_id": pad, "scale_factor": 2}
    processor = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 64}}
    processor |= {"max_image_size": {"longest_edge": 32}}
    files = {"preprocessor_config": processor, "processor_config": {"image_seq_len": 16}}
    return config, files, {"IMAGE": "<image>"}, lambda name: name.replace("model.", "model.text_model.", 1)
