"""Small random drafters, and their logits by transformers' layers as the reference."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm

from tests.support import models

DRAFT_VOCAB, STATE_LAYERS = 120, [0, 1, 2]


def fixed(drafts, **config):
    """A `speculative_config` that always asks for so many drafts."""
    return config | {"num_speculative_tokens_per_batch_size": [[1, 256, drafts]]}


def write_pair(folder, method):
    """A target, and the `speculative_config` of a drafter for it."""
    target = models.write_model(folder, "qwen3.5" if method == "mtp" else "llama")
    config = {"method": method, "prompt_lookup_max": 1}
    if method == "mtp":
        add_mtp(target)
    elif method == "eagle3":
        config["model"] = str(write_eagle3(folder / "drafter", target))
    elif method == "draft_model":
        config |= {"model": str(target), "quantization": "fp8"}
    return target, config


def write_eagle3(folder, target, speculators=False, **options):
    """In its authors' format, with no embedding, or in the speculators library's, with one."""
    layer = json.loads((target / "config.json").read_text())
    layer |= {"num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 16}
    layer = {key: value for key, value in layer.items() if key != "layer_types"}
    layer |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    layer |= {key: options.pop(key) for key in ("sliding_window", "layer_types") if key in options}
    size, inner = layer["hidden_size"], layer["intermediate_size"]
    generator = torch.Generator().manual_seed(1)
    shapes = {"self_attn.q_proj": (64, 2 * size), "self_attn.o_proj": (size, 64)}
    shapes |= {f"self_attn.{x}_proj": (32, 2 * size) for x in "kv"}
    shapes |= {f"mlp.{x}_proj": (inner, size) for x in ("gate", "up")}
    shapes |= {"mlp.down_proj": (size, inner), "hidden_norm": (size,)}
    shapes |= {"input_layernorm": (size,), "post_attention_layernorm": (size,)}
    shapes = {f"{'layers.0' if speculators else 'midlayer'}.{k}": v for k, v in shapes.items()}
    shapes |= {"fc": (size, 3 * size), "norm": (size,), "lm_head": (DRAFT_VOCAB, size)}
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{n}": (size,) for n in range(3)}
    if options.get("norm_before_fc"):
        shapes["input_norm"] = (3 * size,)
    if speculators:
        shapes["embed_tokens"] = (models.VOCAB, size)
    tensors = {f"{name}.weight": _random(shape, generator) for name, shape in shapes.items()}
    ids = torch.randperm(models.VOCAB, generator=generator)[:DRAFT_VOCAB].sort().values
    tensors["d2t"] = ids - torch.arange(DRAFT_VOCAB)
    tensors["t2d"] = torch.zeros(models.VOCAB, dtype=torch.bool).index_fill_(0, ids, True)
    config = {"draft_vocab_size": DRAFT_VOCAB, "eagle_aux_hidden_state_layer_ids": STATE_LAYERS}
    if speculators:
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    else:
        config |= layer
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | options))
    return folder


def _random(shape, generator):
    values = torch.randn(shape, generator=generator)
    return 1 + 0.2 * values if len(shape) == 1 else 0.1 * values


@torch.no_grad()
def eagle3_logits(folder, target, tokens, drafts):
    """[drafts, target's vocabulary]: what each of these drafts was drawn from, after `tokens`."""
    config = json.loads((folder / "config.json").read_text())
    stored = load_file(folder / "model.safetensors")
    w = {name.replace("layers.0.", "").replace("midlayer.", ""): t for name, t in stored.items()}
    llama = transformers.models.llama.modeling_llama
    layer_config = transformers.LlamaConfig(**config.get("transformer_layer_config", config))
    layer_config._attn_implementation = "eager"
    slides = getattr(layer_config, "layer_types", None) == ["sliding_attention"]
    window = layer_config.sliding_window if slides else None
    attention, mlp = llama.LlamaAttention(layer_config, 0), llama.LlamaMLP(layer_config)
    for name, parameter in [*attention.named_parameters("self_attn"), *mlp.named_parameters("mlp")]:
        parameter.data = w[name]

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], w[f"{name}.weight"], layer_config.rms_norm_eps)

    model = models.reference_model(target)
    hidden = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    states = [hidden[layer][0] for layer in STATE_LAYERS]
    if config.get("fc_norm"):
        states = [norm(state, f"fc_norm.{n}") for n, state in enumerate(states)]
    states = torch.cat(states, 1)
    states = norm(states, "input_norm") if config.get("norm_before_fc") else states
    features, logits = linear(states, w["fc.weight"]), []
    table = w.get("embed_tokens.weight", model.get_input_embeddings().weight)
    for step in range(len(drafts)):
        embeddings, normed = table[tokens[1:] + drafts[:step]], norm(features, "hidden_norm")
        inputs = torch.cat([norm(embeddings, "input_layernorm"), normed], 1)[None]
        rotations = llama.LlamaRotaryEmbedding(layer_config)(inputs, _positions(inputs))
        x = normed if config.get("norm_before_residual") else features
        x = x + attention(inputs, rotations, _causal_mask(inputs, window))[0][0]
        x = (x + mlp(norm(x, "post_attention_layernorm")))[-1:]
        row = torch.full((models.VOCAB,), -torch.inf)
        row[torch.arange(DRAFT_VOCAB) + w["d2t"]] = linear(norm(x, "norm"), w["lm_head.weight"])[0]
        logits.append(row)
        features = torch.cat([features, norm(x, "norm") if config.get("norm_output") else x])
    return torch.stack(logits)


def _positions(x):
    return torch.arange(x.shape[1])[None]


def _causal_mask(x, window=None):
    hidden = torch.full((x.shape[1],) * 2, -torch.inf)
    return (hidden.triu(1) + hidden.tril(-(window or len(hidden))))[None, None]


def add_mtp(target):
    """Give a checkpoint a layer for multi-token prediction, under its publisher's names.

    Returns the function that gives that layer's logits, like `eagle3_logits`.
    """
    model = models.reference_model(target)
    config, count = copy.deepcopy(model.config), model.config.num_hidden_layers
    is_qwen = "qwen" in config.model_type
    config.num_hidden_layers += 1
    for key, kind in (("layer_types", "full_attention"), ("mlp_layer_types", "sparse")):
        if getattr(config, key, None):
            setattr(config, key, [*getattr(config, key), kind])
    torch.manual_seed(2)
    longer = type(model)(config).eval()
    longer.config._attn_implementation = "eager"
    longer.save_pretrained(target / "longer")
    source = f"layers.{count}."
    root = "mtp." if is_qwen else f"model.{source}"
    tensors = load_file(target / "model.safetensors")
    for name, tensor in load_file(target / "longer" / "model.safetensors").items():
        if source in name:
            tensors[root + ("layers.0." if is_qwen else "") + name.partition(source)[2]] = tensor
    names = ["enorm", "hnorm", "shared_head.norm", "eh_proj"]
    if is_qwen:
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]
    generator, size = torch.Generator().manual_seed(3), config.hidden_size
    own = [_random(shape, generator) for shape in [(size,)] * 3 + [(size, 2 * size)]]
    tensors |= {f"{root}{name}.weight": tensor for name, tensor in zip(names, own, strict=True)}
    save_file(tensors, target / "model.safetensors")
    stored = json.loads((target / "config.json").read_text())
    stored["mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"] = 1
    (target / "config.json").write_text(json.dumps(stored))

    def norm(x, index):
        return rms_norm(x, (size,), own[index] + is_qwen, config.rms_norm_eps)

    @torch.no_grad()
    def logits(tokens, drafts):
        features, rows = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0], []
        for step in range(len(drafts)):
            embeddings = model.get_input_embeddings().weight[tokens[1:] + drafts[:step]]
            x = linear(torch.cat([norm(embeddings, 0), norm(features, 1)], 1), own[3])[None]
            positions = _positions(x).expand(3, 1, -1) if is_qwen else _positions(x)
            rotations = longer.model.rotary_emb(x, positions)
            layer = longer.model.layers[-1]
            x = layer(x, position_embeddings=rotations, attention_mask=_causal_mask(x))
            features = torch.cat([features, norm(x[0, -1:], 2)])
            rows.append(model.lm_head(features[-1]))
        return torch.stack(rows)

    return logits
