"""Write random LoRA adapters on all of a model's projections, in PEFT's format.

    python -m benchmarks.adapters /tmp/llama-8b /tmp/adapters

It prints the flags that serve them as lora0, lora1 and so on, for the `adapters` workload.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from contracts.settings import parse_settings
from modeling.adapters.peft_folder import CONFIG_FILE, TENSOR_FILE, adaptable_modules
from modeling.checkpoint.files import read_model_spec


def write_adapter(model, folder, rank, seed):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for module, (outputs, inputs) in adaptable_modules(model).items():
        for name, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
            values = torch.randn(shape, generator=generator) / (2 * shape[1] ** 0.5)
            tensors[f"base_model.model.{module}.lora_{name}.weight"] = values.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / TENSOR_FILE)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--hf-overrides")
    args = parser.parse_args()
    options = {"model": args.model, "hf_overrides": args.hf_overrides, "load_format": "dummy"}
    model = read_model_spec(parse_settings(options))
    modules = [
        f"lora{n}={write_adapter(model, args.folder / f'lora{n}', args.rank, seed=n)}"
        for n in range(args.count)
    ]
    limits = f"--max-loras {args.count} --max-lora-rank {args.rank}"
    print("--enable-lora", limits, "--lora-modules", *modules)
