"""What a server costs to start and to leave idle, process by process, on a small random model.

python -m benchmarks.start [--idle-seconds 20] [--yaml | -- FLAG ...]
"""

import argparse
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from benchmarks.shapes import shape, write_shape
from serve_app.ray_cluster import quiet_environment
from tests.support.server import ROOT, Server, free_port

SMALL = shape("Llama", 2, 64, 4, 2, 128, 512, 4096, 1e4)


def cpu_seconds(server):
    """By each live process's pid and name."""
    seconds = {}
    for process in server.family():
        with suppress(psutil.Error):
            seconds[process.pid, name_of(process)] = sum(process.cpu_times()[:2])
    return seconds


def name_of(process):
    """An actor's class, a script or a program."""
    words = [Path(word).name for word in process.cmdline() if not word.startswith("-")]
    name = next((word for word in words if not word.startswith("python")), process.name())
    return re.sub(r"\..*|ServeReplica:.*:", "", name)


def from_yaml(folder):
    """`serve run` on configs/one-gpu.yaml, with the model in `folder` on the CPU."""
    config = yaml.safe_load((ROOT / "configs/one-gpu.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    settings = {"model": str(folder), "load_format": "dummy", "device": "cpu"}
    config["applications"][0]["args"] = settings
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", folder / "serve.yaml"]
    return Server(command=command, port=port, env=quiet_environment(folder))


def main(args):
    with tempfile.TemporaryDirectory() as folder:
        write_shape(SMALL, Path(folder))
        began = time.monotonic()
        flags = [folder, "--load-format", "dummy", *args.flags]
        with from_yaml(Path(folder)) if args.yaml else Server(*flags) as server:
            server.complete(prompt="Hello", max_tokens=2).raise_for_status()
            first_answer = time.monotonic() - began
            server.until_ready(standby="--no-standby" not in args.flags)
            time.sleep(3)
            at_start = cpu_seconds(server)
            time.sleep(args.idle_seconds)
            later = cpu_seconds(server)
    rows = [(key[1], s, later.get(key, s) - s) for key, s in sorted(at_start.items())]
    rows.append(("All", sum(row[1] for row in rows), sum(row[2] for row in rows)))
    print(f"First answer after {first_answer:.1f} s.\n{'':32}CPU to start   Idle, of a core")
    for name, start, idle in rows:
        print(f"{name:32}{start:10.1f} s{idle / args.idle_seconds:18.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--idle-seconds", type=float, default=20)
    parser.add_argument("--yaml", action="store_true", help="start with `serve run` instead")
    parser.add_argument("flags", nargs="*", help="for `stillup serve`")
    main(parser.parse_args())
