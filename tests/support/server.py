"""Real servers in subprocesses, and a client for them."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
FAULTY = "benchmarks.faulty_backend:FaultyTorch"


def free_port():
    """One below the system's own range, where Ray's many listeners can't take it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(7000, 9999)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for(condition, seconds=400, pause=0.05):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "timed out"
        time.sleep(pause)
    return result


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def marked_processes(variable, value):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value and alive(process):
                found.append(process)
    return found


class Api:
    def __init__(self, port, scratch=None):
        """With a `scratch` folder, it can give orders to a faulty backend that reads `faults`."""
        self.port = port
        if scratch:
            self.faults = Path(scratch, "faults")
            self.faults.mkdir()
        url = f"http://127.0.0.1:{port}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(base_url=url, timeout=600, limits=limits, trust_env=False)

    @cached_property
    def openai(self):
        from openai import OpenAI  # late: the GPU tests run without it

        key = self.http.headers.get("Authorization", "Bearer none").split()[1]
        return OpenAI(base_url=f"{self.http.base_url}/v1", api_key=key, max_retries=0)

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        return Anthropic(
            base_url=str(self.http.base_url), api_key="none", max_retries=0, timeout=600
        )

    def healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health", timeout=2).status_code == 200
        return False

    def status(self):
        return self.http.get("/status").raise_for_status().json()

    def pids(self, role):
        return [actor["pid"] for actor in self.status()["actors"] if actor["role"] == role]

    def until(self, holds, seconds=400):
        return wait_for(lambda: holds(status := self.status()) and status, seconds, 0.2)

    def until_idle(self):
        def idle(status):
            return not any(status["requests"].values()) and status["kv"]["used_blocks"] == 0

        return self.until(idle, 120)

    def until_ready(self, standby=True):
        def ready(status):
            roles = {actor["role"] for actor in status["actors"]}
            return status["state"] == "serving" and ("standby" in roles or not standby)

        return self.until(ready)

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body)

    def chat(self, content="Hello", **body):
        body = {"messages": [{"role": "user", "content": content}]} | body
        return self.http.post("/v1/chat/completions", json=body)

    def metrics(self):
        """Each sample's values, one for each set of labels."""
        values = defaultdict(list)
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                values[sample.name].append(sample.value)
        return values

    def stream(self, **body):
        return Streaming(self.http, body)

    def order(self, name, action):
        """Tell the faulty backend what to do: once in a pid's next step, or at each `at-N`."""
        (self.faults / "draft").write_text(action)
        return (self.faults / "draft").rename(self.faults / str(name))


class Streaming(threading.Thread):
    """A completion that streams in the background."""

    def __init__(self, http, body):
        super().__init__(daemon=True)
        self.http = http
        self.body = {"stream": True, "return_token_ids": True, "ignore_eos": True} | body
        self.tokens, self.text, self.endings, self.status_code = [], "", [], None
        self.comments = 0
        self.start()

    def run(self):
        with self.http.stream("POST", "/v1/completions", json=self.body) as response:
            self.status_code = response.status_code
            for line in response.iter_lines():
                self.comments += line.startswith(":")
                if "{" not in line:
                    continue
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    self.endings.append(event["error"])
                    continue
                [choice] = event["choices"]
                self.text += choice["text"]
                self.tokens += choice["token_ids"]
                self.endings += filter(None, [choice["finish_reason"]])

    def reach(self, count):
        wait_for(lambda: len(self.tokens) >= count or not self.is_alive())

    def ending(self):
        self.join(600)
        [ending] = self.endings
        return ending

    def result(self):
        assert self.ending() == "length"
        return self.tokens


class Server(Api):
    def __init__(self, *flags, command=None, port=None, env=None, cwd=ROOT, process_group=None):
        self._scratch = tempfile.TemporaryDirectory()
        super().__init__(port or free_port(), self._scratch.name)
        self._log = Path(self._scratch.name, "log")
        self._seen = set()
        own = {
            "STILLUP_FAULT_DIR": str(self.faults),
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        }
        serve = [sys.executable, "-m", "serve_app", "serve", "--port", self.port, "--device", "cpu"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, command or [*serve, *flags])],
                stdout=log,
                stderr=log,
                env=os.environ | own | (env or {}),
                cwd=cwd,
                process_group=process_group,
            )

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            wait_for(lambda: self.process.poll() is not None or self.healthy(), 600, 0.2)
            assert self.process.poll() is None, self.log
            self.family()  # while each of them still has its parent
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        if exception and exception[0]:
            print(self.log[-20000:])
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(240)
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def family(self):
        """The live processes that this server started, orphans too."""
        for process in marked_processes("STILLUP_FAULT_DIR", str(self.faults)):
            self._seen.add(process)
            # Ray's agents write their titles over their environment, and so lose the mark.
            with suppress(psutil.NoSuchProcess):
                self._seen.update(process.children())
        return list(filter(alive, self._seen))

    def signal(self, role, name, rank=0):
        process = psutil.Process(self.pids(role)[rank])
        process.send_signal(getattr(signal, name))
        return process
