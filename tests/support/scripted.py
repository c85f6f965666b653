"""Real llama models that recite a script, under the chat template of a real model.

The layers add nothing to a token's one-hot embedding, and the head maps each token of a script to the next. After any
other token a script starts: one attention head looks for cues in the context, and so chooses which. A vision
tower makes every image one more cue.
"""

import hashlib
import importlib.util
import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

from tests.support.models import cached, tiny_model
from tests.support.syntaxes import BAR, DSML, FAMILIES, M3, deepseek

_CHATML = {"special": ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]}
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# The first special token ends a turn.
_FAMILIES = {
    "qwen": _CHATML | {"added": _TAGS},
    "nemotron": _CHATML | {"added": _TAGS},
    "smol": _CHATML,
    "glm": {
        "special": ["<|user|>", "<|observation|>", "<|assistant|>", "<|system|>", "[gMASK]", "<sop>"],
        "added": [*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    },
    "gemma": {
        "special": [
            *("<turn|>", "<|turn>", "<bos>", "<|think|>", "<|channel>", "<channel|>", '<|"|>', "<|tool>", "<tool|>"),
            *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
        ]
    },
    "gptoss": {
        "special": ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
    },
    "llama": {"special": ["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<bos>"]},
    "mistral": {"special": ["</s>", "<bos>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]"]},
    "deepseek": {
        "special": [deepseek("end of sentence"), f"<{BAR}User{BAR}>", f"<{BAR}Assistant{BAR}>"],
        "added": [DSML, *_TAGS[:2], *map(deepseek, ("tool calls begin", "tool call begin", "tool sep"))],
    },
    "minimax_m2": {"special": ["[e~["], "added": ["<minimax:tool_call>", *_TAGS[:2]]},
    "minimax_m3": {"special": ["[e~[", M3], "added": ["<mm:think>", "</mm:think>"]},
    "kimi": {"special": ["<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>", "<|tool_call_begin|>"]},
    "lfm": {"special": [*_CHATML["special"], "<|tool_call_start|>", "<|tool_call_end|>"]},
    "muse": {"special": ["<|eot|>", "<|eom|>", "<|start|>", "<|message|>"]},
    "": _CHATML,
}
_HEAD = 32  # The size of the one attention head, and so a bound on the number of cues.
_IMAGE = "an-image-from-the-tower"  # The cue whose embedding a tower writes.
_TOWER_TOKENS = 8  # That `with_tower` adds.


def real_template(name):
    """A chat template as the trl package ships it, such as qwen3, qwen3_8, qwen3_coder, glm4_7, gemma4_v5 or gptoss."""
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def scripted_model(reply, template="qwen3", *, cues=None, on_image=None, context=131072):
    """The folder of a model that answers `reply`, exactly as written, and ends its turn.

    `cues` maps a word to the reply to give instead when that word is anywhere in the prompt. A later cue beats an
    earlier one. For a tool loop, let a word of the call's own arguments be the cue for the final answer.
    A reply is a string, which is cut into short tokens, or a list of its tokens, no two of which are alike.
    With `on_image` the model is a SmolVLM, and that is its reply when its tower's output is in the prompt.
    """
    scripts = {"": reply} | (cues or {}) | ({_IMAGE: on_image} if on_image else {})
    arguments = [_own_digest(), list(scripts.items()), template, context]
    text = cached("scripted", arguments, lambda folder: _build(folder, scripts, template, context))
    if not on_image:
        return text
    from tests.support.vision import with_tower  # It needs the extra.

    towered = with_tower(text)
    return cached("scripted-vision", [str(towered)], lambda folder: _make_images_a_cue(folder, towered))


def templated_model(template):
    """The folder of a model with random weights, a real template and its control tokens."""

    def build(folder):
        source = tiny_model("llama")
        shutil.copy(source / "model.safetensors", folder)
        config = json.loads((source / "config.json").read_text())
        eos = write_tokenizer(folder, template).token_to_id(_family(template)["special"][0])
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": eos}))

    return cached("templated", [_own_digest(), template], build)


def write_tokenizer(folder, template, *, pieces=(), words=()):
    """A token a byte, and the control tokens of the template's family.

    `pieces` are tokens that a model can write but that no text is encoded as. `words` are tokens in any text.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    spelling = _byte_spellings()
    listed = dict.fromkeys([*spelling, *("".join(spelling[byte] for byte in piece.encode()) for piece in pieces)])
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(listed)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    family = _family(template)
    tokenizer.add_special_tokens(family["special"])
    tokenizer.add_tokens([*family.get("added", []), *words])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": family["special"][0]}
    config |= {"bos_token": "<bos>"} if "<bos>" in family["special"] else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    is_ours = template in FAMILIES and FAMILIES[template].prompt is not None
    (folder / "chat_template.jinja").write_text(FAMILIES[template].template() if is_ours else real_template(template))
    return tokenizer


def _own_digest():
    return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def _family(template):
    return next(family for name, family in _FAMILIES.items() if template.startswith(name))


def _byte_spellings():
    from tokenizers import pre_tokenizers

    alphabet, stand_ins = set(pre_tokenizers.ByteLevel.alphabet()), iter(range(256, 512))
    return [chr(byte) if chr(byte) in alphabet else chr(next(stand_ins)) for byte in range(256)]


def _cut(text, used):
    """Pieces that no script has used, and that no prompt holds: a token can have only one successor."""
    pieces, start = [], 0
    while start < len(text):
        end = next((end for end in range(start + 3, len(text) + 1) if text[start:end] not in used), None)
        if end is None:
            # What is left is too short or is taken, so it joins the piece before it.
            assert pieces, f"two scripts cannot both be {text!r}"
            start -= len(pieces.pop())
            end = len(text)
            if text[start:] in used:
                continue
        pieces.append(text[start:end])
        used.add(text[start:end])
        start = end
    return pieces


def _build(folder, scripts, template, context):
    import mlx.core as mx
    import numpy as np

    family, cues = _family(template), list(scripts)[1:]
    assert len(scripts) < _HEAD and all(re.fullmatch(r"[\w -]{2,}", cue) for cue in cues)  # noqa: PT018
    used = {*family["special"], *family.get("added", []), *cues}
    chains = [_cut(script, used) if isinstance(script, str) else script for script in scripts.values()]
    pieces = [piece for chain in chains for piece in chain]
    assert len(set(pieces)) == len(pieces), "a token stands twice in the scripts"
    control = {*family["special"], *family.get("added", [])}
    tokenizer = write_tokenizer(folder, template, pieces=[it for it in pieces if it not in control], words=cues)
    spelling, eos = _byte_spellings(), tokenizer.token_to_id(family["special"][0])

    def token(piece):
        return tokenizer.token_to_id(piece if piece in control else "".join(spelling[byte] for byte in piece.encode()))

    # Channels: 0 is set in every token, then one for each cue, one for each cue that was found, one for each piece.
    cue_at, found_at, piece_at = 0, len(scripts), 2 * len(scripts)
    size, hidden = tokenizer.get_vocab_size(), -(-(piece_at + len(pieces) + 1) // _HEAD) * _HEAD
    heads = 1
    if _IMAGE in scripts:  # mlx-vlm takes a head to be its share of the width, so idle heads fill the rest.
        size, heads = size + _TOWER_TOKENS, hidden // _HEAD
    embed, head = np.zeros((size, hidden)), np.zeros((size, hidden))
    query, key, value = (np.zeros((rows, hidden)) for rows in (heads * _HEAD, _HEAD, _HEAD))
    out = np.zeros((hidden, heads * _HEAD))
    unit = (2 / hidden) ** 0.5  # Undoes the norm of an embedding, in which two channels are set.
    embed[:, 0] = embed[:, -1] = 1
    slowest = _HEAD // 2 - 1  # The rotary embedding all but leaves this dimension alone.
    query[slowest, 0] = unit * _HEAD**0.5
    for rank, cue in enumerate(cues, 1):
        embed[tokenizer.token_to_id(cue), [-1, cue_at + rank]] = 0, 1
        key[slowest, cue_at + rank], value[rank, cue_at + rank], out[found_at + rank, rank] = 30 * rank * unit, unit, 1
    channels = iter(range(piece_at, hidden))
    for rank, chain in enumerate(chains):
        tokens = [*map(token, chain), eos]
        head[tokens[0], found_at + rank if rank else 0] += 2 if rank else 1
        for current, following in pairwise(tokens):
            embed[current, [-1, channel := next(channels)]] = 0, 1
            head[following, channel] += 5

    layer = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": value, "self_attn.o_proj": out}
    layer |= {"mlp.gate_proj": np.zeros((32, hidden)), "mlp.up_proj": np.zeros((32, hidden))}
    layer |= {"mlp.down_proj": np.zeros((hidden, 32))}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), np.ones(hidden))
    weights = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    weights |= {"model.embed_tokens": embed, "model.norm": np.ones(hidden), "lm_head": head * 60 * unit}
    arrays = {f"{name}.weight": mx.array(weight.astype(np.float32)) for name, weight in weights.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "mlx"})
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": hidden, "intermediate_size": 32}
    config |= {"num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": _HEAD}
    config |= {"rms_norm_eps": 1e-9, "rope_theta": 1e12, "max_position_embeddings": context, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False, "eos_token_id": eos}))


def _make_images_a_cue(folder, towered):
    """The tower's last norm gives ones for any image, and the connector makes those the cue's embedding."""
    import mlx.core as mx
    from tokenizers import Tokenizer

    shutil.copytree(towered, folder, dirs_exist_ok=True)
    weights = mx.load(str(towered / "model.safetensors"))
    token = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(_IMAGE)
    cue = weights["model.text_model.embed_tokens.weight"][token]
    norm, connector = "vision_model.post_layernorm", "connector.modality_projection.proj.weight"
    ones = mx.ones_like(weights[f"{norm}.bias"])
    weights |= {f"{norm}.weight": 0 * ones, f"{norm}.bias": ones}
    inputs = weights[connector].shape[1]
    weights[connector] = mx.outer(cue, mx.ones(inputs) / inputs)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
