"""Write a release's folder at a tiny size: its config's keys, its tensors' names, its tokenizer."""

import base64
import importlib.util
import itertools
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from checks.releases.facts import CONFIGS, RELEASES
from checks.releases.formats import quantise

VOCABULARY, BYTES, LAYERS = 512, 256, 6
# FP8's blocks keep their 128 x 128, so a weight has several, and the latents' last one is short.
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 160}
_SIZES |= {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 64, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}
_SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8)
_SIZES |= dict.fromkeys(("num_experts_per_tok", "experts_per_token"), 2)
_SIZES |= {"q_lora_rank": 48, "kv_lora_rank": 128, "qk_rope_head_dim": 16}
_SIZES |= {"qk_nope_head_dim": 24, "v_head_dim": 40, "sliding_window": 20}
_SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SIZES |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "max_window_layers": LAYERS}
_TOWER = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
_TOWER |= {"num_heads": 2, "num_attention_heads": 2, "head_dim": 16, "out_hidden_size": 256}
_MARK = re.compile(r"<\|\w+\|>|<\uff5c[^<>]+\uff5c>|\[/?[A-Z_]+\]|<\w+_of_\w+>")
_PLAIN_MARK = re.compile(r"</?(think|tool_call|tool_response|arg_key|arg_value)>")


def template_of(chat):
    if "{" in chat.template:
        return chat.template
    copies = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return (copies / f"{chat.template}.jinja").read_text()


def _added_tokens(chat):
    """They follow the bytes. Those of the facts come first, in their order."""
    text = template_of(chat) + chat.reply
    special = dict.fromkeys([*chat.tokens.values(), "<bos>", *_MARK.findall(text)], True)
    return special | {mark[0]: False for mark in _PLAIN_MARK.finditer(text)}


def _tiny_ids(ids, chat):
    """An id that the facts do not name becomes one past the tokenizer's end."""
    if isinstance(ids, list | tuple):
        return [_tiny_ids(each, chat) for each in ids]
    known = list(chat.tokens)
    return BYTES + known.index(ids) if ids in known else VOCABULARY - 1 - ids % 64


def _shrunk(config, chat):
    small = {}
    for key, value in config.items():
        if key == "text_config":  # Gemma's leaves these to transformers' defaults
            value = _shrunk({"vocab_size": 1, "head_dim": 1} | value, chat)
        elif key == "vision_config":
            value = {
                name: [0][: len(own)] if name.endswith("_indexes") else _TOWER.get(name, own)
                for name, own in value.items()
            }
        elif value is not None and re.search("token_(id|index)$", key):
            value = _tiny_ids(value, chat)
        elif key == "layer_types":
            value = value[:LAYERS]
        elif key in ("n_group", "topk_group"):
            value = max(value // 2, 1)
        elif isinstance(value, dict) and "mrope_section" in value:
            share = 4 if "partial_rotary_factor" in value else 1
            value = value | {"mrope_section": [8 // share, 12 // share, 12 // share]}
        elif isinstance(value, dict) and "llama_4_scaling_beta" in value:  # so that queries grow
            value = value | {"original_max_position_embeddings": 16, "factor": 256.0}
        elif value:
            value = _SIZES.get(key, value)
        small[key] = value
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if small.get("model_type") == "ministral3":
        small["max_position_embeddings"] = 4096
    return small


def plain_config(raw):
    """As transformers needs it for the widened weights, without the maker's own code."""
    raw = {k: x for k, x in raw.items() if k not in ("quantization_config", "auto_map")}
    raw = json.loads(json.dumps(raw).replace('"kimi_k2"', '"deepseek_v3"'))
    return AutoConfig.for_model(**raw)


def kind_of(raw):
    return AutoModelForImageTextToText if "vision_config" in raw else AutoModelForCausalLM


def _multi_token_head(live, raw):
    """The further layer, which transformers' models lack."""
    text = raw.get("text_config", raw)
    count, hidden = text["num_hidden_layers"], text["hidden_size"]
    embedding = next(x for name, x in live.items() if "embed_tokens" in name)
    joiner, norm = embedding.new_ones(hidden, 2 * hidden), embedding.new_ones(hidden)
    last = {n.partition(mark)[2]: x for n, x in live.items() if (mark := f"s.{count - 1}.") in n}
    if text.get("num_nextn_predict_layers"):
        last |= {"eh_proj.weight": joiner, "embed_tokens.weight": embedding}
        last |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
        last["shared_head.head.weight"] = embedding
        return {f"model.layers.{count}.{name}": x for name, x in last.items()}
    if "linear_conv_kernel_dim" in text:
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        own = {"fc.weight": joiner} | {f"{name}.weight": norm for name in norms}
        return {
            f"mtp.{n}": x for n, x in (own | {f"layers.0.{n}": x for n, x in last.items()}).items()
        }
    return {}


def _experts_as_published(name, tensor, style):
    prefix, _, part = name.rpartition(".")
    if style == "mixtral":
        name, prefix = (x.replace(".mlp.", ".block_sparse_moe.") for x in (name, prefix))
    if part not in ("gate_up_proj", "down_proj") or style == "fused":
        return {name: tensor}
    if style == "transposed":
        return {name: tensor.mT}
    gate, up, down = ("w1", "w3", "w2") if style == "mixtral" else ("gate_proj", "up_proj", part)
    parts = [down] if part == "down_proj" else [gate, up]
    return {
        f"{prefix}.{index}.{own}.weight": piece
        for index, expert in enumerate(tensor)
        for own, piece in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def published_tensors(release, raw, seed=0):
    """Return the files' tensors with random values, and the same with quantised ones widened."""
    torch.manual_seed(seed)
    network, live = kind_of(raw).from_config(plain_config(raw)), {}
    for name, tensor in network.state_dict().items():
        noise = torch.randn_like(tensor, dtype=torch.float32)
        noise = 0.06 * noise if tensor.ndim > 1 else 0.2 * noise + ("norm" in name) * tensor
        is_wide = name.endswith(("A_log", "linear_attn.norm.weight", "e_score_correction_bias"))
        live[name] = (noise - 3 * name.endswith("A_log")).to(
            torch.float32 if is_wide else torch.bfloat16
        )
    if network.config.tie_word_embeddings and not release.has_own_head:
        del live["lm_head.weight"]
        if release.stores_tied_head:
            live["lm_head.weight"] = live["model.embed_tokens.weight"]
    stored, widened = {}, {}
    for item in (live | _multi_token_head(live, raw)).items():
        for name, tensor in _experts_as_published(*item, release.experts).items():
            for rename in release.renames:
                name = re.sub(*rename, name)
            own, scheme = {name: tensor}, raw.get("quantization_config")
            if scheme and re.search(release.quantised, name) and not re.search("vis", name):
                own, tensor = quantise(name, tensor.contiguous(), scheme)
            stored |= own
            widened[name] = tensor
    return stored, widened


def write_weights(folder, tensors, files=3):
    """Neighbours go into different files, as a weight and its scales sometimes do."""
    names = (f"model-{k + 1:05}-of-{files:05}.safetensors" for k in range(files))
    where = dict(zip(tensors, itertools.cycle(names)))
    for file in set(where.values()):
        own = {n: x.contiguous().clone() for n, x in tensors.items() if where[n] == file}
        save_file(own, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": where}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def byte_tokenizer(chat):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = Tokenizer(models.BPE({piece: byte for byte, piece in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    for text, special in _added_tokens(chat).items():
        backend.add_tokens([AddedToken(text, special=special, normalized=False)])
    eos = next(iter(chat.tokens.values()))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, bos_token="<bos>")


def _write_tokenizer(folder, chat, is_tiktoken):
    byte_tokenizer(chat).save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    if is_tiktoken:
        (folder / "tokenizer.json").unlink()
        lines = (base64.b64encode(bytes([k])) + b" %d\n" % k for k in range(BYTES))
        (folder / "tiktoken.model").write_bytes(b"".join(lines))
        added = enumerate(_added_tokens(chat).items(), BYTES)
        config |= {
            "tokenizer_class": "TikTokenTokenizer",
            "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
            "added_tokens_decoder": {k: {"content": x, "special": y} for k, (x, y) in added},
        }
    files = {"tokenizer_config.json": config}
    if chat.template_file.endswith(".json"):
        files.setdefault(chat.template_file, {})["chat_template"] = template_of(chat)
    else:
        (folder / chat.template_file).write_text(template_of(chat))
    if chat.ends:
        files["generation_config.json"] = {"eos_token_id": _tiny_ids(chat.ends, chat)}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def write_release(name, folder, seed=0):
    """Returns transformers' reading of the same tensors, widened by their library, in float32."""
    release, folder = RELEASES[name], Path(folder)
    raw = _shrunk(CONFIGS[name], release.chat)
    stored, widened = published_tensors(release, raw, seed)
    (twin := folder / "widened").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(raw))
    plain_config(raw).save_pretrained(twin)
    write_weights(folder, stored)
    write_weights(twin, widened)
    _write_tokenizer(folder, release.chat, is_tiktoken=raw["model_type"] == "kimi_k2")
    oracle, loading = kind_of(raw).from_pretrained(
        twin,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not loading["missing_keys"], loading["missing_keys"]
    return oracle
