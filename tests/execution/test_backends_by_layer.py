"""Each kind of layer gets the first attention backend that can serve it."""

import json
from dataclasses import replace

import pytest

from attention.choice import LIBRARIES
from attention.description import AttentionDescription
from attention.loading import layer_refusal
from attention.torch_backend import TorchAttention
from contracts.errors import StartupError
from contracts.faults import Fault, FaultKind
from contracts.settings import Settings
from execution.startup.assignment import plan_ranks
from modeling.checkpoint.files import read_model_spec
from scheduling.recovery.backend_fallback import BackendFallback
from scheduling.recovery.blame import Verdict
from serve_app.cli.plan_command import imagined_gpus, print_plan
from tests.support import models
from tests.support.local_engine import LocalEngine
from tests.support.published import Published, config_of

PLAIN = AttentionDescription(8, 2, 64, 64)
UNUSUAL = [replace(PLAIN, sinks=True), replace(PLAIN, value_size=32), replace(PLAIN, strided=True)]
# The families' published shapes of attention.
GEMMA = {"head_dim": 256, "global_head_dim": 512}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


class OwnAttend(TorchAttention):
    def attend(self, queries, keys, values, window):
        assert keys.is_contiguous() and values.shape == keys.shape
        return super().attend(queries, keys, values, window)


class Attends:
    def attend(self, queries, keys, values, window):
        return super().attend(queries, keys, values, window)


class MixedIn(Attends, TorchAttention):
    pass


class OnlyPrepares(TorchAttention):
    def prepare(self, batch):
        super().prepare(batch)


class Willing(OwnAttend):
    @classmethod
    def refusal(cls, layer):
        return None


@pytest.mark.parametrize(
    ("plug_in", "serves_all"),
    [(OwnAttend, False), (MixedIn, False), (OnlyPrepares, True), (Willing, True)],
)
def test_a_plug_in_with_its_own_attend_gets_plain_layers_unless_it_asks(plug_in, serves_all):
    name = f"{__name__}:{plug_in.__name__}"
    assert layer_refusal(name, PLAIN) is None
    assert [layer_refusal(name, layer) is None for layer in UNUSUAL] == [serves_all] * 3


def test_the_layers_that_a_named_backend_cannot_serve_get_the_next(tmp_path, caplog):
    model, name = Published(tmp_path, "gemma-4-12b"), f"{__name__}:OwnAttend"
    engine = LocalEngine(tmp_path, attention_backend=name)
    in_use = {str(kind): backend for kind, backend in engine.runner.backends.items()}
    assert in_use == {"heads of 16 in a window of 20": name, "heads of 32": "torch"}
    assert "so the layers with heads of 32 use torch" in caplog.text
    prompt = models.random_tokens(30)
    [answer] = engine.generate([prompt], 3)
    assert answer == model.logits(prompt, answer).argmax(-1).tolist()


def plan(folder, family, changes, gpu, named=None):
    (folder / "config.json").write_text(json.dumps(config_of(family, **changes)))
    settings = Settings(model=str(folder), attention_backend=named, load_format="dummy")
    device = replace(imagined_gpus(gpu)[0], libraries=LIBRARIES)
    return plan_ranks(settings, read_model_spec(settings), [device])


@pytest.mark.parametrize(
    ("family", "changes", "gpu", "named", "backends"),
    [
        ("gemma-4-26b", GEMMA, "h100", None, ["triton", "triton"]),
        ("gemma-4-26b", GEMMA, "h100", "flashinfer", ["flashinfer", "triton"]),
        ("gemma-4-26b", GEMMA, "v100", None, ["xformers", "xformers"]),
        ("gpt-oss", {}, "a100", None, ["triton", "triton"]),
        ("gpt-oss", {}, "v100", None, ["torch", "torch"]),
        ("glm-4.7-flash", LATENT, "h100", None, ["triton"]),
        ("glm-4.7-flash", LATENT, "v100", None, ["torch"]),
    ],
)
def test_the_families_backends(tmp_path, family, changes, gpu, named, backends):
    [rank] = plan(tmp_path, family, changes, gpu, named)
    assert list(rank.planned_backends.values()) == backends


def test_a_named_backend_that_serves_no_layer_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"flash-attn has no latent attention\. Use triton or"):
        plan(tmp_path, "glm-4.7-flash", LATENT, "h100", "flash-attn")


def test_the_plan_shows_each_kind_of_layer(tmp_path, capsys):
    print_plan(plan(tmp_path, "gemma-4-26b", GEMMA, "h100", "flashinfer"))
    _, window, full = (
        " ".join(part.split()) for part in capsys.readouterr().out.split("Attention on")
    )
    assert "for heads of 256 in a window of 20: flashinfer chosen" in window
    assert "for heads of 512: triton chosen flashinfer has no kernel for head size 512" in full


def test_all_backends_in_use_give_way_together_and_the_last_stays():
    fallback, fault = (
        BackendFallback([["a", "b", "c", "d", "torch"]]),
        Fault(FaultKind.ERROR, "", 0),
    )
    for in_use, left in [(["d", "b"], ["c", "torch"]), (["c", "torch"], ["torch"])]:
        fallback.started_with(0, in_use)
        fallback.apply(Verdict(canary_faulted=True, blames_backend=True), fault, "changeable")
        assert fallback.candidates == [left]
    assert fallback.note_fault(fault, 0.0) == "fixed"
