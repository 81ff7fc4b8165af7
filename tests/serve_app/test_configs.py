import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from contracts.settings import parse_settings
from serve_app.cluster import SERVE_TUNING
from tests.support.server import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_a_config_suits_serve_and_stillup(path):
    config = yaml.safe_load(path.read_text())
    if config.get("kind") == "RayService":
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    if options := config.get("controller_options"):
        assert options["runtime_env"]["env_vars"] == SERVE_TUNING
    [application] = ServeDeploySchema.model_validate(config).applications
    assert application.import_path == "serve_app:build_app"
    assert parse_settings(application.args).device != "auto"
    assert {deployment.name for deployment in application.deployments} <= {"Stillup"}
