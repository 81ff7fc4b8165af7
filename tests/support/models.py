"""Small random checkpoints, written by transformers, and transformers as the reference."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

VOCAB = 300
END, THINK, END_THINK = 1, VOCAB - 2, VOCAB - 1
TEMPLATE = (
    "{% for t in tools or [] %}<s>tool {{ t.function.name }}</s>{% endfor %}"
    "{% for m in messages %}"
    "{% if m.content == 'forbidden' %}{{ raise_exception('that word is forbidden') }}{% endif %}"
    "<s>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }} in {{ c.function.arguments.city }}"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ opening }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": END,
}
_STRETCH = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
VARIANTS = {
    "gemma3": (
        "Gemma3",
        {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 20}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "glm4-moe": (
        "Glm4Moe",
        _EXPERTS
        | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
        | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "granite-moe": (
        "GraniteMoe",
        {"num_local_experts": 6, "intermediate_size": 64, "tie_word_embeddings": True}
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.125}
        | {"residual_multiplier": 0.6, "logits_scaling": 2.0},
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "qwen3-moe": (
        "Qwen3Moe",
        _EXPERTS
        | {"num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [1], "head_dim": 32},
    ),
    "glm": ("Glm", {"head_dim": 16, "pad_token_id": 0}),
    "glm-yarn": (
        "Glm",
        {
            "head_dim": 16,
            "pad_token_id": 0,
            "max_position_embeddings": 128,
            "rope_parameters": _STRETCH | {"rope_type": "yarn", "partial_rotary_factor": 0.5},
        },
    ),
    "llama": ("Llama", {}),
    "llama3": (
        "Llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": _STRETCH
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
    ),
    "llama-biased": (
        "Llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "mistral": ("Mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral-window": ("Mistral", {"sliding_window": 20}),
    "qwen2": ("Qwen2", {"sliding_window": 8, "use_sliding_window": False}),
    "qwen2-window": (
        "Qwen2",
        {"sliding_window": 20, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen2-yarn": (
        "Qwen2",
        {"max_position_embeddings": 128, "rope_parameters": _STRETCH | {"rope_type": "yarn"}},
    ),
    "qwen3.5": ("Qwen3_5", _HYBRID),
    "qwen3.5-moe": (
        "Qwen3_5Moe",
        _HYBRID | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48},
    ),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}


def write_model(folder, variant, published_layout=True, **changes):
    family, settings = VARIANTS[variant]
    torch.manual_seed(0)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**SHAPE | settings | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # gains start at 1 and biases at 0, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith("dt_bias"):  # As transformers starts it, a state forgets at once.
                parameter.copy_(torch.linspace(-9, -2, len(parameter)))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer += 0.2 * torch.randn_like(buffer)
    model.save_pretrained(folder, save_original_format=published_layout)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def byte_tokenizer():
    words = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"\u0120word{n}" for n in range(THINK - len(words))] + ["<think>", "</think>"]
    tokenizer = Tokenizer(BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<think>", "</think>"])
    return tokenizer


@functools.cache
def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def reference_logits(folder, tokens):
    return reference_model(folder)(torch.tensor([tokens])).logits[0]


def reference_answer(folder, prompt, count, **options):
    """The greedy answer."""
    model = reference_model(folder)
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    options |= {"do_sample": False, "max_new_tokens": count, "pad_token_id": 0}
    options["eos_token_id"] = None
    return model.generate(tokens, attention_mask=mask, **options)[0, len(prompt) :].tolist()


def random_tokens(count, seed=0, vocab=VOCAB):
    return torch.randint(2, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
