"""Random LoRA adapters, written by peft, and peft as the reference."""

import functools

import peft
import torch
import transformers

from contracts.requests import Adapter
from modeling.adapters.peft_folder import read_adapter


def _base(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def write_adapter(model, folder, seed=0, dtype=torch.float32, **options):
    return adapt(_base(model), folder, seed, dtype, **options)


def adapt(base, folder, seed=0, dtype=torch.float32, **options):
    """`base` is transformers' model, which has the adapter from then on."""
    torch.manual_seed(seed)
    options = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:  # It starts as zeros.
                parameter.normal_(std=0.1)
    adapted.to(dtype).save_pretrained(folder)
    return folder


@functools.cache
def _reference(model, adapter):
    base = _base(model)
    return (peft.PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


@torch.no_grad()
def peft_logits(model, adapter, prompt, answer):
    """Those that the answer's tokens would be drawn from. `adapter` is a folder, or None."""
    tokens = torch.tensor([[*prompt, *answer[:-1]]])
    return _reference(model, adapter)(input_ids=tokens).logits[0, len(prompt) - 1 :]


def is_pefts_answer(model, adapter, prompt, answer):
    return peft_logits(model, adapter, prompt, answer).argmax(1).tolist() == answer


def local_adapter(folder, settings):
    """With its weights themselves, in place of a reference to Ray's object store."""
    summary, weights = read_adapter(str(folder), settings)
    return Adapter(folder.name, summary.digest, weights)
