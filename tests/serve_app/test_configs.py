import pytest
import yaml
from ray.serve._private.build_app import build_app as build_deployments
from ray.serve.schema import ServeDeploySchema

from contracts.model_list import parse_models
from contracts.settings import parse_settings
from serve_app import build_app
from serve_app.ray_cluster import SERVE_TUNING
from tests.support.server import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_a_config_suits_serve_and_stillup(path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = yaml.safe_load(path.read_text())
    if config.get("kind") == "RayService":
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    if options := config.get("controller_options"):
        assert options["runtime_env"]["env_vars"] == SERVE_TUNING
    [application] = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == "serve_app:build_app"
    assert all(model.device != "auto" for model in parse_models(application.args))
    built = build_deployments(build_app(application.args), name=application.name)
    names = {deployment.name for deployment in built.deployments}
    assert {deployment.name for deployment in application.deployments} <= names


def test_kuberay_waits_for_gpu_pods_and_sends_them_no_traffic():
    spec = yaml.safe_load((ROOT / "configs/rayservice.yaml").read_text())["spec"]
    [application] = yaml.safe_load(spec["serveConfigV2"])["applications"]
    assert parse_settings(application["args"]).placement_timeout >= 3600
    cluster = spec["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    [head] = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    [gpus] = cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    head_ports = {port["name"]: port["containerPort"] for port in head["ports"]}
    [service_port] = spec["serveService"]["spec"]["ports"]
    assert head_ports[service_port["targetPort"]] == 8000 and "ports" not in gpus
    assert "serve" not in head_ports, "KubeRay would put that port in place of the service's own"
    assert "raylet" in gpus["readinessProbe"]["httpGet"]["path"]
