from dataclasses import replace

import pytest

from attention.choice import LIBRARIES, choose_backends
from attention.description import AttentionDescription
from contracts.errors import StartupError
from contracts.hardware import Device
from execution.startup.devices import require_kernels_for
from serve_app.cli.plan_command import imagined_gpus

MODERN = ["triton", "vllm-flash-attn", "flashinfer", "flash-attn", "xformers", "torch"]
PLAIN = AttentionDescription(32, 8, 128, 128)


def choice(gpu, named=None, libraries=LIBRARIES, dtype="float16"):
    device = imagined_gpus(gpu)[0] if gpu != "cpu" else Device("cpu")
    return choose_backends(replace(device, libraries=frozenset(libraries)), dtype, [PLAIN], named)


@pytest.mark.parametrize(
    ("gpu", "with_everything", "with_torch_alone"),
    [
        ("v100", ["xformers", "torch"], ["torch"]),
        ("t4", ["flashinfer", "xformers", "torch"], ["torch"]),
        ("2080ti", ["flashinfer", "xformers", "torch"], ["torch"]),
        ("a800", MODERN, ["triton", "torch"]),
        ("l40s", MODERN, ["triton", "torch"]),
        ("h100", MODERN, ["triton", "torch"]),
        ("b200", [name for name in MODERN if name != "xformers"], ["triton", "torch"]),
        ("cpu", ["torch"], ["torch"]),
    ],
)
def test_the_table(gpu, with_everything, with_torch_alone):
    assert choice(gpu) == with_everything
    assert choice(gpu, libraries=["triton"]) == with_torch_alone


def test_what_must_compile_for_minutes_has_to_be_named():
    assert choice("t4", libraries=["flashinfer-python"]) == ["torch"]
    assert choice("t4", "FLASHINFER", ["flashinfer-python"]) == ["flashinfer"]


@pytest.mark.parametrize(
    ("gpu", "version", "usable"),
    [
        ("t4", "0.6.9", False),
        ("t4", "0.6.15.post1", False),
        ("t4", "0.6.16", True),
        ("2080ti", "0.7.0+cu130", True),
        ("a100", "0.6.14", True),
    ],
)
def test_turing_needs_a_recent_flashinfer(gpu, version, usable):
    device = replace(imagined_gpus(gpu)[0], libraries=LIBRARIES, flashinfer_version=version)
    assert ("flashinfer" in choose_backends(device, "float16", [PLAIN], None)) == usable
    if not usable:
        with pytest.raises(StartupError, match=f"0.6.16 or later on Turing; .* has {version}"):
            choose_backends(device, "float16", [PLAIN], "flashinfer")


def test_names():
    assert choice("h100", "FLASH_ATTN") == ["vllm-flash-attn", "flash-attn"]
    assert choice("h100", "FLASH_ATTN", ["flash-attn-4"]) == ["flash-attn"]
    assert choice("h100", "TRITON_ATTN") == choice("h100", "Triton") == ["triton"]
    assert choice("v100", "triton, XFORMERS, my:Own") == ["xformers", "my:Own"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("v100", "flashinfer"), "capability 7.5; this V100 has 7.0. Use xformers or torch."),
        (("a100", "flash-attn", ["flash-attn-4"]), "needs the package flash-attn"),
        (("h100", "flashinfer", LIBRARIES, "float32"), "needs a 16-bit dtype"),
        (("cpu", "triton"), "needs a GPU. Use torch."),
        (("h100", "fastest,torch"), "fastest is not an attention backend"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(StartupError, match=words):
        choice(*arguments)


def test_a_torch_build_without_the_gpu_is_explained():
    cuda13 = ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]
    require_kernels_for("T4", (7, 5), cuda13)
    with pytest.raises(StartupError, match=r"no kernels for this V100.*CUDA 12\.6"):
        require_kernels_for("V100", (7, 0), cuda13)
