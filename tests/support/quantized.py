"""Quantized copies of a 16-bit checkpoint, each beside a twin with the same weights unpacked."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.fp4 import nvfp4

AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


def words(fields, bits, order=None):
    """Pack the last axis into int32, lowest bits first."""
    grouped = fields.reshape(*fields.shape[:-1], -1, 32 // bits).numpy().astype(np.uint32)
    shifts = bits * np.array(order or range(32 // bits), np.uint32)
    return torch.from_numpy((grouped << shifts).sum(-1, dtype=np.uint32).view(np.int32))


def round_to_nearest(weight, bits, group_of_input, symmetric):
    """Codes [N, K], scales and zeros [N, G], and the weights that they stand for."""
    groups = [weight[:, group_of_input == n] for n in range(group_of_input.max() + 1)]
    high = torch.stack([group.amax(1).clamp(min=0) for group in groups], 1)
    low = torch.stack([group.amin(1).clamp(max=0) for group in groups], 1)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros[0, 0] *= symmetric  # a zero of 0, which version 1 stores with a borrow
    scale, zero = scales[:, group_of_input], zeros[:, group_of_input]
    codes = ((weight / scale).round() + zero).clamp(0, 2**bits - 1)
    return codes, scales.half(), zeros, (codes - zero) * scale


def gptq(weight, config):
    bits, inputs = config["bits"], weight.shape[1]
    g_idx = torch.arange(inputs) // (inputs if config["group_size"] < 0 else config["group_size"])
    if config.get("desc_act"):
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    codes, scales, zeros, twin = round_to_nearest(weight, bits, g_idx, config["sym"])
    qzeros = words(zeros.T, bits)
    if config.get("checkpoint_format") != "gptq_v2":
        qzeros -= 0x11111111 if bits == 4 else 0x01010101
    stored = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return stored | {"g_idx": g_idx.int()}, twin


def awq(weight, config):
    groups = torch.arange(weight.shape[1]) // config["group_size"]
    codes, scales, zeros, twin = round_to_nearest(weight, 4, groups, symmetric=False)
    qweight, qzeros = (words(part.T, 4, AWQ_FIELDS) for part in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, twin


def fp8(weight, config):
    rows, columns = config.get("weight_block_size") or weight.shape
    pool = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    scales = pool(weight.abs()[None])[0] / 448
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    each = each[: weight.shape[0], : weight.shape[1]]
    stored = {"weight": (weight / each).to(torch.float8_e4m3fn)}
    if "weight_block_size" in config:
        stored["weight_scale_inv"] = scales
    else:
        stored |= {"weight_scale": scales.reshape(()), "input_scale": torch.tensor(0.1)}
    return stored, stored["weight"].float() * each


def modelopt(weight, config):
    return nvfp4(weight) if config["quant_algo"] == "NVFP4" else fp8(weight, config)


def quantize(source, folder, config, wanted=lambda module: module.endswith("_proj")):
    """Returns the quantized checkpoint's folder, and its twin's."""
    write = {"gptq": gptq, "awq": awq, "fp8": fp8, "modelopt": modelopt}[config["quant_method"]]
    tensors = load_file(source / "model.safetensors")
    twins = dict(tensors)
    for name in twins:
        if wanted(module := name.removesuffix(".weight")):
            stored, twins[name] = write(tensors.pop(name).float(), config)
            tensors |= {f"{module}.{part}": tensor for part, tensor in stored.items()}
    quantized = copy_with(source, folder / "quantized", tensors, quantization_config=config)
    return quantized, copy_with(source, folder / "twin", twins)


def copy_with(source, folder, tensors, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx", ".*"))
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    old = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(old | config))
    return folder


def with_compressed_tensors(source, folder, weights):
    """The same pair, written by that format's own library."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source)
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    config = ct.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*1.mlp.down_proj"])
    ct.apply_quantization_config(model, config)
    twins = load_file(source / "model.safetensors")
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight, args = module.weight.data, scheme.weights
            groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
            overall = None
            if hasattr(module, "weight_global_scale"):
                overall = generate_gparam(weight.min(), weight.max())
                module.weight_global_scale.data = overall
            scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args, overall)
            module.weight_scale.data = scale
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero
            twins[f"{name}.weight"] = ct.fake_quantize(
                weight, scale, zero, args, global_scale=overall
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    quantized = copy_with(source, folder / "quantized", model.state_dict())
    compressor.update_config(str(quantized))
    return quantized, copy_with(source, folder / "twin", twins)


def as_compressed_tensors(gptq_folder, twin):
    """The pair again, with symmetric 4-bit GPTQ tensors laid out as compressed-tensors has them."""
    tensors = load_file(gptq_folder / "model.safetensors")
    old = json.loads((gptq_folder / "config.json").read_text())["quantization_config"]
    for name in [name for name in tensors if name.endswith(".qweight")]:
        module = name.removesuffix(".qweight")
        tensors[f"{module}.weight_packed"] = tensors.pop(name).T
        tensors[f"{module}.weight_scale"] = tensors.pop(f"{module}.scales").T
        del tensors[f"{module}.qzeros"], tensors[f"{module}.g_idx"]
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": old["group_size"]}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
    return copy_with(gptq_folder, twin.parent / "ct", tensors, quantization_config=config), twin
