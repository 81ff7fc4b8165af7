"""16 concurrent requests on a CPU, beside transformers' batched `generate`.

python -m benchmarks.cpu [MODEL]
"""

import asyncio
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.client import Answer, Client, request_body
from tests.support.server import Server

REQUESTS, PROMPT, OUTPUT = 16, 128, 64


def bodies(turn):
    return [request_body(2 * (turn * REQUESTS + n), PROMPT, OUTPUT) for n in range(REQUESTS)]


def rates(answer, turns):
    for turn in range(turns):
        began = time.perf_counter()
        answer(bodies(turn))
        yield REQUESTS * OUTPUT / (time.perf_counter() - began)


def main(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def generate(batch):
        prompts = torch.tensor([body["prompt"] for body in batch])
        lengths = {"min_new_tokens": OUTPUT, "max_new_tokens": OUTPUT}
        model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)

    async def ask(batch):
        async with Client(f"http://127.0.0.1:{server.port}") as client:
            answers = await asyncio.gather(*(client.stream(Answer(body)) for body in batch))
        assert all(answer.complete for answer in answers)

    # Before and after, since a host's speed drifts. Even an idle server would slow it.
    theirs = [*rates(generate, 2)]
    with Server(name) as server:
        server.until_ready()
        ours = [*rates(lambda batch: asyncio.run(ask(batch)), 4)]
    theirs += rates(generate, 2)
    for side, each in {"transformers": theirs, "Stillup": ours}.items():
        print(f"{side}: {statistics.median(each):.0f} tokens/s ({min(each):.0f}-{max(each):.0f})")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
