"""A hub name means one commit for an engine's life, and a full cache needs no hub."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file

from contracts.errors import StartupError
from contracts.settings import parse_settings
from modeling.adapters.peft_folder import read_adapter
from modeling.checkpoint import hub as hub_module
from modeling.checkpoint.files import (
    model_folder,
    read_model_spec,
    read_quantization,
    tokenizer_folder,
    weights_folder,
)
from tests.support.adapters import write_adapter
from tests.support.hub import NAME, Hub
from tests.support.local_engine import LocalEngine
from tests.support.logs import logged
from tests.support.quantized import copy_with


def as_a_new_process():
    hub_module._resolve.cache_clear()
    huggingface_hub.close_session()


def point_at(url, monkeypatch):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    hub = Hub()
    hub.publish(tiny)
    point_at(hub.url, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    as_a_new_process()
    yield hub
    hub.close()
    as_a_new_process()


def settings(**more):
    return parse_settings({"model": NAME} | more)


def test_a_branch_that_moves_changes_nothing_for_a_running_engine(hub, tiny, tmp_path):
    store, first = LocalEngine(NAME).store, hub.main
    checksum = store.load_weights()
    doubled = {name: 2 * tensor for name, tensor in load_file(tiny / "model.safetensors").items()}
    second = hub.publish(copy_with(tiny, tmp_path / "second", doubled))
    assert tokenizer_folder(settings()).name == first
    assert tokenizer_folder(settings(tokenizer=NAME)).name == first

    as_a_new_process()
    hub.requests.clear()
    assert store.load_weights() == checksum and not hub.requests
    shutil.rmtree(tmp_path / "cache")  # as on a node that has never had the model
    assert store.load_weights() == checksum
    assert read_model_spec(settings()).commit == second
    assert LocalEngine(NAME).store.load_weights() != checksum


def test_each_load_of_an_adapter_reads_its_branch_as_it_is_now(hub, tiny, tmp_path):
    commit = model_folder(settings()).name
    for seed in range(2):
        folder = write_adapter(tiny, tmp_path / f"adapter-{seed}", seed)
        hub.publish(folder)
        published, _ = read_adapter(str(folder), settings())
        assert read_adapter(NAME, settings())[0] == published
    hub.failure = 503
    assert read_adapter(NAME, settings())[0] == published
    assert model_folder(settings()).name == commit


@pytest.mark.parametrize("failure", [401, 429, 503, "hang", "proxy"])
def test_a_full_cache_serves_when_the_hub_fails(hub, monkeypatch, failure):
    checksum = LocalEngine(NAME).store.load_weights()
    as_a_new_process()
    hub.failure = 502 if failure == "proxy" else failure
    if failure == "proxy":  # the hub's server plays the proxy, and refuses to connect
        point_at(hub.url.replace("http", "https"), monkeypatch)
        monkeypatch.setenv("https_proxy", hub.url)
        monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr(hub_module, "TIMEOUT_SECONDS", 0.5)
    hub.requests.clear()
    with logged() as warnings:
        assert LocalEngine(NAME).store.load_weights() == checksum
    assert len(hub.requests) == 1 and f"its cached commit {hub.main} is used" in warnings[0]


def test_weights_that_the_cache_lacks_wait_for_the_hub(hub):
    commit = model_folder(settings()).name
    as_a_new_process()
    hub.failure = 503
    with pytest.raises(StartupError, match=r"the hub didn't provide it: .*503"):
        weights_folder(settings(), commit)
    hub.failure = None
    assert (weights_folder(settings(), commit) / "model.safetensors").exists()


def test_the_files_that_an_index_names_are_downloaded(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "indexed")
    shard = (folder / "model.safetensors").rename(folder / "layers-0.safetensors")
    shutil.copy(shard, folder / "consolidated.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.publish(folder)
    assert LocalEngine(NAME).store.load_weights() == LocalEngine(tiny).store.load_weights()
    assert not any("consolidated" in path for path in hub.requests)


def test_a_cached_model_prints_nothing(hub, capfd):
    model_folder(settings(), weights=True)
    as_a_new_process()
    capfd.readouterr()
    assert (model_folder(settings(), weights=True) / "model.safetensors").exists()
    assert capfd.readouterr() == ("", "")


def test_a_gated_model_takes_the_token(hub):
    hub.token = "hf_secret"
    with pytest.raises(StartupError, match="the hub didn't provide it") as refusal:
        model_folder(settings(hf_token="hf_wrong"))
    assert "hf_wrong" not in str(refusal.value)
    assert LocalEngine(NAME, hf_token="hf_secret\r\n").runner.setup.model.commit == hub.main


@pytest.mark.parametrize("asked", [None, "modelopt"])
def test_an_unknown_format_is_refused_before_its_weights_download(hub, tiny, tmp_path, asked):
    folder = shutil.copytree(tiny, tmp_path / "modelopt")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MXFP8"}}')
    hub.publish(folder)
    with pytest.raises(StartupError, match=r"hf_quant_config\.json .* quant_algo is MXFP8"):
        read_quantization(settings(quantization=asked))
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_a_head_of_its_own_that_shows_only_after_the_download_is_refused(hub):
    tied = {"tie_word_embeddings": True}
    with pytest.raises(StartupError, match='"tie_word_embeddings": false'):
        LocalEngine(NAME, hf_overrides=tied)
    assert not LocalEngine(NAME, hf_overrides=tied).runner.setup.model.head.tied
