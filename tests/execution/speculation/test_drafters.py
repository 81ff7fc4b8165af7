"""Each drafter's own logits against a reference, since a wrong drafter would only be slow."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from contracts.errors import StartupError
from contracts.requests import Sampling
from contracts.settings import parse_settings
from execution.speculation.ngram import continuations
from execution.startup.assignment import plan_ranks
from execution.startup.devices import describe_device
from modeling.checkpoint.files import read_model_spec
from tests.modeling.test_quantization import FORMATS
from tests.support import drafters, models
from tests.support.drafters import fixed
from tests.support.hardware import DEVICE
from tests.support.local_engine import LocalEngine
from tests.support.local_group import generate_in_group
from tests.support.published import Published
from tests.support.quantized import quantize

PROMPTS = [models.random_tokens(length, seed=length) for length in (45, 6)]
# At such a temperature the noise decides, so even a random drafter is often right.
SAMPLINGS = [Sampling(), Sampling(temperature=30, seed=5)]
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4}


def check_drafter(target, config, reference):
    """The prompts go in chunks, beside each other's decodes, so all kinds of step are followed."""
    engine = LocalEngine(target, DEVICE.type, speculative_config=fixed(3, **config), **OPTIONS)
    drafter, sampler, proposals, drawn_from = (
        engine.runner.speculator.drafter,
        engine.runner.sampler,
        [],
        [],
    )
    propose, draw = drafter.propose, sampler.draw

    def recording(drafting):
        numbers = {r.slot: number for number, r in engine.planner.queues.running.items()}
        sampler.draw = lambda logits, *rest: (
            drawn_from.append(logits.cpu().clone()) or draw(logits, *rest)
        )
        drafts, found = propose(drafting)
        sampler.draw, logits = draw, torch.stack(drawn_from, 1)
        drawn_from.clear()
        positions = drafting.moved_on(drafting.positions, DEVICE).tolist()
        for row, slot in enumerate(drafting.slots):
            proposals.append((numbers[slot], positions[row], drafts[:, row].tolist(), logits[row]))
        return drafts, found

    drafter.propose = recording
    answers = engine.generate(PROMPTS, 24, SAMPLINGS)
    plain = LocalEngine(target, DEVICE.type, **OPTIONS)
    assert answers == plain.generate(PROMPTS, 24, SAMPLINGS)
    assert len(proposals) >= 6
    for number, position, drafts, logits in proposals[:2] + proposals[3::3]:
        tokens = (PROMPTS[number] + answers[number])[: position + 1]
        torch.testing.assert_close(logits, reference(tokens, drafts), atol=2e-3, rtol=2e-3)
    counts = engine.planner.drafting.counts
    assert counts.accepted_by_position[0] > 0
    return counts


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.write_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"speculators": True, "norm_before_residual": True, "norm_before_fc": True},
        {"fc_norm": True, "norm_output": True},
        {"speculators": True, "sliding_window": 8, "layer_types": ["sliding_attention"]},
        {"speculators": True, "sliding_window": 8, "layer_types": ["full_attention"]},
    ],
    ids=["original", "speculators", "3.1", "window", "unused window"],
)
def test_eagle3(llama, tmp_path, options):
    folder = drafters.write_eagle3(tmp_path / "eagle", llama, **options)
    check_drafter(
        llama, {"model": str(folder)}, lambda *a: drafters.eagle3_logits(folder, llama, *a)
    )


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe", "glm4-moe"])
def test_multi_token_prediction(tmp_path, variant):
    reference = drafters.add_mtp(models.write_model(tmp_path, variant))
    check_drafter(tmp_path, {"method": "mtp"}, reference)


def test_multi_token_prediction_with_latent_attention(tmp_path):
    folder = Published(tmp_path, "deepseek-v3", num_nextn_predict_layers=0).folder
    check_drafter(folder, {"method": "mtp"}, drafters.add_mtp(folder))


def logits_of(folder):
    return lambda tokens, drafts: models.reference_logits(folder, tokens + drafts[:-1])[
        -len(drafts) :
    ]


def test_a_draft_model_with_windows_and_another_shape(llama, tmp_path):
    folder = models.write_model(tmp_path, "gemma3")
    check_drafter(llama, {"model": str(folder)}, logits_of(folder))


def test_a_drafter_takes_none_of_the_targets_biases(llama, tmp_path):
    target = models.write_model(tmp_path, "llama-biased")
    check_drafter(target, {"model": str(llama)}, logits_of(llama))


def test_a_model_agrees_with_itself_whatever_the_temperature(llama):
    counts = check_drafter(llama, {"model": str(llama)}, logits_of(llama))
    assert sum(counts.accepted_by_position) == counts.drafted


def test_the_next_steps_inputs_are_prepared_before_the_host_knows_its_positions(llama, monkeypatch):
    engine = LocalEngine(llama, speculative_config=fixed(3, model=str(llama)))
    prepare, early = engine.runner.prepare, []

    def recording(plan, graph_rows):
        early.append(plan.steps > 1)
        return prepare(plan, graph_rows)

    monkeypatch.setattr(engine.runner, "prepare", recording)
    assert engine.generate(PROMPTS[:1], 100) == LocalEngine(llama).generate(PROMPTS[:1], 100)
    assert sum(early) >= 20 and early.count(False) <= 5  # the prompt, the first step and the last


@pytest.mark.parametrize("tier", [{}, {"blocks": 8, "host_blocks": 32}], ids=["device", "host"])
def test_a_prefix_hit_brings_the_drafters_cache(llama, tier):
    engine = LocalEngine(llama, speculative_config=fixed(3, model=str(llama)), **tier)
    for prompt in (PROMPTS[0], models.random_tokens(110), PROMPTS[0]):
        engine.submit(0, prompt, 14)
        first, *_ = engine.progress()
    counts = engine.planner.drafting.counts
    assert first.prompt_report.cached_tokens == 32
    assert 0 < sum(counts.accepted_by_position) == counts.drafted


@pytest.mark.parametrize(
    ("text", "lengths", "drafts"),
    [
        ("abcdxbcefbc", range(2, 3), "efb"),  # the latest match
        ("abcdxbcefabc", range(1, 4), "dxb"),  # the longest
        ("xabab", range(2, 6), "aba"),  # one that runs into the end
        ("abcb", range(2, 4), None),
        ("aa", range(2, 4), None),
        ("a", range(1, 4), None),
    ],
)
def test_ngram_continues_an_earlier_match(text, lengths, drafts):
    tokens = torch.tensor([list((text + text).encode())])  # What is past the end doesn't count.
    [found] = continuations(tokens, torch.tensor([[len(text) - 1]]), lengths, 3).tolist()
    assert found == (list(drafts.encode()) if drafts else [-1] * 3)


def test_ngram_finds_the_answer_in_a_cached_prompt(llama):
    """The bad words leave one way on from each of the allowed tokens."""
    cycle = list(range(10, 30))
    pairs = [(a, b) for a in cycle for b in cycle if (b - a) % len(cycle) != 1]
    sampling = Sampling(allowed_tokens=tuple(cycle), bad_words=tuple(pairs))
    config = fixed(4, method="ngram", prompt_lookup_max=2)
    engine = LocalEngine(llama, DEVICE.type, speculative_config=config, **OPTIONS)
    for _ in range(2):
        [answer] = engine.generate([cycle * 2 + PROMPTS[1]], 17, [sampling])
        assert answer == (cycle * 2)[cycle.index(answer[0]) :][:17]
    counts = engine.planner.drafting.counts
    assert sum(counts.accepted_by_position) == counts.drafted == 2 * 12


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "mtp"])
def test_tensor_parallel_ranks_draft_together(tmp_path, method):
    target, config = drafters.write_pair(tmp_path, method)
    case = PROMPTS, 30, [SAMPLINGS[0], replace(SAMPLINGS[1], allowed_tokens=(7, 8, 9))]
    answers = generate_in_group(target, 2, 1, *case, speculative_config=fixed(3, **config))
    assert answers == LocalEngine(target).generate(*case)


def planned(target, config, **settings):
    settings = parse_settings({"model": str(target), "speculative_config": config} | settings)
    devices = [describe_device("cpu")] * settings.ranks
    return plan_ranks(settings, read_model_spec(settings), devices)[0]


def test_the_plan_counts_the_drafters_weights_and_cache(llama):
    alone, both = planned(llama, None), planned(llama, {"model": str(llama)})
    assert both.weight_bytes == 2 * alone.weight_bytes
    assert both.pool_layout.block_bytes == pytest.approx(2 * alone.pool_layout.block_bytes, 0.01)


def test_a_pipeline_says_that_it_drafts_nothing(llama, caplog):
    rank = planned(llama, {"model": str(llama)}, pipeline_parallel_size=2)
    assert "drafts nothing" in caplog.text
    assert rank.weight_bytes == planned(llama, None, pipeline_parallel_size=2).weight_bytes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "give the drafter's model"),
        ("[]", "must be a JSON object"),
        ({"method": "dflash"}, "the method dflash is not supported"),
        ({"method": "ngram", "subfolder": "x"}, "subfolder is not one of"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens can't be 0"),
        ({"method": "ngram", "rejection_sample_method": "synthetic"}, "rejection_sample_method"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "is more than"),
        ({"model": "ngram", "num_speculative_tokens_per_batch_size": [[4, 1, 2]]}, "ranges"),
        ({"method": "deepseek_mtp"}, "has no layer for mtp"),
        ({"model": "/nowhere"}, "/nowhere is not a folder"),
        ({"model": "/nowhere", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size"),
    ],
)
def test_a_bad_config_is_refused(llama, config, message):
    with pytest.raises(StartupError, match=message):
        planned(llama, config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 128}, "hidden size of 128"),
        ({"vocab_size": 400}, "vocabulary of 400"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "but the target has 3"),
        ({"speculators_model_type": "dflash"}, "speculators_model_type is dflash"),
        ({"eagle_aux_hidden_state_layer_ids": 2}, "eagle_aux_hidden_state_layer_ids"),
        ({"eagle_config": {"draft_vocab_size": -1}}, "draft_vocab_size"),
        ({"eagle_config": [1]}, "eagle_config"),
        ({"transformer_layer_config": "llama"}, "transformer_layer_config"),
        ({"layer_types": ["sliding_attention"]}, "needs a sliding_window"),
    ],
)
def test_another_models_eagle3_is_refused_by_its_config(llama, tmp_path, changes, message):
    folder = drafters.write_eagle3(tmp_path / "eagle", llama, **changes)
    with pytest.raises(StartupError, match=message):
        planned(llama, {"model": str(folder)})


def test_a_draft_model_that_does_not_suit_is_refused(llama, tmp_path):
    with pytest.raises(StartupError, match="vocabulary of 320"):
        planned(llama, {"model": str(models.write_model(tmp_path / "a", "llama", vocab_size=320))})
    with pytest.raises(StartupError, match="recurrent layers"):
        planned(llama, {"model": str(models.write_model(tmp_path / "b", "qwen3.5"))})
    file = models.write_model(tmp_path / "c", "llama") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {"a": 3, "!": 70}
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match="numbers its tokens otherwise"):
        planned(llama, {"model": str(file.parent)})


def test_a_drafter_with_too_few_heads_is_named(llama, tmp_path):
    folder = models.write_model(tmp_path, "llama", num_attention_heads=2, num_key_value_heads=2)
    config = {"model": str(folder)}
    with pytest.raises(StartupError, match=f"drafter {folder} has only 2 attention heads"):
        planned(llama, config, tensor_parallel_size=3)
    planned(llama, config, tensor_parallel_size=2)
    planned(llama, config, tensor_parallel_size=3, pipeline_parallel_size=2)  # It drafts nothing.


def change_tensors(folder, changes):
    """None takes a tensor out."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def check_refused_before_the_target_loads(target, config, message, monkeypatch):
    monkeypatch.setattr("execution.memory.store.load_weights", lambda *_, **__: pytest.fail())
    with pytest.raises(StartupError, match=message):
        LocalEngine(target, speculative_config=config)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("eagle3", {"gate.weight": torch.ones(3)}, r"gate\.weight"),
        ("eagle3", {"lm_head.weight": None}, "no tensor lm_head"),
        ("eagle3", {"fc.weight": torch.ones(3, 3)}, r"fc\.weight .* has shape \(3, 3\)"),
        ("eagle3", {"d2t": None}, r"no tensor model\.d2t"),
        ("mtp", {"mtp.fc.weight": None}, r"no tensor mtp\.fc"),
    ],
)
def test_a_drafters_tensors_are_checked_first(tmp_path, monkeypatch, method, changes, message):
    target, config = drafters.write_pair(tmp_path, method)
    change_tensors(target / "drafter" if method == "eagle3" else target, changes)
    check_refused_before_the_target_loads(target, config, message, monkeypatch)


def test_a_narrower_eagle3_needs_an_embedding_of_its_own(llama, tmp_path, monkeypatch):
    size = json.loads((llama / "config.json").read_text())["hidden_size"]
    narrow = models.write_model(tmp_path / "narrow", "llama", hidden_size=size // 2)
    folder = drafters.write_eagle3(tmp_path / "eagle", narrow, target_hidden_size=size)
    change_tensors(folder, {"fc.weight": torch.ones(size // 2, 3 * size)})
    config = {"model": str(folder)}
    check_refused_before_the_target_loads(llama, config, "embed_tokens", monkeypatch)


def test_a_quantized_drafters_tensors_are_checked_first(llama, tmp_path, monkeypatch):
    folder, _ = quantize(llama, tmp_path, FORMATS["gptq"], lambda name: name.endswith("_proj"))
    config = {"model": str(folder)}
    LocalEngine(llama, speculative_config=config)
    change_tensors(folder, {"model.layers.1.mlp.up_proj.scales": None})
    check_refused_before_the_target_loads(llama, config, r"up_proj\.scales", monkeypatch)


def test_the_plan_refuses_one_file_that_was_saved_without_its_mtp_layer(tmp_path):
    target, config = drafters.write_pair(tmp_path, "mtp")
    names = load_file(target / "model.safetensors")
    change_tensors(target, {name: None for name in names if name.startswith("mtp.")})
    with pytest.raises(StartupError, match="was saved without mtp"):
        planned(target, config)
    planned(target, config, load_format="dummy")
