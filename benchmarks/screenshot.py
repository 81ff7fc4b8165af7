"""A screenshot's time to its first token, and how long it makes other streams wait.

python -m benchmarks.shapes qwen3.5-9b /tmp/m && python -m benchmarks.screenshot --equip /tmp/m
stillup serve /tmp/m --load-format dummy &
python -m benchmarks.screenshot
"""

import argparse
import asyncio
import base64
import io
import json
import random
import statistics
import time
from itertools import pairwise
from pathlib import Path

from PIL import Image, ImageDraw

from benchmarks.client import Answer, Client, request_body

IMAGE_TOKENS = {"<|vision_start|>": 248053, "<|vision_end|>": 248054, "<|image_pad|>": 248056}
PROCESSOR = {
    "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def equip(folder):
    """Give a folder with a Qwen3.5's shape its image processor, image tokens and tower."""
    config = json.loads((folder / "config.json").read_text())
    if "vision_config" not in config:  # transformers' defaults give the tower's other sizes
        config = {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": config,
            "vision_config": {"out_hidden_size": config["hidden_size"]},
        }
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, taken = tokenizer["model"]["vocab"], IMAGE_TOKENS.values()
    vocabulary = {word: token for word, token in vocabulary.items() if token not in taken}
    tokenizer["model"]["vocab"] = vocabulary | IMAGE_TOKENS
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {entry["id"]: entry for entry in tokenizer["added_tokens"]}
    for word, token in IMAGE_TOKENS.items():
        added[token] = flags | {"id": token, "content": word, "special": True}
    tokenizer["added_tokens"] = list(added.values())
    files = {"config": config, "tokenizer": tokenizer, "preprocessor_config": PROCESSOR}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def screenshot_chat(width, height):
    """Windows full of text, never the same twice."""
    screen = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(screen)
    for left in range(0, width, 480):
        pen.rectangle((left, 0, left + 470, height), tuple(random.choices(range(200, 256), k=3)))
        for top in range(0, height, 18):
            pen.text((left + 8, top), random.randbytes(30).hex(" ", 4), "black")
    file = io.BytesIO()
    screen.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


async def first_tokens(client, chats):
    """The median of their times, one after another, and the last one's usage."""
    seconds = []
    for chat in chats:
        began = time.monotonic()
        async with client.http.post("/v1/chat/completions", json=chat) as response:
            reply = await response.json()
        if "error" in reply:
            raise SystemExit(reply["error"]["message"])
        seconds.append(time.monotonic() - began)
    return f"median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s", reply["usage"]


def longest_gap(answers, start, end):
    """Between two events of one stream. Every stream must have lasted until `end`."""
    if any(answer.finish_reason or answer.error for answer in answers):
        raise SystemExit(f"A stream ended early: {[a.error or a.finish_reason for a in answers]}")
    gaps = (pairwise([*answer.times, end]) for answer in answers)
    return max(b - a for own in gaps for a, b in own if start < b <= end)


async def main(args):
    chats = [screenshot_chat(*args.size) for _ in range(1 + 2 * args.count + args.together)]
    (first, *alone), beside = chats[: 1 + args.count], chats[1 + args.count : 1 + 2 * args.count]
    async with Client(args.url) as client:
        seconds, usage = await first_tokens(client, [first])
        print(f"The server's first, of {usage['prompt_tokens']} tokens: {seconds}")
        print(f"Alone: {(await first_tokens(client, alone))[0]}")
        seconds, usage = await first_tokens(client, alone)
        print(f"Again, {usage['prompt_tokens_details']['cached_tokens']} cached: {seconds}")

        answers = [Answer(request_body(n, 128, args.output)) for n in range(args.streams)]
        streams = asyncio.gather(*map(client.stream, answers))
        while not all(answer.times or answer.error for answer in answers):
            await asyncio.sleep(0.1)
        phases = {
            "no screenshots": lambda: asyncio.sleep(1, ["none"]),
            "one at a time": lambda: first_tokens(client, beside),
            f"{args.together} at once": lambda: _at_once(client, chats[1 + 2 * args.count :]),
        }
        for name, phase in phases.items():
            began = time.monotonic()
            seconds = (await phase())[0]
            gap = longest_gap(answers, began, time.monotonic())
            print(f"Beside {args.streams} streams, {name}: {seconds}; longest gap {gap:.3f} s")
        streams.cancel()
        await asyncio.gather(streams, return_exceptions=True)
        print(f"Incidents: {(await client.status())['incidents']}")


async def _at_once(client, chats):
    began = time.monotonic()
    await asyncio.gather(*(first_tokens(client, [chat]) for chat in chats))
    return [f"all after {time.monotonic() - began:.3f} s"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--equip", type=Path, metavar="FOLDER", help=equip.__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--size", nargs=2, type=int, default=(1920, 1080), metavar=("W", "H"))
    parser.add_argument("--count", type=int, default=7, help="Screenshots in each measurement.")
    parser.add_argument("--together", type=int, default=4, help="Screenshots that come at once.")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--output", type=int, default=3800, help="The most tokens in a stream.")
    flags = parser.parse_args()
    if flags.equip:
        equip(flags.equip)
    else:
        asyncio.run(main(flags))
