"""Features in random combination, each served for real and through a killed worker.

The seed is fixed, and each choice of each feature comes up in every few draws. `COMBINATIONS=60`
goes on to more of them.
"""

import json
import os
import random
from typing import NamedTuple

import pytest
from safetensors.torch import load_file

from tests.modeling.test_quantization import FORMATS
from tests.support import adapters, drafters, models
from tests.support.published import Published, with_experts_unstacked
from tests.support.quantized import copy_with, quantize
from tests.support.server import Server

pytestmark = pytest.mark.slow

TOKENS = 200
PUBLISHED = ["deepseek-v3", "gemma-4-26b", "gpt-oss"]
WITH_MTP = ["qwen3.5-moe", "glm4-moe"]
PARALLELISM = {
    "one rank": [],
    "TP 2": ["-tp", 2],
    "EP 2": ["-tp", 2, "--enable-expert-parallel"],
    "PP 2": ["-pp", 2],
}
CHAT = {"messages": [{"role": "user", "content": "Tell a long story."}], "max_tokens": TOKENS}
DIALECTS = {
    "completions": {"prompt": "Tell a long story.", "max_tokens": TOKENS},
    "chat/completions": CHAT,
    "messages": CHAT,
    "responses": {"input": "Tell a long story.", "max_output_tokens": TOKENS},
}
CHOICES = {
    "family": ["llama", *WITH_MTP, *PUBLISHED],
    "quantization": [None, "fp8", "gptq", "nvfp4"],
    "parallelism": list(PARALLELISM),
    "speculation": [None, "ngram", "draft_model", "eagle3", "mtp"],
    "adapter": [False, True],
    "dialect": list(DIALECTS),
}
Combination = NamedTuple("Combination", [(feature, object) for feature in CHOICES])


def is_possible(drawn):
    """Whether such a checkpoint could exist."""
    if drawn.speculation == "mtp" and drawn.family not in WITH_MTP:
        return False
    if drawn.family == "gpt-oss":
        return drawn.quantization is None  # It is in MXFP4 already.
    return drawn.family != "llama" or drawn.parallelism != "EP 2"


def draw(count):
    rng, combinations, size = random.Random(0), [], len(CHOICES["family"])
    while len(combinations) < count:
        columns = [
            rng.sample(c, len(c)) + rng.choices(c, k=size - len(c)) for c in CHOICES.values()
        ]
        batch = list(map(Combination, *(rng.sample(column, size) for column in columns)))
        if all(map(is_possible, batch)):
            combinations += batch
    return combinations[:count]


def write_files(folder, drawn):
    """Returns the flags that serve them."""
    model, flags = folder / "model", ["--served-model-name", "base"]
    if drawn.family in PUBLISHED:
        reference = Published(model, drawn.family).reference
    else:
        reference = models.reference_model(models.write_model(model, drawn.family))
    if drawn.speculation:
        config = {"method": drawn.speculation}
        if drawn.speculation == "ngram":
            config["prompt_lookup_max"] = 1
        elif drawn.speculation == "mtp":
            drafters.add_mtp(model)
        elif drawn.speculation == "eagle3":
            llama = models.write_model(folder / "llama", "llama")  # It has every family's width.
            config["model"] = str(drafters.write_eagle3(folder / "drafter", llama))
        else:
            config["model"] = str(models.write_model(folder / "drafter", "mistral-window"))
        flags += ["--speculative-config", json.dumps(drafters.fixed(3, **config))]
    if drawn.adapter:
        adapter = adapters.adapt(reference, folder / "adapter", target_modules=["o_proj"])
        flags += ["--enable-lora", "--lora-modules", f"tuned={adapter}"]
    if drawn.quantization == "fp8":
        flags += ["--quantization", "fp8"]
    elif drawn.quantization:
        model = quantized(model, FORMATS[drawn.quantization])
    return [model, *flags, *PARALLELISM[drawn.parallelism]]


def quantized(model, config):
    def wanted(module):
        return module.endswith(("_proj", "_with_mqa", "in_proj_qkv", "in_proj_z"))

    tensors = with_experts_unstacked(load_file(model / "model.safetensors"))
    source = copy_with(model, model.with_name("unstacked"), tensors)
    return quantize(source, model.parent, config, wanted)[0]


def text_of(event):
    """In any of the dialects. A random model's thoughts count as its text."""
    if "choices" in event:
        [choice] = event["choices"]
        event = choice if "text" in choice else choice["delta"]
    elif isinstance(event.get("delta"), dict):
        event = event["delta"]
    keys = "text", "content", "reasoning", "thinking", "delta"
    return "".join(event[key] for key in keys if isinstance(event.get(key), str))


def stream(server, drawn):
    body = DIALECTS[drawn.dialect] | {"model": "tuned" if drawn.adapter else "base"}
    body |= {"stream": True, "seed": 1, "temperature": 1, "ignore_eos": True}
    with server.http.stream("POST", f"/v1/{drawn.dialect}", json=body) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert not event.get("error"), event
                if not event.get("type", "").endswith(".done") and (text := text_of(event)):
                    yield text


@pytest.mark.parametrize(
    "drawn",
    draw(int(os.environ.get("COMBINATIONS", 6))),
    ids=lambda drawn: ", ".join(map(str, drawn)),
)
def test_a_killed_worker_changes_no_answer(tmp_path, drawn):
    with Server(*write_files(tmp_path, drawn)) as server:
        server.until_ready()
        answer, pieces = "", stream(server, drawn)
        while len(answer) < 20:
            answer += next(pieces)
        server.signal("worker", "SIGKILL", rank=-1)
        answer += "".join(pieces)
        status = server.until_idle()
        [incident] = status["incidents"]
        assert incident["pause_ms"] > 0
        assert status["tokens"]["generated"] == TOKENS
        is_drafting = drawn.speculation is not None and drawn.parallelism != "PP 2"
        assert (status["drafts"]["verified"] > 0) == is_drafting
        assert answer == "".join(stream(server, drawn))
