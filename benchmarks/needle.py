"""Hide a number in filler text, ask for it, and map where a running server finds it.

    python -m benchmarks.needle --lengths 2000,8000,16000 --plot needle.png plain=URL dca=URL

To try Dual Chunk Attention on a model that wasn't released with it, serve it with, say,

    --hf-overrides '{"max_position_embeddings": 32768, "dual_chunk_attention_config":
      {"chunk_size": 6144, "local_size": 512, "sparse_attention_threshold": 1024}}'

Sparse prefill also needs budgets beside its `config.json`: see `benchmarks.shapes.write_budgets`.
"""

import argparse
import asyncio
import json
import random
from pathlib import Path

from benchmarks.client import Client

DEPTHS = (0, 0.25, 0.5, 0.75, 1)
THINGS = ("river", "meadow", "harbour", "forest", "village", "orchard", "mountain", "garden")
STATES = ("quiet", "green", "cold", "bright", "empty", "misty", "wide", "still")
OPENING = "There is a pass key hidden in the text below. Find it and remember it.\n\n"
QUESTION = "\n\nWhat is the pass key? The pass key is"


def filler(rng, sentences):
    return [f"The {rng.choice(THINGS)} is {rng.choice(STATES)}." for _ in range(sentences)]


async def post(client, route, **body):
    async with client.http.post(route, json=body) as response:
        if response.status != 200:
            raise SystemExit(await response.text())
        return await response.json()


async def retrieval(url, lengths, trials):
    """The share found, by depth and then by length."""
    async with Client(url) as client:
        sample = await post(client, "/tokenize", prompt=" ".join(filler(random.Random(0), 1000)))

        async def found(length, depth, trial):
            rng = random.Random(f"{length} {depth} {trial}")
            text, key = filler(rng, length * 1000 // sample["count"]), rng.randrange(10000, 100000)
            text.insert(round(depth * len(text)), f"The pass key is {key}. Remember it.")
            prompt = OPENING + " ".join(text) + QUESTION
            reply = await post(client, "/v1/completions", prompt=prompt, temperature=0)
            return str(key) in reply["choices"][0]["text"]

        async def share(length, depth):
            hits = await asyncio.gather(*(found(length, depth, n) for n in range(trials)))
            return sum(hits) / trials

        return [[await share(length, depth) for length in lengths] for depth in DEPTHS]


def plot(results, path):
    import matplotlib.pyplot as plt

    maps, lengths = results["found"], results["lengths"]
    size = 3.4 * len(maps) + 1, 2.8
    figure, [row] = plt.subplots(1, len(maps), figsize=size, layout="constrained", squeeze=False)
    for axes, (label, shares) in zip(row, maps.items(), strict=True):
        axes.set_facecolor("lightgrey")  # shows through a NaN
        image = axes.imshow(shares, vmin=0, vmax=1, cmap="Blues", aspect="auto")
        axes.set_xticks(range(len(lengths)), [f"{length / 1000:g}k" for length in lengths])
        axes.set_yticks(range(len(DEPTHS)), [f"{depth:.0%}" for depth in DEPTHS])
        axes.set(title=label, xlabel="prompt tokens")
    row[0].set_ylabel("depth of the needle")
    figure.colorbar(image, label="share found")
    figure.savefig(path, dpi=130)


async def main(args):
    lengths = [int(length) for length in args.lengths.split(",")]
    labels, urls = zip(*(server.split("=", 1) for server in args.servers), strict=True)
    maps = await asyncio.gather(*(retrieval(url, lengths, args.trials) for url in urls))
    results = {"lengths": lengths, "found": dict(zip(labels, maps, strict=True))}
    for label, shares in results["found"].items():
        means = (sum(column) / len(DEPTHS) for column in zip(*shares, strict=True))
        print(
            label, *(f"{n}: {mean:.0%}" for n, mean in zip(lengths, means, strict=True)), sep="  "
        )
    if args.json:
        args.json.write_text(json.dumps(results))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", default=["found=http://127.0.0.1:8000"])
    parser.add_argument("--lengths", default="2000,4000,7500,12000,16000,24000", help="tokens")
    parser.add_argument("--trials", type=int, default=4, help="for each length and depth")
    parser.add_argument("--plot", type=Path, help="write the heat map as an image")
    parser.add_argument("--json", type=Path, help="write it as data")
    asyncio.run(main(parser.parse_args()))
