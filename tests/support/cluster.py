"""A Ray cluster of several nodes on this host, each of which can be killed whole."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from serve_app.ray_cluster import quiet_environment
from tests.support.server import ROOT, Api, free_port, marked_processes, wait_for

# As `ray.cluster_utils` starts nodes, since `ray start` won't join a cluster on loopback.
_NODE = """
import time
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
settings = RayParams(object_store_memory=10**8, include_dashboard=False, **ports, **{settings})
node = Node(settings, head={head})
print("started", flush=True)
time.sleep(10**6)
"""


class Cluster:
    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.home = Path(self._scratch.name)
        self.address = f"127.0.0.1:{free_port()}"
        self.env = (
            os.environ
            | quiet_environment(self.home)
            | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        )
        # A node's death is noticed in 4 s, not 14.
        self.env |= {
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "3",
        }
        self.api = Api(free_port(), self.home)
        self.nodes = []

    def __enter__(self):
        self.add_node(cpus=0)
        return self

    def __exit__(self, *exception):
        if exception[0]:
            print(self.actor_logs()[-20000:])
        for node in self.nodes:
            self.kill(self.processes(node))
        self._scratch.cleanup()

    def add_node(self, cpus=1, gpus=0):
        node, head = str(self.home / f"node-{len(self.nodes)}"), not self.nodes
        self.nodes.append(node)
        settings = {"num_cpus": cpus, "num_gpus": gpus, "node_ip_address": "127.0.0.1"}
        if head:
            settings |= {
                "gcs_server_port": int(self.address.split(":")[1]),
                "temp_dir": str(self.home),
            }
        else:
            settings["gcs_address"] = self.address
        command = [sys.executable, "-c", _NODE.format(settings=settings, head=head)]
        # NCCL takes two ranks on one GPU if they seem to be on different hosts.
        env = self.env | {"TEST_NODE": node, "NCCL_HOSTID": node, "NCCL_IB_DISABLE": "1"}
        env["STILLUP_FAULT_DIR"] = str(self.api.faults)
        with Path(node).open("w") as log:
            start = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        wait_for(lambda: "started" in Path(node).read_text() or start.poll() is not None)
        assert start.poll() is None, Path(node).read_text()
        return node

    def processes(self, node):
        return marked_processes("TEST_NODE", node)

    def family(self):
        return marked_processes("STILLUP_FAULT_DIR", str(self.api.faults))

    def node_of(self, pid):
        return psutil.Process(pid).environ()["TEST_NODE"]

    def kill(self, processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def python(self, code):
        """Run code in a driver, and return what it printed last."""
        code = f"import ray; ray.init({self.address!r}, log_to_driver=False)\n{code}"
        done = subprocess.run(
            [sys.executable, "-c", code], env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-5000:]
        return done.stdout.strip().rpartition("\n")[2]

    def deploy(self, args, **deployment):
        """Apply a config as `serve deploy` does, and wait. Returns the application's status."""
        application = {"import_path": "serve_app:build_app", "args": args}
        application["deployments"] = [{"name": "Stillup"} | deployment]
        config = yaml.safe_dump(
            {"applications": [application]}, default_flow_style=True, width=10**6
        )
        return self.python(f"""
import time, yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema
serve.start("HeadOnly", {{"host": "127.0.0.1", "port": {self.api.port}}})
serve.context._get_global_client().deploy_apps(ServeDeploySchema(**yaml.safe_load({config!r})))
while (app := serve.status().applications["default"]).status not in ("RUNNING", "DEPLOY_FAILED"):
    time.sleep(0.2)
print(app.status.value, repr([app.message, *(d.message for d in app.deployments.values())]))
""")

    def actor_logs(self):
        logs = sorted(self.home.glob("session_latest/logs/worker-*.err"), key=os.path.getmtime)
        return "".join(path.read_text() for path in logs)
