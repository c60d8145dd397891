"""Tiny random models, and transformers in float32 as the oracle."""

import functools
import itertools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from checks.oracle import gap, logits_of, logprobs_of, random_ids  # noqa: F401

BOS, EOS, END_TURN = 0, 1, 2
VOCAB = 300  # past the tokenizer's end, as real vocabularies are
MERGES = [("<", "/"), ("a", "n"), ("s", "w"), ("e", "r"), ("an", "sw"), ("answ", "er"), (">", "Ċ")]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOL_TEMPLATE = TEMPLATE.replace(
    "{{ bos_token }}",
    "{{ bos_token }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}",
).replace("<|end|>", "{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}<|end|>")


@functools.cache
def tokenizer():
    """Byte-level, with a few merges. It adds a BOS, and so does its chat template."""
    pieces = ["<s>", "</s>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [left + right for left, right in MERGES]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(pieces[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def make_model(family="qwen2", seed=0, **changes):
    """Attention is sharp, so that a wrong position or window changes the result a lot."""
    fields = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 65536,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields | changes))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        spread = 0.2 if "q_proj" in name or "k_proj" in name else 0.12
        parameter.data = 1 + 0.2 * noise if "norm" in name else spread * noise
    model.generation_config = GenerationConfig(eos_token_id=[EOS, END_TURN])
    return model.float().eval()


def save_model(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return str(folder)


def rounded(model, dtype):
    """Only the parameters: `model.to` would also round the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    return model


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def scripted(model, script):
    """Weights under which each token of `script` is followed by the next. No token may repeat."""
    weights = weights_of(model)
    for name, tensor in weights.items():
        if "o_proj" in name or "down_proj" in name or "lm_head" in name:
            tensor.zero_()
    weights["model.norm.weight"].fill_(1)
    embedding = weights["model.embed_tokens.weight"].zero_().add_(1e-3)
    for slot, (token, following) in enumerate(itertools.pairwise(script)):
        embedding[token, slot] = 1
        weights["lm_head.weight"][following, slot] = 5
    return weights
