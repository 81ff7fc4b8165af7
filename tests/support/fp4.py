"""FP4 checkpoints, written from the formats' definitions and with none of the loader's code."""

import torch

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _rounded(groups, scales):
    """Bytes of two codes each, and the weights that they stand for."""
    scaled = groups / scales[..., None]
    nearest = (scaled.abs()[..., None] - VALUES).abs().argmin(-1)
    codes = (nearest + 8 * (scaled < 0)).to(torch.uint8)
    twin = VALUES[nearest] * scaled.sign() * scales[..., None]
    return codes[..., ::2] | codes[..., 1::2] << 4, twin.flatten(-2)


def mxfp4(weight):
    """[..., outputs, inputs] as gpt-oss's blocks and scales."""
    groups = weight.unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    return _rounded(groups, 2**exponents)[0], (exponents + 127).to(torch.uint8)


def nvfp4(weight):
    """One matrix's tensors as ModelOpt names them, and the weights that they stand for."""
    groups, global_scale = weight.unflatten(1, (-1, 16)), weight.abs().max() / 6 / 448
    scales = (groups.abs().amax(2) / 6 / global_scale).to(torch.float8_e4m3fn)
    pairs, twin = _rounded(groups, scales.float() * global_scale)
    stored = {"weight": pairs.flatten(1), "weight_scale": scales, "weight_scale_2": global_scale}
    return stored | {"input_scale": torch.tensor(0.1)}, twin
