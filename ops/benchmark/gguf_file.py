"""Writes a Llama-style checkpoint with a byte-level tokenizer as GGUF, so that llama.cpp runs the same weights."""

import json
import subprocess
from pathlib import Path

# llama.cpp's formats that cost what MLX's do: 4.5 and 8.5 bits a weight.
QUANTISED = {4: "Q4_0", 8: "Q8_0"}
PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm"}


class Unconvertible(Exception):
    pass


def convert(model: Path, target: Path) -> Path:
    import gguf
    import mlx.core as mx
    import numpy as np

    config = json.loads((model / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling") or config.get("quantization"):
        raise Unconvertible("only plain, unquantised llama checkpoints are converted; pass --gguf")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, model, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(model.glob("*.safetensors")):
        for name, weight in mx.load(str(shard)).items():
            array = np.array(weight.astype(mx.float16 if weight.ndim == 2 else mx.float32))
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring features, where the checkpoint rotates a head's two halves.
                array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantise(source: Path, bits: int, tools: Path) -> Path:
    target = source.with_stem(QUANTISED[bits])
    # Without --pure the head keeps more bits than MLX gives it, which slows every step.
    command = [tools / "llama-quantize", "--pure", source, target, QUANTISED[bits]]
    subprocess.run(command, check=True, capture_output=True)
    return target


def _add_tokenizer(writer, model: Path, config: dict) -> None:
    import gguf

    tokenizer = json.loads((model / "tokenizer.json").read_text())
    stages = tuple(stage["type"] for stage in (tokenizer["pre_tokenizer"] or {}).get("pretokenizers", ()))
    if stages not in PRE_TOKENIZERS:
        raise Unconvertible("only SmolLM's kind of tokenizer is converted; pass --gguf")
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    kinds = [gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL for index in range(len(tokens))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[stages])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := json.loads((model / "tokenizer_config.json").read_text()).get("chat_template"):
        writer.add_chat_template(template)
