"""A model's small files, as users save, edit and override them."""

import json
import shutil

import pytest

from contracts.errors import StartupError
from contracts.settings import parse_settings
from modeling.checkpoint.files import read_model_spec
from serve_app import launch
from serve_app.text.model_text import Text
from tests.support import models
from tests.support.json_files import edit_json
from tests.support.logs import logged

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def settings(folder, **more):
    return parse_settings({"model": str(folder)} | more)


@pytest.mark.parametrize(
    "saved",
    [
        {"rope_theta": 5e5, "rope_scaling": LINEAR},
        {"rope_parameters": LINEAR | {"rope_theta": 5e5}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": LINEAR},
    ],
    ids=["older", "newer", "both"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ("linear", 5e5)),
        ({"rope_scaling": YARN}, ("yarn", 5e5)),
        ({"rope_parameters": YARN}, ("yarn", 5e5)),
        ({"rope_parameters": YARN | {"rope_theta": 7.0}}, ("yarn", 7)),
        ({"rope_theta": 7.0}, ("linear", 7)),
        ({"rope_scaling": None}, ("default", 5e5)),
    ],
)
def test_rope_is_overridden_in_either_spelling(folder, saved, overrides, expected):
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if not name.startswith("rope")}
    (folder / "config.json").write_text(json.dumps(config | saved))
    model = read_model_spec(settings(folder, hf_overrides=overrides))
    rope = model.layers[0].mixer.rope.parameters
    assert (rope["rope_type"], rope["rope_theta"]) == expected


def test_a_second_rope_theta_is_not_dropped_in_silence(folder):
    edit_json(folder / "config.json", {"rope_theta": 7.0, "rope_parameters": {"rope_theta": 9.0}})
    with logged() as lines:
        model = read_model_spec(settings(folder))
        read_model_spec(settings(folder, hf_overrides={"rope_theta": 8.0}))
    [line] = lines
    assert "rope_theta of 7.0" in line and model.layers[0].mixer.rope.parameters["rope_theta"] == 9


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"rope_parameters": {"rope_theta": None}}, "rope_theta is None"),
        ("config.json", {"rope_parameters": {"rope_theta": "1e6"}}, "rope_theta is '1e6'"),
        ("config.json", {"rope_parameters": {"rope_theta": 0}}, "rope_theta is 0"),
        ("config.json", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"quantization_config": "fp8"}, "quantization_config must be"),
        ("model.safetensors.index.json", {"weight_map": None}, "weight_map must"),
        ("model.safetensors.index.json", {"weight_map": {"a": 1}}, "weight_map must"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(folder, file, changes, message):
    edit_json(folder / file, changes)
    with pytest.raises(StartupError, match=message):
        read_model_spec(settings(folder))


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(("start", "cause"), [("\N{BYTE ORDER MARK}", "BOM"), ("oid ", "line 1")])
def test_an_unreadable_tokenizer_file_is_named(folder, file, start, cause):
    (folder / file).write_text(start + (folder / file).read_text())
    with pytest.raises(StartupError, match=f"{file}.*{cause}"):
        Text(settings(folder))


@pytest.mark.parametrize("beams", [1, 4])
def test_beam_search_is_named_as_not_applied(folder, beams):
    edit_json(folder / "generation_config.json", {"num_beams": beams})
    with logged() as lines:
        Text(settings(folder))
    assert ("num_beams" in lines[0]) == (beams > 1)


@pytest.mark.parametrize(
    ("saved", "flags", "expected"),
    [
        ({"do_sample": False, "top_k": 5}, {}, {"temperature": 0, "top_k": 5}),
        ({"top_k": 5, "top_p": 0.5}, {"top_k": 9}, {"top_k": 9, "top_p": 0.5}),
        ({"top_k": 5, "top_p": 90}, {"top_k": None, "top_p": 0.9}, {"top_p": 0.9}),
        ({"do_sample": False}, {"temperature": 0.6}, {"temperature": 0.6}),
        ({"do_sample": False, "temperature": 0.7}, {"do_sample": True}, {"temperature": 0.7}),
        ({"temperature": 0.7}, {"do_sample": False}, {"temperature": 0}),
    ],
)
def test_overrides_win_over_the_models_sampling_defaults(folder, saved, flags, expected):
    (folder / "generation_config.json").write_text(json.dumps(saved))
    assert Text(settings(folder, override_generation_config=json.dumps(flags))).defaults == expected
    neutral = settings(folder, generation_config="vllm", override_generation_config={"top_k": 2})
    assert Text(neutral).defaults == {"top_k": 2}


def test_the_sampling_defaults_in_use_are_logged(folder):
    saved = {"do_sample": False, "top_p": 0.8, "max_new_tokens": 2048}
    (folder / "generation_config.json").write_text(json.dumps(saved))
    with logged() as lines:
        Text(settings(folder))
        Text(settings(folder, override_generation_config={"max_new_tokens": 9}))
    assert lines == [
        "Sampling defaults: temperature 0.0, top_p 0.8. "
        "Not applied from generation_config.json: max_new_tokens.",
        "Sampling defaults: temperature 0.0, top_p 0.8. Answers are cut at 9 tokens.",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"top_p": 90}, "In override_generation_config, top_p"),
        ({"num_beams": 4}, "num_beams is not one of temperature"),
        ({"max_new_tokens": 0}, "a whole number above 0"),
        ({"do_sample": "no"}, "true or false"),
    ],
)
def test_an_override_that_cannot_be_obeyed_is_refused(folder, overrides, message):
    with pytest.raises(StartupError, match=message):
        Text(settings(folder, override_generation_config=overrides))


def test_sampling_defaults_are_checked(folder):
    (folder / "generation_config.json").write_text('{"temperature": "0.7"}')
    assert Text(settings(folder)).defaults == {"temperature": 0.7}
    (folder / "generation_config.json").write_text('{"top_p": 90}')
    with pytest.raises(StartupError, match=r"generation_config\.json, top_p"):
        Text(settings(folder))


def test_end_tokens_and_do_sample_written_as_text(folder):
    path = folder / "generation_config.json"
    path.write_text('{"eos_token_id": ["7", 9.0, -1], "do_sample": "false"}')
    text = Text(settings(folder))
    assert (text.end_tokens, text.defaults) == ([1, 7, 9], {"temperature": 0})
    path.write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(StartupError, match="eos_token_id can't be '</s>'"):
        Text(settings(folder))


def test_settings_are_checked_before_weights_download(folder, monkeypatch):
    def fetch(name, revision, settings, patterns):
        assert not any("safetensors" in pattern for pattern in patterns)
        return folder

    (folder / "model.safetensors").unlink()
    monkeypatch.setattr("modeling.checkpoint.files._fetch", fetch)
    with pytest.raises(StartupError, match="the model's context is"):
        launch._download(settings("some/model", max_model_len="9M", device="cpu"))


def overridden(tmp_path, family, **overrides):
    folder = models.write_model(tmp_path, family)
    return read_model_spec(settings(folder, hf_overrides=overrides))


def test_gemmas_bases_are_overridden_in_their_older_spelling(tmp_path):
    model = overridden(tmp_path, "gemma3", rope_theta=500.0, rope_local_base_freq=50.0)
    mixers = [layer.mixer for layer in model.layers]
    found = {(bool(mixer.window), mixer.rope.parameters["rope_theta"]) for mixer in mixers}
    assert found == {(False, 500), (True, 50)}


def test_an_override_of_qwens_windows_wins_over_the_saved_layer_types(tmp_path):
    on = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    assert [layer.mixer.window for layer in overridden(tmp_path, "qwen2", **on).layers] == [0, 8, 8]
    off = overridden(tmp_path, "qwen2-window", use_sliding_window=False)
    assert not any(layer.mixer.window for layer in off.layers)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen3-moe", {"num_experts_per_tok": 20}, "20 of 8 experts"),
        ("qwen3-moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("mistral", {"sliding_window": -1}, "sliding_window is -1"),
        ("gemma3", {"sliding_window": None}, "sliding_window is None"),
        ("glm", {"partial_rotary_factor": 2.0}, "partial_rotary_factor is 2.0"),
    ],
)
def test_an_override_that_no_model_can_have_is_named(tmp_path, family, overrides, message):
    with pytest.raises(StartupError, match=message):
        overridden(tmp_path, family, **overrides)
