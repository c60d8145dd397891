"""Save a model of about 0.5B random parameters with SmolLM2's tokenizer, for throughput.py.

python benchmarks/random_model.py hybrid|experts FOLDER
"""

import argparse

import torch
from serving import MODEL
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHARED = {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": 8192}
SHARED |= {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
CONFIGS = {
    # Qwen3.5-0.8B's layers, three recurrent ones to each of attention.
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 20,
        "intermediate_size": 3584,
        "linear_num_value_heads": 16,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "head_dim": 128,
        "moe_intermediate_size": 384,
        "num_experts": 32,
        "num_experts_per_tok": 4,
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=CONFIGS)
    parser.add_argument("folder")
    args = parser.parse_args()
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHARED, **CONFIGS[args.kind], eos_token_id=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(args.folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(args.folder)
    print(f"{model.num_parameters() / 1e9:.2f}B parameters")


if __name__ == "__main__":
    main()
