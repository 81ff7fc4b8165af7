"""Small checkpoints in the layouts that their publishers use, each with transformers' model of it.

`save_pretrained` writes other names, configs and tensors than the published ones, so the files are
written here. Every weight is random: norms, biases, sinks and scalars too.
"""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import models

_COMMON = {
    "vocab_size": models.VOCAB,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": models.END,
    "pad_token_id": 0,
}
_LATENT = _COMMON | {
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "topk_method": "noaux_tc",
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}
_YARN = {"factor": 16, "original_max_position_embeddings": 32, "beta_fast": 32, "beta_slow": 1}
_DEEPSEEK = _LATENT | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "n_group": 4,
    "topk_group": 2,
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "rope_scaling": _YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7},
}
_KIMI = _DEEPSEEK | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1}
_GEMMA = _COMMON | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 20,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
_GPT_OSS = _COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 20,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": _YARN | {"rope_type": "yarn", "truncate": False},
}
_NOT_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
_QWEN = _COMMON | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "attn_output_gate": True,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
_QWEN_MOE = _QWEN | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_QWEN_TOWER = {
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 8, "out_hidden_size": 8}
}


def wrapper(name, model_type, text):
    architectures = [f"{name}ForConditionalGeneration"]
    return {"architectures": architectures, "model_type": model_type, "text_config": text}


CONFIGS = {
    "deepseek-v3": _DEEPSEEK,
    # Moonlight, which has Kimi's architecture, projects its queries in one step.
    "kimi-k2": _KIMI | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "kimi-k2.5": wrapper("KimiK25", "kimi_k25", _KIMI),
    "glm-4.7-flash": _LATENT
    | {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite"}
    | {"rope_scaling": None, "partial_rotary_factor": 1.0},
    "gemma-4-text": _GEMMA | {"attention_bias": True},
    "gemma-4-12b": wrapper(
        "Gemma4Unified", "gemma4_unified", _GEMMA | _K_EQ_V | {"model_type": "gemma4_unified_text"}
    ),
    "gemma-4-26b": wrapper(
        "Gemma4", "gemma4", _GEMMA | _K_EQ_V | _GEMMA_EXPERTS | {"moe_intermediate_size": 64}
    ),
    "gpt-oss-16-bit": _GPT_OSS,
    "gpt-oss": _GPT_OSS
    | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": _NOT_MXFP4}},
    "qwen3.5": wrapper("Qwen3_5", "qwen3_5", _QWEN) | _QWEN_TOWER | {"tie_word_embeddings": True},
    "qwen3.5-moe": wrapper("Qwen3_5Moe", "qwen3_5_moe", _QWEN_MOE) | _QWEN_TOWER,
    "qwen3.5-odd-sizes": _QWEN
    | {"architectures": ["Qwen3_5ForCausalLM"], "attention_bias": True, "linear_conv_kernel_dim": 3}
    | {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_value_head_dim": 20},
}
# By model type, some of the tensors that are no part of the text model.
_TOWERS = {
    "qwen3_5": ["mtp.fc.weight"],
    "qwen3_5_moe": ["mtp.layers.0.mlp.experts.0.up_proj.weight"],
    "kimi_k25": ["vision_tower.encoder.final_layernorm.weight", "mm_projector.proj.0.weight"],
    "gemma4": ["model.vision_tower.std_scale", "model.embed_vision.embedding_projection.weight"],
    "gemma4_unified": [
        "model.vision_embedder.pos_embedding",
        "model.embed_audio.embedding_projection.weight",
    ],
}


def config_of(family, **changes):
    """With `changes` to its text model."""
    config = copy.deepcopy(CONFIGS[family])
    config.get("text_config", config).update(changes)
    return config


class Published:
    def __init__(self, folder, family, **changes):
        self.folder, config = folder, config_of(family, **changes)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        models.write_tokenizer(folder)
        torch.manual_seed(0)
        self.reference = _reference(config)
        self.tensors = {}
        for name, tensor in self.reference.state_dict().items():
            if "lm_head" not in name or not self.reference.config.tie_word_embeddings:
                randomize(name, tensor)
                self.tensors |= _as_published(name, tensor, config)
        self.tensors |= {name: torch.ones(1) for name in _TOWERS.get(config["model_type"], [])}
        if config.get("num_nextn_predict_layers"):
            self.tensors[f"model.layers.{config['num_hidden_layers']}.enorm.weight"] = torch.ones(1)
        save_file(self.tensors, folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, prompt, answer):
        """Those that each token of the answer is drawn from."""
        return self.reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]

    def is_greedy(self, prompt, answer):
        return len(answer) > 0 and self.logits(prompt, answer).argmax(1).tolist() == answer


def _reference(config):
    config = copy.deepcopy(config)
    if config["model_type"] == "kimi_k25":
        config = config["text_config"]
    config.pop("quantization_config", None)
    config["model_type"] = config["model_type"].replace("kimi_k2", "deepseek_v3")
    model_class = getattr(transformers, config["architectures"][0])
    return model_class(transformers.AutoConfig.for_model(**config)).eval()


def randomize(name, tensor):
    if name.endswith("sinks"):
        tensor.normal_(2, 1)
    elif name.endswith("dt_bias"):  # Heads remember for a few tokens, or for hundreds.
        tensor.uniform_(-8, -1)
    elif name.endswith("bias"):
        tensor.normal_(0, 0.2)
    elif re.search(r"\.[qk]_norm", name):  # Gemma 4 doesn't scale its scores, so these must.
        tensor.normal_(1, 0.2).mul_(len(tensor) ** -0.25)
    elif tensor.ndim == 1:
        tensor.normal_(1, 0.2)
    else:
        tensor.normal_(0, tensor.shape[-1] ** -0.5)


def _as_published(name, tensor, config):
    model_type, (module, _, leaf) = config["model_type"], name.rpartition(".")
    if model_type == "kimi_k25":
        plain = _as_published(name, tensor, config["text_config"])
        return {f"language_model.{name}": tensor for name, tensor in plain.items()}
    stacks_experts = model_type in ("gemma4", "qwen3_5_moe")
    if not module.endswith("experts") or leaf.endswith("bias") or stacks_experts:
        return {name: tensor}
    if model_type != "gpt_oss":
        return unstacked(name, tensor)
    if "quantization_config" not in config:
        return {name: tensor.mul_(4)}  # so that some activations are clamped
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
    tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def unstacked(name, stacked):
    module, _, leaf = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    return {
        f"{module}.{number}.{part}.weight": matrix.clone()
        for number, expert in enumerate(stacked)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def with_experts_unstacked(tensors):
    """As quantizers take them apart."""
    found = {}
    for name, tensor in tensors.items():
        is_stacked = ".experts." in name and tensor.ndim == 3
        found |= unstacked(name, tensor) if is_stacked else {name: tensor}
    return found
