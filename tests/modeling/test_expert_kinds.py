"""gpt-oss's and Gemma 4's experts, from a checkpoint to their output, against transformers'."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import Gemma4TextConfig, GptOssConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts, Gemma4TextRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

from contracts.router_config import Routing
from contracts.shard import Shard
from gpu_ops.torch_ops import Norm, TorchOps
from modeling.checkpoint.audit import audit_tensors
from modeling.checkpoint.fill_weights import load_weights
from modeling.checkpoint.reader import Checkpoint
from modeling.layers.interface import Normed
from modeling.layers.moe import InterleavedExperts, MixtureOfExperts, StackedExperts
from modeling.layers.rank_weights import RankWeights
from modeling.weight_table import with_schemes
from tests.support.hardware import relative_error

LAYER, HIDDEN, WIDTH, ROUTING = "model.layers.0", 160, 96, Routing(5, 2)
SPLITS = [(1, False), (2, False), (3, True)]
GPT_OSS = MixtureOfExperts(
    *(LAYER, HIDDEN, WIDTH, ROUTING),
    InterleavedExperts("mlp.router.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    activation="clamped_swiglu",
    logit_bias="mlp.router.bias",
)
GEMMA4 = MixtureOfExperts(
    *(LAYER, HIDDEN, WIDTH, ROUTING),
    StackedExperts("router.proj.weight", "experts.gate_up_proj", "experts.down_proj"),
    activation="gelu",
    expert_scales="router.per_expert_scale",
    router_gain="router.scale",
)


def randomized(**modules):
    torch.manual_seed(0)
    layer = torch.nn.ModuleDict(modules).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_(std=0.4)
    return layer


def gpt_oss_layer():
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH}
    return randomized(
        mlp=GptOssMLP(GptOssConfig(**sizes, num_local_experts=5, num_experts_per_tok=2))
    )


def inputs():
    """Tokens with their norm, and the norm's result."""
    x, norm = torch.randn(9, HIDDEN), Norm(1 + torch.randn(HIDDEN) / 4, 1e-6)
    return Normed(x, norm), torch.nn.functional.rms_norm(x, (HIDDEN,), *norm)


def allocated(table):
    return {
        name + ending: torch.empty(form.shape, dtype=getattr(torch, form.dtype))
        for name, weight in table.items()
        for ending, form in weight.tensors("float32").items()
    }


def summed_over_ranks(part, stored, folder, normed, tp_size, expert_parallel, quantization=None):
    stored = {f"{LAYER}.{name}": tensor for name, tensor in stored.items()}
    save_file(stored, folder / "model.safetensors")
    total = torch.zeros_like(normed.x)
    for tp_rank in range(tp_size):
        shard = Shard(0, 1, tp_rank, tp_size, range(1), expert_parallel)
        table = with_schemes(part.weights(shard), quantization)
        tensors = allocated(table)
        load_weights(Checkpoint(folder), table, tensors, tied_embeddings=False)
        rank = RankWeights(shard, table, tensors, TorchOps(), SimpleNamespace())
        total += part.load(rank)(normed).compute(None)
    assert not audit_tensors(table, stored).warnings()
    return total


@pytest.mark.parametrize(("tp_size", "whole"), SPLITS)
def test_gpt_oss(tmp_path, tp_size, whole):
    layer, (normed, x) = gpt_oss_layer(), inputs()
    got = summed_over_ranks(GPT_OSS, layer.state_dict(), tmp_path, normed, tp_size, whole)
    assert relative_error(got, layer.mlp(x[None])[0][0]) < 1e-5


@pytest.mark.parametrize(("tp_size", "whole"), SPLITS)
def test_gemma4(tmp_path, tp_size, whole):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    config = Gemma4TextConfig(**sizes, num_experts=5, top_k_experts=2)
    layer = randomized(router=Gemma4TextRouter(config), experts=Gemma4TextExperts(config))
    normed, x = inputs()
    _, weights, ids = layer.router(normed.x)
    got = summed_over_ranks(GEMMA4, layer.state_dict(), tmp_path, normed, tp_size, whole)
    assert relative_error(got, layer.experts(x, ids, weights)) < 1e-5
