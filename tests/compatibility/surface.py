"""What a release shows its users, as plain data: Python names, flags, and sampled bits."""

import contextlib
import dataclasses
import inspect
import io
import json
import re

import rollout
import trainer_bridge
from rollout import errors
from rollout.checkpoint import Checkpoint
from rollout.cli import main
from tests.support.local import Local
from tests.support.models import random_ids, tokenizer

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 1,
    "dtype": "bfloat16",
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 20},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": WINDOWED | {"rope_parameters": YARN | {"rope_theta": 1e4}},
    "qwen3": WINDOWED | {"head_dim": 24, "tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "mlp_only_layers": [0],
    },
}


def write_model(folder, family="llama", **changes):
    """A config and a tokenizer. `--load-format dummy` makes the same weights at every start."""
    tokenizer().save_pretrained(folder)
    config = SIZES | {"model_type": family} | FAMILIES.get(family, {}) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def sampled_bits(folder, family):
    local = Local(write_model(folder, family), load_format="dummy")
    tokens = local.generate(random_ids(40), sampling_seed=3, temperature=0.1, max_new_tokens=6)
    return [[token.id, token.logprob] for token in tokens]


def _parameters(function):
    """Names, kinds and defaults. Annotations name modules, which are not part of the promise."""
    bare = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def describe_class(kind):
    if inspect.isfunction(kind):
        return {"()": _parameters(kind)}
    if dataclasses.is_dataclass(kind):
        found = {"fields": [f.name for f in dataclasses.fields(kind) if f.name[0] != "_"]}
    else:
        found = {} if issubclass(kind, Exception) else {"()": _parameters(kind)}
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if name[0] != "_" or name in ("__enter__", "__aenter__", "__len__"):
            found[name] = _parameters(member) if inspect.isfunction(member) else "attribute"
    return found


def python_names():
    found = {
        f"{package.__name__}.{name}": describe_class(getattr(package, name))
        for package in (rollout, trainer_bridge)
        for name in package.__all__
    }
    found["rollout.checkpoint.Checkpoint"] = describe_class(Checkpoint)
    for name, kind in vars(errors).items():
        if isinstance(kind, type) and issubclass(kind, errors.RolloutError):
            bases = [base.__name__ for base in kind.__mro__]
            found[f"rollout.errors.{name}"] = {"status": kind.status, "bases": bases}
    return found


def flags():
    found = {}
    for command in ("serve", "run"):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        usage = " ".join(text.getvalue().partition("\n\n")[0].split())
        found[command] = dict(re.findall(r"\[(--[\w-]+) ?([^\]]*)", usage))
    return found


def routes(server):
    """Each route's methods, with the fields of its body."""
    description = server.get("/openapi.json")

    def fields(schema):
        if "$ref" in schema:
            return fields(description["components"]["schemas"][schema["$ref"].split("/")[-1]])
        parts = schema.get("allOf", []) + schema.get("anyOf", [])
        return {*schema.get("properties", ()), *(name for part in parts for name in fields(part))}

    def body(operation):
        content = operation.get("requestBody", {}).get("content", {})
        return dict.fromkeys(sorted(fields(content.get("application/json", {}).get("schema", {}))))

    paths = description["paths"].items()
    return {f"{verb} {path}": body(each) for path, verbs in paths for verb, each in verbs.items()}
