"""Write a folder with a real model's shape and no weights, to serve with `--load-format dummy`.

    python -m benchmarks.shapes llama-8b /tmp/llama-8b

Speed depends on the shape alone. The tokenizer has a token for each byte, then filler words.
"""

import argparse
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def shape(family, layers, hidden, heads, kv_heads, intermediate_size, vocab, context, theta):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": intermediate_size,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "rope_theta": theta,
        "eos_token_id": 0,
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
# With no checkpoint to look at and no such list, vLLM would leave every matrix in 16 bits.
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
INT4 = {"quantization_config": GPTQ | {"modules_in_block_to_quantize": [PROJECTIONS]}}
DUAL_CHUNK = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
LLAMA_8B = shape("Llama", 32, 4096, 32, 8, 14336, 128256, 131072, 5e5)
EXPERTS_30B = {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# For these three, transformers' defaults give the remaining sizes.
GEMMA_26B = shape("Gemma4", 30, 2816, 16, 8, 2112, 262144, 262144, 1e4) | {
    "model_type": "gemma4_text",
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
GLM_FLASH = shape("Glm4MoeLite", 47, 2048, 20, 20, 10240, 154880, 202752, 1e6)
GPT_OSS = shape("GptOss", 36, 2880, 64, 8, 2880, 201088, 131072, 1.5e5) | {
    "model_type": "gpt_oss",
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
    },
}
# transformers' defaults give these their recurrent layers, heads of 256 and experts.
QWEN3_5_9B = shape("Qwen3_5", 32, 4096, 16, 4, 12288, 248320, 262144, 1e7)
QWEN3_5_35B = shape("Qwen3_5Moe", 40, 2048, 16, 2, 512, 248320, 262144, 1e7)
SHAPES = {
    "gemma-4-26b-a4b": GEMMA_26B,
    "glm-4.7-flash": GLM_FLASH | {"model_type": "glm4_moe_lite"},
    "gpt-oss-20b": GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": GPT_OSS,
    "llama-1b": shape("Llama", 16, 2048, 32, 8, 8192, 128256, 131072, 5e5)
    | {"tie_word_embeddings": True},
    "llama-8b": LLAMA_8B,
    "llama-8b-int4": LLAMA_8B | INT4,
    "qwen3-30b-a3b": shape("Qwen3Moe", 48, 2048, 32, 4, 6144, 151936, 40960, 1e6) | EXPERTS_30B,
    "qwen3.5-9b": QWEN3_5_9B | {"model_type": "qwen3_5_text"},
    "qwen3.5-35b-a3b": QWEN3_5_35B | {"model_type": "qwen3_5_moe_text"},
    "eagle3-8b": shape("Llama", 1, 4096, 32, 8, 14336, 128256, 131072, 5e5)
    | {"draft_vocab_size": 32000},
    "qwen-72b": shape("Qwen2", 80, 8192, 64, 8, 29568, 152064, 32768, 1e6),
    "qwen-72b-int4": shape("Qwen2", 80, 8192, 64, 8, 29696, 152064, 32768, 1e6) | INT4,
    "qwen-7b-1m": shape("Qwen2", 28, 3584, 28, 4, 18944, 152064, 1010000, 1e7)
    | {"dual_chunk_attention_config": DUAL_CHUNK},
}


def write_budgets(folder, columns, diagonals):
    """The same sparse-prefill budget for every head of the model in `folder`."""
    config = json.loads((folder / "config.json").read_text())
    budget = ["vertical_and_slash", columns, diagonals, 1]
    layer = dict.fromkeys(range(config["num_attention_heads"]), budget)
    layers = [layer] * config["num_hidden_layers"]
    (folder / "sparse_attention_config.json").write_text(json.dumps(layers))


def write_shape(config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    known = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {f"Ġword{n}": n for n in range(len(known), config["vocab_size"])}
    tokenizer = Tokenizer(models.BPE(vocabulary | {w: n for n, w in enumerate(known)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options | {"chat_template": template}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sparse", nargs=2, type=int, metavar=("COLUMNS", "DIAGONALS"))
    args = parser.parse_args()
    write_shape(SHAPES[args.shape], args.folder)
    if args.sparse:
        write_budgets(args.folder, *args.sparse)
