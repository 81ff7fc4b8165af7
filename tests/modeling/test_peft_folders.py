"""What is refused in an adapter's folder, and by what name."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from contracts.errors import StartupError
from contracts.settings import parse_settings
from modeling.adapters.peft_folder import (
    CONFIG_FILE,
    TENSOR_FILE,
    check_listed_adapters,
    read_adapter,
)
from tests.support.adapters import write_adapter
from tests.support.json_files import edit_json
from tests.support.models import write_model
from tests.support.vision import Seeing, picture

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    return write_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def check(model, folder, name="tuned", **more):
    options = {"model": str(model), "enable_lora": True, "lora_modules": f"{name}={folder}"}
    check_listed_adapters([parse_settings(options | more)])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "saved modules"),
        ({"init_lora_weights": "olora"}, "init_lora_weights olora"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"r": 17}, "rank is 17, but max_lora_rank is 16"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_can_save_and_stillup_cannot_serve(tiny, tmp_path, options, words):
    with pytest.raises(StartupError, match=f"The adapter tuned can't be served.*{words}"):
        check(tiny, write_adapter(tiny, tmp_path, **options))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target_parameters": ["mlp.experts.down_proj"]}, "adapters on experts"),
        ({"a_later_feature": {"on": 1}}, "a_later_feature"),
        ({"bias": "all"}, "biases"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 4}, "rank 4, but its tensors"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({"alpha_pattern": {"(?i)Q_proj": 4}}, "alpha_pattern"),
        ({"r": 10**400}, "r: Input should be less"),
    ],
)
def test_a_config_that_says_something_else(tiny, folder, changes, words):
    edit_json(folder / CONFIG_FILE, changes)
    with pytest.raises(StartupError, match=words):
        check(tiny, folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q_PROJ}.lora_A.weight": None}, "only one of"),
        ({f"{Q_PROJ}.lora_A.weight": torch.full((8, 96), torch.nan).bfloat16()}, "NaN"),
        ({f"{Q_PROJ}.lora_A.weight": torch.zeros(8, 96).char()}, "is I8"),
        ({f"{Q_PROJ}.lora_B.bias": torch.zeros(96)}, "lora_B.bias"),
        (
            {
                "base_model.model.model.layers.0.mlp.experts.1.up_proj.lora_A.weight": torch.eye(8),
                "base_model.model.model.layers.0.mlp.experts.1.up_proj.lora_B.weight": torch.eye(8),
            },
            "adapters on experts",
        ),
    ],
)
def test_tensors_that_are_missing_unknown_or_no_numbers(tiny, saved, folder, changes, words):
    tensors = load_file(saved / TENSOR_FILE) | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / TENSOR_FILE)
    with pytest.raises(StartupError, match=words):
        check(tiny, folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -4])
def test_a_file_that_is_cut_short(tiny, folder, kept):
    (folder / TENSOR_FILE).write_bytes((folder / TENSOR_FILE).read_bytes()[:kept])
    with pytest.raises(StartupError, match="cut short"):
        check(tiny, folder)


@pytest.mark.parametrize(
    "changes", [{"intermediate_size": 128}, {"num_hidden_layers": 2}, {"num_hidden_layers": 4}]
)
def test_an_adapter_of_another_model(tiny, saved, changes):
    with pytest.raises(StartupError, match="of another model"):
        check(tiny, saved, hf_overrides=changes)


def test_an_adapter_in_pefts_older_format(tiny, folder):
    (folder / TENSOR_FILE).rename(folder / "adapter_model.bin")
    with pytest.raises(StartupError, match="the only format Stillup reads"):
        check(tiny, folder)


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5", "smolvlm"])
def test_a_tower_that_was_targeted_is_refused_only_if_it_was_trained(tmp_path, family):
    model, folder = Seeing(tmp_path / "model", family), tmp_path / "adapter"
    adapted = peft.get_peft_model(model.reference, peft.LoraConfig(target_modules="all-linear"))

    def train(**inputs):
        adapted(**inputs).logits.square().mean().backward()
        torch.optim.AdamW(adapted.parameters()).step()
        adapted.save_pretrained(folder)

    train(input_ids=torch.tensor([[5, 6, 7]]))
    check(model.folder, folder)
    summary, _ = read_adapter(str(folder), parse_settings({"model": str(model.folder)}))
    assert "model.layers.0.mlp.up_proj" in summary.shapes
    train(**model.processor(text=[model.placeholder], images=[[picture()]], return_tensors="pt"))
    with pytest.raises(StartupError, match="on which adapters are not supported"):
        check(model.folder, folder, language_model_only=True)


def test_a_name_that_is_taken(tiny, saved):
    with pytest.raises(StartupError, match="has that name"):
        check(tiny, saved, served_model_name="tuned")


def test_some_layers_a_byte_order_mark_and_a_copy_of_the_model_will_do(tiny, tmp_path, caplog):
    options = {"target_modules": ["q_proj"], "layers_to_transform": [0]}
    config = write_adapter(tiny, tmp_path / "adapter", **options) / CONFIG_FILE
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    check(write_model(tmp_path / "copy", "llama"), config.parent)
    assert f"was trained on {tiny}" in caplog.text and "leaves out" not in caplog.text


@pytest.mark.parametrize(
    "changes",
    [{"target_modules": ["q_proj"]}, {"exclude_modules": ["q_proj"]}, {"layers_to_transform": 0}],
)
def test_tensors_that_the_config_leaves_out_get_a_warning(tiny, folder, changes, caplog):
    check(tiny, folder)
    assert "leaves out" not in caplog.text
    edit_json(folder / CONFIG_FILE, changes)
    check(tiny, folder)
    assert "which its config leaves out" in caplog.text
