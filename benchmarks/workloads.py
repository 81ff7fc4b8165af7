"""Put workloads through a running OpenAI-compatible server: Stillup, or another to compare with.

python -m benchmarks.workloads [--url URL] [WORKLOAD ...]
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import string
import time
from functools import partial
from typing import NamedTuple

from benchmarks.client import Client

ITEM = {"name": {"type": "string", "maxLength": 40}, "count": {"enum": list(range(100))}}
ITEMS = {"type": "object", "properties": ITEM, "required": [*ITEM], "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEMS, "minItems": 50}  # longer than any answer here


class Load(NamedTuple):
    clients: int
    bodies: list[dict]
    arrivals: list[float] | None = None  # seconds from the start; else as soon as a client is free


def uniform(clients, requests, prompt, output, rng, shared=0, **fields):
    prefix, fields = rng.choices(range(2, 1000), k=shared), fields | {"max_tokens": output}
    prompts = (prefix + rng.choices(range(2, 1000), k=prompt) for _ in range(requests))
    return Load(clients, [fields | {"prompt": tokens} for tokens in prompts])


def half_json(rng):
    load = WORKLOADS["chat"](rng)
    for body in load.bodies[::2]:
        body["structured_outputs"] = {"json": SCHEMA}
    return load


def over_adapters(rng):
    """`chat`, spread evenly over the eight that `benchmarks.adapters` writes."""
    load = WORKLOADS["chat"](rng)
    for number, body in enumerate(load.bodies):
        body["model"] = f"lora{number % 8}"
    return load


def chat_body(rng, characters, output):
    content = "".join(rng.choices(string.ascii_lowercase + " " * 5, k=characters))
    return {"messages": [{"role": "user", "content": content}], "max_tokens": output}


def mixed(rng, requests=200, rate=20):
    """Chats that arrive at random, with log-normal lengths, and top-p."""

    def length(median, most):
        return min(most, 2 + int(median * rng.lognormvariate(0, 0.8)))

    sampling = {"temperature": 0.7, "top_p": 0.9}
    bodies = [chat_body(rng, length(600, 8000), length(150, 600)) for _ in range(requests)]
    arrivals = itertools.accumulate(rng.expovariate(rate) for _ in bodies)
    return Load(requests, [body | sampling for body in bodies], list(arrivals))


def penalized(rng):
    """Long chats with a repetition penalty below 1, which rewards loops."""
    return Load(8, [chat_body(rng, 8000, 1600) | {"repetition_penalty": 0.25} for _ in range(40)])


WORKLOADS = {
    "single": partial(uniform, 1, 4, 128, 256),
    "chat": partial(uniform, 64, 256, 1024, 256),
    "flood": partial(uniform, 256, 1024, 128, 128),
    "prefix": partial(uniform, 64, 256, 128, 128, shared=4096),
    "long": partial(uniform, 1, 2, 32000, 64),
    "mixed": mixed,
    "half-json": half_json,
    "penalized": penalized,
    "adapters": over_adapters,
}
USUAL = ["single", "chat", "flood", "prefix", "long", "mixed"]
LINE = (
    "{out_tok_s:8} tokens/s; medians: first token {ttft_p50_ms} ms, then {tpot_p50_ms} ms each; "
    "p99 gap {gap_p99_ms} ms"
)


async def timed(http, body):
    """When each chunk of the answer came, from the moment of asking, and its token count."""
    body = {"temperature": 1, "ignore_eos": True, "stream": True} | body
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    sent, times, chunks = time.perf_counter(), [], []
    async with http.post(route, json=body | {"stream_options": {"include_usage": True}}) as reply:
        async for chunk in reply.content.iter_any():
            chunks.append(chunk)
            if b'"text"' in chunk or b'"content"' in chunk:
                times.append(time.perf_counter() - sent)
    last = b"".join(chunks).removesuffix(b"data: [DONE]\n\n").rpartition(b"\ndata: ")[2]
    if not (usage := json.loads(last).get("usage")):
        raise RuntimeError(f"HTTP {reply.status}: {last}")
    return times, usage["completion_tokens"]


async def measure(http, load):
    began, clients = time.perf_counter(), asyncio.Semaphore(load.clients)

    async def ask(body, arrival):
        await asyncio.sleep(arrival)
        async with clients:
            return await timed(http, body)

    answers = await asyncio.gather(*map(ask, load.bodies, load.arrivals or itertools.repeat(0)))
    rate = sum(tokens for _, tokens in answers) / (time.perf_counter() - began)
    first = statistics.median(times[0] for times, _ in answers)
    each = statistics.median((times[-1] - times[0]) / max(1, n - 1) for times, n in answers)
    gaps = sorted(b - a for times, _ in answers for a, b in itertools.pairwise(times)) or [0]
    return {
        "out_tok_s": round(rate, 1),
        "ttft_p50_ms": round(first * 1e3, 1),
        "tpot_p50_ms": round(each * 1e3, 2),
        "gap_p99_ms": round(gaps[len(gaps) * 99 // 100] * 1e3, 1),
    }


async def measure_all(http, names):
    for sampling in ({}, {"top_p": 0.9}):  # a server may compile kernels on their first use
        await measure(http, uniform(64, 128, 256, 16, random.Random(), **sampling))
    results = {}
    for name in names:
        load = WORKLOADS[name](random.Random(name))
        for adapter in {body["model"] for body in load.bodies if "model" in body}:
            await timed(http, {"model": adapter, "prompt": [2], "max_tokens": 1})  # loads it
        results[name] = await measure(http, load)
        print(f"{name:10}", LINE.format(**results[name]), flush=True)
    return results


async def main(url, names):
    async with Client(url) as client:
        await measure_all(client.http, names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    asyncio.run(main(args.url, args.names or USUAL))
