"""A streaming client that records every token and when it came, and a view of `/status`."""

import asyncio
import json
import os
import random
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}


@dataclass
class Answer:
    body: dict
    sent: float = field(default_factory=time.monotonic)
    times: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None

    @property
    def complete(self):
        return self.finish_reason == "length" and len(self.tokens) == self.body["max_tokens"]


def request_body(number, prompt, output):
    """Even numbers are greedy and odd ones seeded. Each has a prompt of its own."""
    body = {"prompt": random.Random(number).choices(range(2, 256), k=prompt), "max_tokens": output}
    return body | {"temperature": number % 2, "seed": number, "ignore_eos": True}


class Client:
    def __init__(self, url):
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.http = aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout())

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self.http.close()

    async def stream(self, answer):
        body = answer.body | {"stream": True, "return_token_ids": True}
        async with self.http.post("/v1/completions", json=body) as response:
            if response.status != 200:
                answer.error = await response.text()
                return answer
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if "error" in event:
                        answer.error = event["error"]["message"]
                        continue
                    answer.times.append(time.monotonic())
                    answer.tokens += event["choices"][0]["token_ids"]
                    answer.finish_reason = event["choices"][0]["finish_reason"]
        return answer

    async def status(self):
        """The ingress that takes the connection may have just been killed, so this asks again."""
        for _ in range(2):
            with suppress(aiohttp.ClientConnectionError):
                return await self._status()
        return await self._status()

    async def _status(self):
        async with self.http.get("/status") as response:
            return await response.json()

    async def until(self, holds, seconds=300):
        async with asyncio.timeout(seconds):
            while not holds(status := await self.status()):
                await asyncio.sleep(0.1)
        return status


def pids(status, role):
    return [actor["pid"] for actor in status["actors"] if actor["role"] == role]


def inject(fault, pid):
    """A signal, or an order to the faulty backend. The process must be on this host."""
    if fault in SIGNALS:
        os.kill(pid, SIGNALS[fault])
        return
    folder = Path(os.environ.get("STILLUP_FAULT_DIR", "/tmp/stillup-faults"))
    (folder / "draft").write_text(fault)
    (folder / "draft").rename(folder / str(pid))
