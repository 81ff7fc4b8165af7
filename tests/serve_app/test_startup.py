"""Both ways in, from an installed wheel too, and start-ups that must fail plainly."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from serve_app.ray_cluster import SERVE_TUNING, quiet_environment
from tests.support.server import ROOT, Server, free_port, wait_for


def failure(*flags, **options):
    server = Server(*flags, **options)
    assert server.process.wait(400) == 1
    wait_for(lambda: not server.family(), 120)
    assert "Traceback" not in server.log, server.log
    return server.log[server.log.index("stillup: ") :]


def test_a_missing_model(tmp_path):
    assert "is not a folder" in failure(tmp_path / "absent")
    assert "config.json" in failure(tmp_path)
    assert "the hub didn't provide it" in failure("nobody/nothing", env={"HF_HUB_OFFLINE": "1"})


def test_an_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    assert "GPT2LMHeadModel is not supported" in failure(tmp_path)


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Can't listen" in failure(tiny, port=taken.getsockname()[1])


@pytest.mark.slow
def test_too_little_memory_for_a_model_that_actors_find_in_the_home_folder(tiny):
    flags = "--num-gpu-blocks-override", 10**9, "--no-standby"
    assert "Too little memory" in failure(f"~/{tiny.name}", *flags, env={"HOME": str(tiny.parent)})


@pytest.mark.slow
def test_a_signal_right_after_the_first_answer_drains_and_reports_no_crash(tiny):
    with Server(tiny, "--no-standby") as server:
        server.process.terminate()
        assert server.process.wait(400) == 0
        assert server.log.endswith("Signal again to stop now.\n"), server.log
        wait_for(lambda: not server.family(), 120)


@pytest.mark.slow
def test_serve_run_from_an_installed_wheel(tiny, tmp_path):
    source, site, home = (tmp_path / name for name in ("source", "site", "home"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True
    )
    assert (site / "bin/stillup").exists()
    ray_home = {path.name for path in (site / "serve_app/ray_home").iterdir()}
    assert {"ray_bootstrap_config.yaml", "restore_real_home.py"} <= ray_home

    config = yaml.safe_load((ROOT / "configs/cpu.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    config["applications"][0]["args"] |= {"model": str(tiny), "standby": False}
    tuning = yaml.safe_load((ROOT / "configs/one-gpu.yaml").read_text())["controller_options"]
    config["controller_options"] = tuning
    home.mkdir()
    (home / "cpu.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", "cpu.yaml"]
    env = quiet_environment(home) | {"PYTHONPATH": str(site)}
    with Server(command=command, port=port, env=env, cwd=home) as server:
        assert len(server.stream(prompt="Hello", max_tokens=5).result()) == 5
        for title in ("ProxyActor", "StillupIngress"):
            [process] = [p for p in server.family() if title in p.cmdline()[0]]
            assert SERVE_TUNING.items() <= process.environ().items()
        server.process.kill()
        wait_for(lambda: not server.family(), 120)


@pytest.mark.parametrize(
    "module", ["actors.scheduler", "actors.supervisor", "serve_app.application"]
)
def test_these_start_without_torch(module):
    code = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
