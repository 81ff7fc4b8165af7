import pytest

from contracts.errors import StartupError
from contracts.settings import Settings
from serve_app.embeddings import selection
from serve_app.embeddings.selection import is_encoder, with_encoders_settled


@pytest.mark.parametrize(
    ("architecture", "has_modules", "runner", "expected"),
    [
        ("Qwen3ForCausalLM", False, "auto", False),
        ("Qwen3ForCausalLM", True, "auto", True),
        ("Qwen3ForCausalLM", True, "generate", False),
        ("BertForSequenceClassification", False, "auto", True),
        ("BertModel", False, "pooling", True),
    ],
)
def test_a_models_files_tell_an_encoder(tmp_path, architecture, has_modules, runner, expected):
    (tmp_path / "config.json").write_text(f'{{"architectures": ["{architecture}"]}}')
    if has_modules:
        (tmp_path / "modules.json").write_text("[]")
    assert is_encoder(Settings(model=str(tmp_path), runner=runner)) == expected


@pytest.mark.parametrize(
    ("gpus", "devices"), [(0, ["cpu", "cpu"]), (2, ["cpu", "cpu"]), (3, ["cuda", "cpu"])]
)
def test_encoders_get_the_gpus_that_engines_leave(gpus, devices, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: True)
    encoder = Settings(model="/absent", runner="pooling")
    engine = Settings(model="/absent", tensor_parallel_size=2)
    *encoders, settled = with_encoders_settled([encoder, encoder, engine], gpus)
    assert [model.device for model in encoders] == devices and settled == engine


def test_start_up_names_a_missing_library_and_a_setting_that_would_be_ignored(monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match="extra `embeddings`"):
        with_encoders_settled([Settings(model="any", runner="pooling")], 0)
    with pytest.raises(StartupError, match="quantization can't be set"):
        with_encoders_settled([Settings(model="any", runner="pooling", quantization="fp8")], 0)
