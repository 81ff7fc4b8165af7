"""Random faults under load on a CPU, with clients that cancel at random. Nothing may be lost.

    python -m benchmarks.soak --faults 100
    python -m benchmarks.soak --faults 100 --engines 2 --ingresses 2
    python -m benchmarks.soak --faults 100 --nodes 3
    python -m benchmarks.soak --faults 0 --busy-minutes 10

With `--nodes`, one engine has a rank on each. A node is killed too, and the engine goes on without
it until a later turn brings another. The last keeps every core busy with other programs, and
expects no incident at all. It starts its own server, on a small random model.
"""

import argparse
import asyncio
import collections
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import psutil

from benchmarks.client import Answer, Client, inject, pids, request_body
from tests.support.cluster import Cluster
from tests.support.models import write_model
from tests.support.server import FAULTY, Server

KINDS = 24  # of request
WORKER_FAULTS = ["kill"] * 4 + [
    "stop",
    "stop",
    "raise",
    "illegal",
    "hang",
    "scribble-kv",
    "scribble-weights",
]
FAULTS = [("worker", fault) for fault in WORKER_FAULTS] + [
    (role, fault)
    for role in ("standby", "scheduler", "kv_manager", "supervisor", "engine", "ingress")
    for fault in ("kill", "stop")
]


NODE_FAULTS = [("node", "kill")] * 4


def body(number):
    return request_body(number, prompt=20 + 13 * number, output=120)


def footprint(server):
    """The count of processes, and each kind's MiB, without mapped files."""
    processes, sizes = server.family(), collections.Counter()
    for process in processes:
        memory, title = process.memory_info(), " ".join(process.cmdline())
        kind = re.match(r"ray::(\w+)", title)
        sizes[kind[1] if kind else process.name()] += (memory.rss - memory.shared) >> 20
    return len(processes), dict(sorted(sizes.items()))


async def take_or_return_node(client, cluster, rng):
    """Kill a node of a whole engine, or give a shrunk one its node back. Returns which it did."""
    status = await client.until(lambda status: pids(status, "worker"))
    gpus = status["engines"][0]["gpus"]
    if is_whole := gpus["used"] == gpus["wanted"]:
        cluster.kill(cluster.processes(cluster.node_of(rng.choice(pids(status, "worker")))))
    else:
        await asyncio.to_thread(cluster.add_node)
    await client.until(lambda status: len(pids(status, "worker")) == gpus["wanted"] - is_whole, 900)
    return "kill" if is_whole else "return"


async def soak(client, server, args):
    """`server` is a `Cluster` with `--nodes`."""
    rng, counts, going = random.Random(args.seed), collections.Counter(), True
    expected = [(await client.stream(Answer(body(n)))).tokens for n in range(KINDS)]

    is_ingress_struck = False  # Only then may a connection end early.

    async def keep_streaming():
        while going:
            answer = Answer(body(number := rng.randrange(KINDS)))
            patience = rng.uniform(0, 1) if rng.random() < 0.3 else None
            try:
                await asyncio.wait_for(client.stream(answer), patience)
                right = answer.complete and answer.tokens == expected[number]
            except TimeoutError:
                right = answer.tokens == expected[number][: len(answer.tokens)]
                counts["cancelled"] += 1
            except aiohttp.ClientError as error:
                right = answer.tokens == expected[number][: len(answer.tokens)]
                right &= is_ingress_struck
                answer.error = repr(error)
                counts["cut with their ingress"] += 1
            counts["right" if right else f"wrong: {answer.error or 'other tokens'}"] += 1

    def settled(status):
        serving = [engine for engine in status["engines"] if engine["state"] == "serving"]
        ranks = sum(engine["gpus"]["used"] for engine in serving)
        has_standbys = len(serving) == args.engines and len(pids(status, "standby")) == ranks
        return has_standbys and len(pids(status, "ingress")) == args.ingresses

    await client.until(settled)
    before = footprint(server)
    streams = [asyncio.create_task(keep_streaming()) for _ in range(8)]
    faults = FAULTS + NODE_FAULTS if args.nodes else FAULTS
    for turn in range(args.faults):
        # One fault in four comes without waiting for the next standby.
        hasty = rng.random() < 0.25
        role, fault = rng.choice([f for f in faults if not args.roles or f[0] in args.roles])
        if role == "node":
            is_ingress_struck = False
            done = await take_or_return_node(client, server, rng)
            print(f"{turn + 1}: {done} node; {dict(counts)}", flush=True)
            continue
        status = await client.until(lambda s, r=role, h=hasty: pids(s, r) and (h or settled(s)))
        await asyncio.sleep(rng.uniform(0, 0.5))
        is_ingress_struck = role == "ingress"
        with suppress(ProcessLookupError):
            inject(fault, victim := rng.choice(pids(status, role)))
        await client.until(lambda s, v=victim: not psutil.pid_exists(v) and s["state"] == "serving")
        print(f"{turn + 1}: {fault} {role}; {dict(counts)}", flush=True)
    spin = [
        sys.executable,
        "-c",
        f"import time\nt = time.time()\nwhile time.time() - t < {args.busy_minutes * 60}: pass",
    ]
    for hog in [subprocess.Popen(spin) for _ in range(os.cpu_count())]:
        await asyncio.to_thread(hog.wait)
    going = False
    await asyncio.gather(*streams)
    status = await client.until(lambda s: settled(s) and not any(s["requests"].values()))
    time.sleep(5)
    after = footprint(server)
    print(f"Streams: {dict(counts)}. Incidents: {len(status['incidents'])}.")
    print(f"Blocks held: {status['kv']['used_blocks']}. Processes and MiB:\n{before}\n{after}")
    clean = counts.keys() <= {"right", "cancelled", "cut with their ingress"}
    clean &= not status["kv"]["used_blocks"]
    return clean and after[0] <= before[0] and (args.faults or not status["incidents"])


async def main(args):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        flags = ["--attention-backend", FAULTY, "--num-gpu-blocks-override", 120]
        flags += ["--data-parallel-size", args.engines, "--api-server-count", args.ingresses]
        flags += ["--step-timeout", 1.5] if args.faults else []
        model = write_model(Path(folder), "llama")
        if args.nodes:
            cluster = stack.enter_context(Cluster())
            for _ in range(args.nodes):
                cluster.add_node()
            flags += ["--ray-address", cluster.address, "-tp", args.nodes]
            flags += ["--min-gpus", args.nodes - 1, "--regrow-delay", 1]
            server = stack.enter_context(Server(model, *flags, env=cluster.env))
            target, faults = cluster, cluster.api.faults
        else:
            target = server = stack.enter_context(Server(model, *flags))
            faults = server.faults
        os.environ["STILLUP_FAULT_DIR"] = str(faults)
        async with Client(f"http://127.0.0.1:{server.port}") as client:
            return await soak(client, target, args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--engines", type=int, default=1)
    parser.add_argument("--ingresses", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=0, help="at least 2, with one engine")
    parser.add_argument("--roles", nargs="+", help="strike only these, such as engine ingress")
    parser.add_argument("--busy-minutes", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(0 if asyncio.run(main(parser.parse_args())) else "The soak failed.")
