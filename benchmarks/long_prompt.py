"""Time one very long prompt, and the short requests that arrive while it is being computed.

python -m benchmarks.long_prompt --tokens 1000000
"""

import argparse
import asyncio
import statistics
import time

from benchmarks.client import Answer, Client, request_body


async def main(args):
    async with Client(args.url) as client:
        long, waits = Answer(request_body(time.time_ns() // 2 * 2, args.tokens, 64)), []
        streaming = asyncio.create_task(client.stream(long))
        while not (await asyncio.wait([streaming], timeout=args.every))[0] and not long.times:
            short = await client.stream(Answer(request_body(len(waits), 128, 1)))
            waits.append(short.times[0] - short.sent)
            progress = [prefill["computed"] for prefill in (await client.status())["prefills"]]
            print(
                f"{time.monotonic() - long.sent:.0f} s: {progress}, {waits[-1]:.2f} s", flush=True
            )
        await streaming
        incidents = (await client.status())["incidents"]
    if not long.complete:
        raise SystemExit(long.error)
    each = (long.times[-1] - long.times[0]) / 63
    print(f"First token after {long.times[0] - long.sent:.1f} s, then {each * 1e3:.1f} ms each.")
    if waits:
        print(f"Short requests: median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s.")
    print(f"Incidents: {incidents}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokens", type=int, default=262144)
    parser.add_argument("--every", type=float, default=2, help="seconds between short requests")
    asyncio.run(main(parser.parse_args()))
