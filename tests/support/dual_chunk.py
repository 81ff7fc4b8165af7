"""Dual Chunk Attention written out directly, and toy models that use it."""

import json
import math

import torch

from tests.support import models

SIZE, LOCAL, TRAINED = 40, 10, 40
CONFIG = {"chunk_size": SIZE, "local_size": LOCAL, "original_max_position_embeddings": TRAINED}


def write_model(folder, budgets=None, **options):
    """`budgets` gives each head's (columns, diagonals), for sparse prefill."""
    models.write_model(folder, "qwen2", dual_chunk_attention_config=CONFIG | options)
    if budgets:
        layer = {str(head): ["vertical_and_slash", *budgets(head), 1.0] for head in range(6)}
        (folder / "sparse_attention_config.json").write_text(json.dumps([layer] * 3), "utf-8-sig")
    return folder


def distances(length, size, local):
    """Query position less key position, for every pair."""
    chunk = size - local
    i, j = torch.arange(length)[:, None], torch.arange(length)
    apart = i // chunk - j // chunk
    earlier = torch.where(apart == 1, i % chunk + chunk, 2 * chunk - 1).clamp(max=size)
    return torch.where(apart == 0, i % chunk, earlier) - j % chunk


@torch.no_grad()
def reference_logits(folder, tokens, prompt_length):
    model, length = models.reference_model(folder), len(tokens)
    angles = distances(length, SIZE, LOCAL)[:, :, None] * model.model.rotary_emb.inv_freq
    turns = torch.polar(torch.ones_like(angles), angles)
    lengths = torch.arange(1, length + 1).clamp(min=prompt_length)
    sharpening = (1 + 0.1 * (lengths / TRAINED).log()).clamp(min=1)
    hidden = model.model.embed_tokens(torch.tensor(tokens))
    for layer in model.model.layers:
        attention, x = layer.self_attn, layer.input_layernorm(hidden)
        q, k, v = (
            project(x).view(length, -1, attention.head_dim).repeat_interleave(copies, 1)
            for project, copies in (
                (attention.q_proj, 1),
                (attention.k_proj, attention.num_key_value_groups),
                (attention.v_proj, attention.num_key_value_groups),
            )
        )
        q, k = (torch.complex(*part.chunk(2, -1)) * sharpening[:, None, None] for part in (q, k))
        logits = (q[:, None] * k.conj() * turns[:, :, None]).real.sum(-1).permute(2, 0, 1)
        logits += torch.full((length, length), -torch.inf).triu(1)
        shares = (logits / math.sqrt(attention.head_dim)).softmax(-1)
        hidden = hidden + attention.o_proj(torch.einsum("hij,jhd->ihd", shares, v).flatten(1))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return model.lm_head(model.model.norm(hidden))


def check_greedy(folder, prompt, answer):
    logits = reference_logits(folder, prompt + answer, len(prompt))
    assert answer == logits[len(prompt) - 1 : -1].argmax(1).tolist()
