"""Streams through a killed node and a cut link, on Ray nodes in separate network namespaces.

    sudo -E python -m benchmarks.namespaces [--engines 2]

It needs iproute2. It deploys `configs/two-nodes.yaml` with `serve deploy`, scaled down to a small
random model on CPUs. With two engines, each has one node in place of two. The namespaces
have no route to the host's network.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from benchmarks.client import Answer, Client, pids, request_body
from benchmarks.drill import longest_gap
from serve_app.ray_cluster import quiet_environment
from tests.support.models import write_model
from tests.support.server import ROOT, Api, marked_processes, wait_for

NODES = 5  # the head, two that work, and two spares
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]


def ip(*words):
    subprocess.run(["ip", *" ".join(words).split()], check=True)


def address(node):
    return f"10.77.0.{node + 1}"


def wire(spaces):
    """A bridge in the head's namespace, and a cable from it to each other node."""
    for node, space in enumerate(spaces):
        ip("netns add", space)
        if node:
            ip(f"-n {spaces[0]} link add port{node} type veth peer name eth0 netns {space}")
            ip(f"-n {spaces[0]} link set port{node} master eth0 up")
        else:
            ip(f"-n {space} link add eth0 type bridge")
        ip(f"-n {space} address add {address(node)}/24 dev eth0")
        ip(f"-n {space} link set eth0 up")
        ip(f"-n {space} link set lo up")


def deploy(spaces, home, engines):
    env = os.environ | quiet_environment(home) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        del env[name]
    for node, space in enumerate(spaces):
        role = [f"--address={address(0)}:6379"] if node else ["--head", f"--temp-dir={home}"]
        flags = [f"--node-ip-address={address(node)}", f"--num-cpus={min(node, 1)}"]
        command = ["ip", "netns", "exec", space, *RAY, "start", *role, *flags]
        command.append("--object-store-memory=100000000")
        subprocess.run(
            command, env=env | {"NAMESPACE": space}, check=True, stdout=subprocess.DEVNULL
        )
    config = yaml.safe_load((ROOT / "configs/two-nodes.yaml").read_text())
    small = {"model": str(write_model(home / "model", "llama")), "tensor_parallel_size": 1}
    small |= {"data_parallel_size": engines, "pipeline_parallel_size": 2 // engines}
    config["applications"][0]["args"] |= small | {"device": "cpu"}
    (home / "config.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([*SERVE, "deploy", home / "config.yaml"], env=env, check=True)
    wait_for(Api(8000).healthy, 300)


async def drill(spaces):
    def kill(node):
        victims = marked_processes("NAMESPACE", spaces[node])
        return lambda: kill_all(victims)

    def cut(node):
        return lambda: ip(f"-n {spaces[0]} link set port{node} down")

    bodies = [request_body(number, prompt=40, output=300) for number in range(4)]
    async with Client("http://127.0.0.1:8000") as client:
        expected = [(await client.stream(Answer(body))).tokens for body in bodies]
        for rank, (name, aim) in enumerate({"Killed": kill, "Cut off": cut}.items()):
            before = await client.until(lambda status: len(pids(status, "standby")) == 2)
            where = [actor["node"] for actor in before["actors"] if actor["role"] == "worker"][rank]
            strike = aim(int(where.rpartition(".")[2]) - 1)
            answers = [Answer(body) for body in bodies]
            streams = asyncio.gather(*map(client.stream, answers))
            while len(answers[0].tokens) < 20:
                await asyncio.sleep(0.01)
            strike()
            struck = time.monotonic()
            await client.until(lambda s, b=before: len(s["incidents"]) > len(b["incidents"]))
            noticed = time.monotonic() - struck
            await streams
            after = await client.status()
            if [answer.tokens for answer in answers] != expected:
                sys.exit(f"{name} {where}: the streams did not survive. {answers[0].error} {after}")
            nodes = [actor["node"] for actor in after["actors"] if actor["role"] == "worker"]
            pause = longest_gap(answers, 0, float("inf"))
            print(f"{name} {where}: an incident after {noticed:.1f} s. ", end="")
            print(f"Streams unchanged after a {pause:.1f} s pause; now on {nodes}.", flush=True)


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, choices=(1, 2), default=1)
    parser.add_argument("--inside", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:  # the head's namespace
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            deploy(args.inside, Path(home), args.engines)
            asyncio.run(drill(args.inside))
        return
    spaces = [f"stillup-{os.getpid()}-{node}" for node in range(NODES)]
    try:
        wire(spaces)
        inside = ["ip", "netns", "exec", spaces[0], sys.executable, "-m", __spec__.name]
        inside += [*sys.argv[1:], "--inside", *spaces]
        sys.exit(subprocess.run(inside, timeout=900).returncode)
    finally:
        for space in spaces:
            # Ray's agents overwrite their environment, so only the namespace knows them all.
            listed = subprocess.run(["ip", "netns", "pids", space], capture_output=True).stdout
            for pid in listed.split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", space])


if __name__ == "__main__":
    main()
