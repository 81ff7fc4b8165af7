"""Time a prompt's first token when it is computed, and when its KV comes back from host memory.

    python -m benchmarks.evicted_prefix

The server needs `--swap-space` for a little more than its pool. A small pool makes it quick.
"""

import argparse
import asyncio
import time

from benchmarks.client import Answer, Client, request_body


async def main(args):
    async with Client(args.url) as client:

        async def first_token(number):
            answer = await client.stream(Answer(request_body(number, args.tokens, 1)))
            return answer.times[0] - answer.sent

        pool_tokens = (await client.status())["kv"]["total_blocks"] * args.block_size
        computed = await first_token(number := time.time_ns())
        for other in range(pool_tokens // args.tokens + 1):
            await first_token(number + 1 + other)
        restored = await first_token(number)
    print(f"Computed: {computed * 1e3:.0f} ms. From the host: {restored * 1e3:.0f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--block-size", type=int, default=16, help="the server's")
    asyncio.run(main(parser.parse_args()))
