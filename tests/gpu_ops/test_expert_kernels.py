"""The experts' kernels against their twin: on the GPU if there is one, else interpreted."""

import pytest
import torch

from contracts.router_config import Routing
from gpu_ops.experts import route
from gpu_ops.kernels import quantized_matmul
from gpu_ops.kernels.experts import one_token
from gpu_ops.kernels.experts import routing as routing_kernels
from gpu_ops.kernels.experts.tilings import choose_tiling
from gpu_ops.torch_ops import TorchOps
from gpu_ops.triton_ops import TritonOps
from gpu_ops.weight_layout import to_fp8
from tests.gpu_ops.random_experts import GROUPED, PLAIN, as_gemma4, as_gpt_oss, random, random_layer
from tests.support.hardware import DEVICE, GPU, KERNEL_DTYPES, TOLERANCE, needs_gpu, relative_error

pytestmark = pytest.mark.slow

twin, fused = TorchOps(), TritonOps()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """Triton's interpreter takes its time by the program, so each is given more rows."""
    if not GPU:
        monkeypatch.setattr(one_token, "_LOGITS", one_token._LOGITS._replace(rows=16))
        for name in ("_PLAIN", "_PACKED"):
            monkeypatch.setattr(one_token, name, [one_token.Tiling(64, vectors=4, warps=1)] * 2)


def exactly_normalized(tokens, hidden, dtype):
    """Rows that every implementation normalizes to the same bits, so that all route them alike."""
    return (random(tokens, hidden).sign() * 2.0 ** random(tokens, 1).round().clamp(0, 2)).to(dtype)


def check_kernels(layer, tokens, dtype, tolerance=None):
    x = exactly_normalized(tokens, len(layer[0].gain), dtype)
    got, expected = fused.mix_experts(x, *layer), twin.mix_experts(x, *layer)
    assert got.dtype == dtype
    assert (got - expected).float().norm() <= (tolerance or TOLERANCE[dtype]) * expected.norm()


@pytest.mark.parametrize(
    "routing",
    [
        PLAIN,
        GROUPED,
        Routing(40, 8, renormalize=False),
        Routing(15, 4, "sigmoid", groups=3, top_groups=1),
        Routing(12, 3, "sigmoid", groups=4, top_groups=4),
    ],
    ids=str,
)
def test_the_kernels_route_as_the_twin_does(routing):
    x, router, held = random(4, 40), random_layer(routing, 40, 8)[1], range(2, 5)
    (ids, weights), lists = routing_kernels.route_batch(x, router, held)
    expected_ids, expected_weights = route(x, router)
    torch.testing.assert_close(weights, expected_weights)
    assert ids.tolist() == [
        [held.index(expert) if expert in held else -1 for expert in row]
        for row in expected_ids.tolist()
    ]
    for index, (count, pairs) in enumerate(zip(lists.counts[:, 0], lists.pairs, strict=True)):
        assert (
            pairs[:count].sort().values.tolist()
            == (ids.flatten() == index).nonzero()[:, 0].tolist()
        )


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 3])
def test_the_kernels_take_any_size_and_share_of_the_experts(tokens, dtype):
    check_kernels(random_layer(GROUPED, 40, 11, dtype, held=range(3, 10)), tokens, dtype)


@pytest.mark.parametrize("kind", [as_gpt_oss, as_gemma4])
@pytest.mark.parametrize("tokens", [1, 3])
def test_the_kernels_take_each_kind_of_expert(tokens, kind):
    check_kernels(
        kind(*random_layer(Routing(4, 3), 40, 11, held=range(1, 4))), tokens, torch.float32
    )


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("packing", "dtype"),
    [
        (("int4", 128), KERNEL_DTYPES[0]),
        (("int4", 32, True), KERNEL_DTYPES[0]),
        (("int4", 8), KERNEL_DTYPES[0]),
        (("int4", 64), torch.float32),
        (("fp4", 32), KERNEL_DTYPES[0]),
        (("fp4", 8), torch.float32),
        (("int8", 4), KERNEL_DTYPES[0]),
        (("int8", 0), torch.float32),
        (("fp8", 0), KERNEL_DTYPES[0]),
        (("fp8", 128), KERNEL_DTYPES[0]),
        (("fp8", 64), KERNEL_DTYPES[0]),
    ],
    ids=str,
)
def test_the_kernels_take_packed_experts(packing, dtype, tokens):
    hidden, width = (1160, 328) if GPU else (136, 12)
    layer = random_layer(Routing(3, 2), hidden, width, dtype, range(1, 3), packing)
    in_fp8 = quantized_matmul.multiplies_in_fp8(layer[2].down.packing, DEVICE)
    check_kernels(layer, tokens, dtype, 8e-2 if in_fp8 else None)


@pytest.mark.parametrize("group", [0, 128])
def test_the_kernels_multiply_in_fp8(group, monkeypatch):
    if not GPU:
        monkeypatch.setattr(quantized_matmul, "multiplies_in_fp8", lambda packing, device: True)
        # The interpreter rounds to FP8 wrongly.
        monkeypatch.setattr("gpu_ops.kernels.elementwise.to_fp8", lambda x, norm: to_fp8(x))
    layer = random_layer(Routing(3, 2), 256, 32, torch.float16, packing=("fp8", group))
    check_kernels(layer, 3, torch.float16, 8e-2)


@pytest.mark.parametrize("tokens", [1, 4])
def test_the_kernels_add_to_their_own_input(tokens):
    layer, x = random_layer(PLAIN, 24, 8), random(tokens, 24)
    expected = x + twin.mix_experts(x, *layer)
    assert fused.mix_experts(x, *layer, onto=x) is x
    assert relative_error(x, expected) < 1e-4


@pytest.mark.parametrize("ops", [twin, fused], ids=["twin", "kernels"])
@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (1, 0), (3, 0)])
def test_no_tokens_or_no_columns_add_nothing(ops, tokens, width):
    layer, x = random_layer(PLAIN, 24, width), random(tokens, 24)
    assert torch.equal(ops.mix_experts(x, *layer), torch.zeros_like(x))
    assert torch.equal(ops.mix_experts(x, *layer, onto=x.clone()), x)


def test_an_expert_takes_more_than_a_tile_of_tokens():
    layer = random_layer(Routing(4, 1), 24, 8)
    x = random(1, 24) + random(18, 24) / 100  # They are so alike that all choose the same experts.
    assert relative_error(fused.mix_experts(x, *layer), twin.mix_experts(x, *layer)) < 1e-4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("routing", [Routing(3, 2), Routing(6, 2, "sigmoid", groups=3)], ids=str)
def test_rows_that_are_not_numbers_harm_no_others(routing):
    layer, x = random_layer(routing, 24, 8), random(4, 24)
    clean = fused.mix_experts(x, *layer)
    x[0], x[1, 3], x[2] = torch.nan, torch.inf, 0
    got = fused.mix_experts(x, *layer)
    assert got[:2].isnan().all() and not got[2].any() and torch.equal(got[3:], clean[3:])
    assert fused.mix_experts(x[:1], *layer).isnan().all()


@pytest.mark.parametrize("routing", [Routing(128, 8), Routing(8, 2), Routing(160, 6)], ids=str)
def test_the_warm_up_reaches_every_tiling(routing):
    _, router, experts = random_layer(routing, 8, 8, torch.float16)

    def tilings(token_counts):
        rows = (experts.down.weight[:1].expand(tokens, -1) for tokens in token_counts)
        return {choose_tiling(x, routing, experts.down) for x in rows}

    one, *batches = fused.expert_warm_up_rows(router, experts)
    assert one == 1 and min(batches) > 1 and tilings(batches) == tilings(range(2, 8193))


@needs_gpu
@pytest.mark.parametrize("packing", [(), ("int4", 128), ("fp8", 0), ("fp8", 128)], ids=str)
def test_every_tiling_follows_new_tokens_in_a_graph(packing):
    layer = random_layer(Routing(32, 4), 512, 384, torch.bfloat16, packing=packing)
    for tokens in (*fused.expert_warm_up_rows(*layer[1:]), 3000):
        check_kernels(layer, tokens, torch.bfloat16, 8e-2 if "fp8" in packing else None)
        x, graph = random(tokens, 512, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = fused.mix_experts(x, *layer)
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(out, fused.mix_experts(x, *layer))
