"""Start each server in turn, time its first answer and the workloads, and stop it.

python -m benchmarks.compare results.jsonl "LABEL=COMMAND" ...
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from benchmarks.client import Client
from benchmarks.workloads import USUAL, measure_all, timed


async def healthy(http):
    with suppress(aiohttp.ClientError):
        async with http.get("/health") as reply:
            return reply.ok
    return False


async def run(url, command, log, names):
    async with Client(url) as client:
        if await healthy(client.http):
            sys.exit(f"Another server is running at {url}.")
        began = time.perf_counter()
        with subprocess.Popen(shlex.split(command), stdout=log, stderr=log) as server:
            try:
                while not await healthy(client.http):
                    if server.poll() is not None:
                        sys.exit(f"`{command}` exited: see {log.name}.")
                    await asyncio.sleep(0.2)
                await timed(client.http, {"prompt": "Hello", "max_tokens": 2})
                start = round(time.perf_counter() - began, 1)
                print(f"{command}\nfirst answer after {start} s", flush=True)
                return {"start_s": start} | await measure_all(client.http, names)
            finally:
                server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="gains a line for each server")
    parser.add_argument("servers", nargs="+", metavar="LABEL=COMMAND")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="where each will listen")
    parser.add_argument("--only", nargs="+", default=USUAL, metavar="WORKLOAD")
    args = parser.parse_args()
    with args.results.open("a") as results, args.results.with_suffix(".log").open("a") as log:
        for label, _, command in (server.partition("=") for server in args.servers):
            figures = asyncio.run(run(args.url, command, log, args.only))
            print(json.dumps({"label": label} | figures), file=results, flush=True)
