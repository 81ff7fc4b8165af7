"""MXFP4, NVFP4 and ModelOpt's configs. `test_quantization` has whole models in each format."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from contracts.errors import StartupError
from contracts.settings import Settings
from contracts.weight_schemes import Scheme
from gpu_ops.weight_layout import Packing, dequantize
from modeling.checkpoint.files import read_quantization
from modeling.checkpoint.quantized.config import describe_quantization
from modeling.checkpoint.quantized.repacking import repack
from modeling.checkpoint.reader import Checkpoint
from modeling.checkpoint.slices import Slice, Weight
from tests.modeling import test_expert_kinds as kinds
from tests.modeling.test_quantization import FORMATS, checkpoints, worst_error
from tests.support import fp4, models
from tests.support.hardware import relative_error
from tests.support.local_engine import LocalEngine
from tests.support.logs import logged
from tests.support.quantized import copy_with, quantize

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def loaded(folder, tensors, scheme, shape):
    """The matrix `m` of a checkpoint, repacked and then unpacked."""
    save_file({f"m.{name}": t for name, t in tensors.items()}, folder / "model.safetensors")
    weight = Weight([Slice("m.weight", shape, range(shape[0]))], scheme=scheme)
    held = kinds.allocated({"m": weight})
    repack(Checkpoint(folder), "m", weight, held)
    scales = held["m.output_scales"]
    packing = Packing("fp4", shape[1], weight.group, held["m.factors"], output_scales=scales)
    return dequantize(held["m"], packing, torch.float32)


def test_a_known_byte_and_mxfp4_scales_that_are_far_apart(tmp_path):
    exponents = torch.tensor([[125, 150, 122], [60, 61, 62]], dtype=torch.uint8)
    tensors = {"weight_packed": torch.full((2, 48), 0xA7).byte(), "weight_scale": exponents}
    matrix = loaded(tmp_path, tensors, Scheme("mxfp4-pack-quantized", "fp4", 32), (2, 96))
    assert matrix[0, :2].tolist() == [1.5, -0.25]
    assert torch.equal(matrix[:, ::32], 6 * 2 ** (exponents - 127.0))


def test_every_nvfp4_code_and_scale_is_kept_exactly(tmp_path):
    scales = torch.arange(1, 127).byte().view(torch.float8_e4m3fn)[None]
    pairs = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 126]).byte()
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": torch.tensor(0.25)}
    matrix = loaded(tmp_path, tensors, Scheme("modelopt-nvfp4", "fp4", 16), (1, 126 * 16))
    expected = scales.float().T * torch.cat([fp4.VALUES, -fp4.VALUES]) / 4
    assert torch.equal(matrix.view(126, 16), expected)


@pytest.mark.parametrize(("tp_size", "whole"), [*kinds.SPLITS, (4, False)])
def test_gpt_oss_in_mxfp4_matches_transformers_dequantization(tmp_path, tp_size, whole):
    layer, (normed, x) = kinds.gpt_oss_layer(), kinds.inputs()
    stored = layer.state_dict()
    for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
        blocks, scales = fp4.mxfp4(stored.pop(name).mT.contiguous())
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        layer.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    quantization = describe_quantization(MXFP4, "config.json", "mxfp4")
    got = kinds.summed_over_ranks(
        kinds.GPT_OSS, stored, tmp_path, normed, tp_size, whole, quantization
    )
    assert relative_error(got, layer.mlp(x[None])[0][0]) < 1e-5


def test_mixed_precision_with_experts_a_head_and_kv_scales_from_modelopts_own_file(tmp_path):
    source = models.write_model(tmp_path / "source", "qwen3-moe")
    fp8 = FORMATS["modelopt-fp8"]
    first, first_twin = quantize(source, tmp_path / "1", fp8, lambda m: m.endswith("o_proj"))
    second, twin = quantize(
        first_twin, tmp_path / "2", FORMATS["nvfp4"], lambda m: "experts" in m or m == "lm_head"
    )
    tensors = load_file(second / "model.safetensors")
    tensors |= {n: t for n, t in load_file(first / "model.safetensors").items() if "o_proj" in n}
    tensors["model.layers.1.self_attn.k_proj.k_scale"] = torch.tensor(0.25)
    layers = {"lm_head": {"quant_algo": "W4A16_NVFP4"}, "mtp.fc": {"quant_algo": "MXFP8"}}
    for index in range(3):
        layers[f"model.layers.{index}.self_attn.o_proj"] = {"quant_algo": "FP8"}
        layers[f"model.layers.{index}.mlp.experts"] = {"quant_algo": "NVFP4", "group_size": 16}
    folder = copy_with(source, tmp_path / "mixed", tensors)
    settings = {"quant_algo": "MIXED_PRECISION", "exclude_modules": [], "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"quantization": settings}), "utf-8-sig"
    )
    with logged() as warnings:
        assert worst_error(folder, twin, quantization="modelopt_mixed") < 1e-4
    assert not warnings
    held = LocalEngine(folder, kv_cache_dtype="fp8").store.weights.tensors
    assert held["head"].dtype == held["model.layers.2.experts.down"].dtype == torch.uint8
    assert held["model.layers.1.self_attn.kv_scales"][:, 0].tolist() == [0.25, 1]


@pytest.mark.parametrize(
    ("in_config", "in_file", "expected"),
    [
        (None, {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, "fp8 fp8 fp8 -"),
        (None, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, None),
        (None, {"quant_algo": "NVFP4", "exclude_modules": ["*.mlp.gate"]}, "fp4 fp4 - fp4"),
        ({"quant_algo": "nvfp4", "ignore": ["model.layers.1*", "lm_head"]}, None, "fp4 - fp4 -"),
        ({"quant_method": "modelopt"}, {"quant_algo": "fp8_pb_wo"}, "fp8 fp8 fp8 -"),
        (FORMATS["nvfp4"] | {"kv_cache_scheme": {"num_bits": 8}}, None, "fp4 fp4 fp4 -"),
    ],
)
def test_modelopts_settings_in_either_file(tmp_path, in_config, in_file, expected):
    config = {"architectures": ["LlamaForCausalLM"], "quantization_config": in_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if in_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": in_file}))
    quantization = read_quantization(Settings(model=str(tmp_path)))
    modules = [
        f"model.layers.{name}" for name in ("0.mlp.gate_proj", "1.mlp.up_proj", "2.mlp.gate")
    ]
    schemes = quantization and map(quantization.scheme_of, [*modules, "lm_head"])
    assert (schemes and " ".join(s.codes if s else "-" for s in schemes)) == expected


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return checkpoints(tmp_path_factory.mktemp("sound"), "nvfp4")[0]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weight", torch.Tensor.half, "is torch.float16, but config.json implies torch.uint8"),
        ("weight_scale", lambda t: t[:, 1:], "has shape"),
        ("weight_scale", lambda t: (t.float() * torch.nan).to(t.dtype), "has a scale that is"),
        ("weight_scale_2", torch.zeros_like, "is not one positive scale"),
    ],
)
def test_a_broken_tensor_is_named(sound, tmp_path, part, change, message):
    tensors, name = load_file(sound / "model.safetensors"), f"model.layers.1.mlp.up_proj.{part}"
    tensors[name] = change(tensors[name])
    with pytest.raises(StartupError, match=rf"{name} in \S+ {message}"):
        LocalEngine(copy_with(sound, tmp_path / "broken", tensors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo is NVFP4_AWQ"),
        ({"group_size": 32}, "group_size is 32"),
        ({"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo is NVFP4"),
        ({"quant_algo": "MIXED_PRECISION"}, "'quantized_layers' is missing"),
    ],
)
def test_an_unsupported_variant_is_named(changes, message):
    with pytest.raises(StartupError, match=message):
        describe_quantization(FORMATS["nvfp4"] | changes, "config.json", None)
