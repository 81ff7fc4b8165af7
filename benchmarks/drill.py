"""Stream under load, break the server's workers, and report the pause that clients saw.

    python -m benchmarks.drill --faults kill,stop --plot drill.png
    python -m benchmarks.drill --faults kill --role engine

Run it on the workers' host, as the user who started them. `kill` and `stop` are signals. `illegal`
and `hang` need a server started with the backend in `benchmarks/faulty_backend.py`.
"""

import argparse
import asyncio
import itertools
import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.client import Answer, Client, inject, pids, request_body

NAMES = {"kill": "SIGKILL", "stop": "SIGSTOP", "illegal": "illegal access", "hang": "hung kernel"}


def gpu_mebibytes():
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


def longest_gap(answers, start, end):
    pairs = (pair for answer in answers for pair in itertools.pairwise(answer.times))
    return max((b - a for a, b in pairs if b > start and a < end), default=0)


async def drill(client, args):
    answers, events, numbers, going = [], [], itertools.count(), True

    async def keep_streaming():
        while going:
            answers.append(Answer(request_body(next(numbers), args.prompt, args.output)))
            await client.stream(answers[-1])

    def ready(status):
        serving = [engine for engine in status["engines"] if engine["state"] == "serving"]
        return len(serving) >= engines and (args.no_standby or pids(status, "standby"))

    def has_recovered(status, before):
        new = [incident for incident in status["incidents"] if incident not in before["incidents"]]
        return new and new[-1]["pause_ms"] is not None and status["state"] == "serving"

    engines = len((await client.status())["engines"])
    streams = [asyncio.create_task(keep_streaming()) for _ in range(args.streams)]
    await asyncio.sleep(args.lead)
    for turn, fault in enumerate(args.faults.split(",") * args.rounds):
        before = await client.until(ready)
        memory = await asyncio.to_thread(gpu_mebibytes)
        victims, start = pids(before, args.role), time.monotonic()
        inject(fault, victims[turn % len(victims)])
        await client.until(partial(has_recovered, before=before))
        await asyncio.sleep(1.5)
        gap = longest_gap(answers, start, time.monotonic())
        incident = (await client.status())["incidents"][-1]
        events.append({"fault": fault, "at": start, "gap": gap})
        used = f"{before['kv']['used_blocks'] / before['kv']['total_blocks']:4.0%} of KV held"
        held = f", {memory} MiB on GPUs" if memory else ""
        print(f"{fault:8} longest gap {gap * 1000:5.0f} ms; before it {used}{held}; ", end="")
        print(f"{incident['cause'][:70]}: {incident['action']}", flush=True)
    going = False
    await asyncio.gather(*streams)
    return answers, events


async def changed(client, answers, at_once):
    """The answers that differ when they are asked for again, undisturbed."""
    again = []
    for first in range(0, len(answers), at_once):
        batch = answers[first : first + at_once]
        again += await asyncio.gather(*(client.stream(Answer(answer.body)) for answer in batch))
    return [old for old, new in zip(answers, again, strict=True) if old.tokens != new.tokens]


def plot(timeline, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(10, 2.8), layout="constrained")
    times, width = timeline["token_times"], 0.1
    bins = [n * width for n in range(int(times[-1] / width))]
    axes.hist(times, bins, weights=[1 / width] * len(times), color="#2a6f97")
    top = axes.get_ylim()[1] * 1.25
    for event in timeline["events"]:
        label = f" {NAMES.get(event['fault'], event['fault'])}\n {event['gap'] * 1000:.0f} ms"
        axes.axvline(event["at"], color="#c1121f", linewidth=1)
        axes.text(event["at"], top, label, va="top", color="#c1121f")
    axes.set(xlabel="seconds", ylabel="events received a second", ylim=(0, top), xlim=(0, bins[-1]))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


async def main(args):
    async with Client(args.url) as client:
        answers, events = await drill(client, args)
        bad = [answer for answer in answers if not answer.complete]
        if args.exact:
            bad += await changed(client, answers, args.streams)
    zero = answers[0].sent
    timeline = {
        "token_times": sorted(round(t - zero, 3) for answer in answers for t in answer.times),
        "events": [event | {"at": event["at"] - zero} for event in events],
    }
    if args.json:
        args.json.write_text(json.dumps(timeline))
    if args.plot:
        plot(timeline, args.plot)
    print(f"{len(answers)} streams, {len(bad)} failed or changed.")
    sys.exit(f"The first: {bad[0].error or 'its tokens differ'}" if bad else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--faults", default="kill,stop", help="in turn; default: %(default)s")
    parser.add_argument("--role", choices=("worker", "engine"), default="worker", help="to strike")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=1024, help="tokens")
    parser.add_argument("--output", type=int, default=256, help="tokens")
    parser.add_argument("--lead", type=float, default=4, help="seconds of load before the first")
    parser.add_argument("--no-standby", action="store_true", help="the server has none")
    parser.add_argument("--exact", action="store_true", help="compare tokens; for float32 on CPUs")
    parser.add_argument("--plot", type=Path, help="write the timeline as an image")
    parser.add_argument("--json", type=Path, help="write the timeline as data")
    asyncio.run(main(parser.parse_args()))
