"""Abort 500 streams at random moments, ten times over. Counts must end at zero, and memory flat.

    python -m benchmarks.aborts

It starts its own server, on a small random model.
"""

import asyncio
import random
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.client import Answer, Client, request_body
from benchmarks.soak import footprint
from tests.support.models import write_model
from tests.support.server import Server

ROUNDS, STREAMS = 10, 500


async def abort_many(port, rng):
    async def abort(client):
        answer = Answer(request_body(rng.getrandbits(32), rng.randrange(1, 200), 300))
        await asyncio.sleep(rng.uniform(0, 5))
        with suppress(TimeoutError):
            await asyncio.wait_for(client.stream(answer), rng.expovariate(2))
        return bool(answer.tokens)

    async with Client(f"http://127.0.0.1:{port}") as client:
        return sum(await asyncio.gather(*(abort(client) for _ in range(STREAMS))))


def main():
    rng, flags = random.Random(0), ["--num-gpu-blocks-override", 1000, "--no-standby"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(write_model(Path(folder), "llama"), *flags) as server,
    ):
        for turn in range(ROUNDS):
            begun = asyncio.run(abort_many(server.port, rng))
            status = server.until_idle()
            print(
                f"{turn + 1}: {begun} had begun; {status['requests']}, "
                f"{status['kv']['used_blocks']} blocks held, {len(status['incidents'])} incidents, "
                f"MiB: {footprint(server)[1]}",
                flush=True,
            )


if __name__ == "__main__":
    main()
