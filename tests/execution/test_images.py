"""Prompts with images get transformers' answers, however they are cut or resumed."""

import functools
import json
import shutil
from collections import defaultdict, deque
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

from contracts.errors import StartupError
from contracts.images import ImageCost
from contracts.requests import Sampling, Submission
from contracts.settings import Settings
from execution.startup.tower_cost import made_up_image
from kv.blocks import SCRATCH_BLOCK
from modeling.checkpoint.files import read_model_spec
from tests.modeling.test_quantization import FORMATS
from tests.support.adapters import adapt, local_adapter
from tests.support.drafters import fixed
from tests.support.hardware import GPU, needs_gpu
from tests.support.local_engine import LocalEngine
from tests.support.local_group import local_group
from tests.support.logs import logged
from tests.support.quantized import quantize
from tests.support.vision import FAMILIES, Seeing, picture

ON_DEVICE = {"device": "cuda", "dtype": "float32"} if GPU else {}
TOLERANCE = 2e-2 if GPU else 1e-3  # cuDNN's convolutions round float32
TWO = "Here is one picture: {} And here is a second, upright: {}{} What differs?"
PICTURES = [picture(), picture(40, 88, seed=1), picture(32, 32, seed=2)]
ONE = "Look. {} What is in it?"
KINDS = ["qwen3.5", "gemma3", "gemma-4-26b"]  # of position and of attention


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda family: Seeing(tmp_path_factory.mktemp("seeing"), family))


def check(model, text, pictures, prompt, progress):
    """Log-probabilities show a slightly wrong position or mask, which might change no token."""
    expected_prompt, answer, logits = model.expected(text, pictures, len(progress))
    assert list(prompt) == expected_prompt
    assert [entry.token for entry in progress] == answer
    logprobs = logits.log_softmax(1).amax(1).tolist()
    assert [entry.score.logprob for entry in progress] == pytest.approx(logprobs, abs=TOLERANCE)


class Engine(LocalEngine):
    def __init__(self, model, **settings):
        super().__init__(model.folder, **{"max_num_seqs": 4} | ON_DEVICE | settings)
        self.model, self.tower, self.epochs = model, self.runner.setup.model.tower, count(1)

    def serve(self, *asked, length=5, fault_at=(), **more):
        """Checks the answers to (text, pictures), and returns each one's cached tokens."""
        requests = [self.model.request(self.tower, *each) for each in asked]
        for number, (prompt, images) in enumerate(requests):
            self.submit(number, prompt, length, Sampling(logprobs=0), images=images, **more)
        progress, launches, self.steps = defaultdict(list), deque(), []
        for turn in count():
            while len(launches) < 2 and (step := self.planner.plan(0)):
                self.steps.append(step)
                launches.append(self.runner.launch(step.plan))
            if self.load_next_adapter():
                continue
            if not launches:
                break
            if turn in fault_at:
                launches.clear()
                self.lose_worker()
            else:
                for entry in self.planner.commit(launches.popleft().wait()):
                    progress[entry.id].append(entry)
        for number, (prompt, _) in enumerate(requests):
            assert len(progress[number]) == length
            check(self.model, *asked[number], prompt, progress[number])
        return [progress[number][0].prompt_report.cached_tokens for number in range(len(asked))]

    def lose_worker(self):
        """A new runner, on a pool in which only the sealed blocks are numbers."""
        old, queues = self.runner, self.planner.queues
        lost = set(range(SCRATCH_BLOCK + 1, queues.pool.size + 1)) - set(queues.sealed_blocks())
        old.pool.words[:, list(lost)] = -1
        weights, backends = self.store.weights.tensors, old.setup.backends
        self.runner = type(old)(old.setup, weights, backends, old.collectives, old.device)
        self.runner.pool = old.pool
        self.planner.resume(next(self.epochs), kv_intact=True)

    @property
    def tower_passes(self):
        return [sum(each.is_new for each in step.plan.images) for step in self.steps]


@pytest.mark.parametrize("family", FAMILIES)
def test_images_share_steps_with_text_and_lie_across_chunks(seeing, family):
    with logged() as warnings:
        engine = Engine(seeing(family), max_num_batched_tokens=72, num_scheduler_steps=3)
    assert not warnings
    engine.serve(("Only words.", []), (TWO, PICTURES), (ONE, PICTURES[1:2]), length=7)
    assert any(step.plan.decodes and step.plan.images for step in engine.steps)
    if not engine.tower.has_both_ways:
        parts = [each for step in engine.steps for each in step.plan.images]
        assert any(not each.is_new and not each.image.pixels.compressed for each in parts)
    engine.serve(("Words again, in a slot that had images.", []))


@pytest.mark.parametrize("family", KINDS)
def test_the_same_image_hits_the_cache_and_another_of_its_size_does_not(seeing, family):
    engine, text = Engine(seeing(family)), "Some words that fill a block. {}" + " And so on." * 9
    assert engine.serve((text, [picture()]), length=2) == [0]
    [cached] = engine.serve((text, [picture()]), length=2)
    assert cached >= 144 and not any(engine.tower_passes)
    [cached] = engine.serve((text, [picture(seed=9)]), length=2)
    assert cached <= 32 and sum(engine.tower_passes) == 1


@pytest.mark.parametrize("family", ["gemma3", "gemma-4-26b"])
def test_a_hit_that_ends_inside_an_image_that_attends_both_ways(seeing, family):
    engine = Engine(seeing(family))
    engine.serve(("{} One question.", [picture()]), length=2)
    [cached] = engine.serve(("{}Another.", [picture()]), length=2)
    [(_, image, _)] = engine.steps[0].plan.images
    assert image.start < cached < image.end


@pytest.mark.parametrize("family", KINDS)
def test_a_lost_worker_before_inside_and_after_images(seeing, family):
    engine = Engine(seeing(family), max_num_batched_tokens=72)
    engine.serve((TWO, PICTURES), length=8, fault_at={0, 2, 4, 6, 12})
    assert sum(engine.tower_passes) > len(PICTURES)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_drafts_after_images_change_no_answer(seeing, family):
    speculation = fixed(3, method="ngram", prompt_lookup_min=1, prompt_lookup_max=2)
    engine = Engine(seeing(family), speculative_config=speculation, max_num_batched_tokens=72)
    engine.serve((TWO, PICTURES), (ONE, PICTURES[:1]), length=12)
    assert any(step.plan.drafts for step in engine.steps)


def test_an_adapter_on_a_model_that_sees(tmp_path):
    model = Seeing(tmp_path / "model", "qwen3.5")
    adapt(model.reference, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    engine = Engine(model, enable_lora=True)
    engine.serve((TWO, PICTURES), adapter=local_adapter(tmp_path / "adapter", engine.settings))


def test_a_quantized_text_model_sees(seeing, tmp_path):
    def wanted(module):
        return module.startswith("language") and module.endswith("_proj")

    model, answers = seeing("gemma3"), []
    for folder in quantize(model.folder, tmp_path, FORMATS["fp8"], wanted):
        with logged() as warnings:
            engine = LocalEngine(folder)
        prompt, images = model.request(engine.runner.setup.model.tower, ONE, PICTURES[:1])
        engine.submit(0, prompt, 3, Sampling(logprobs=0), images=images)
        answers.append([progress.score.logprob for progress in engine.progress()])
        assert not warnings
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)


def test_a_quantized_tower_is_refused(seeing, tmp_path):
    folder, _ = quantize(seeing("gemma3").folder, tmp_path, FORMATS["fp8"])
    with pytest.raises(StartupError, match=r"vision_tower.*float8.* add --language-model-only"):
        LocalEngine(folder)


def test_a_tower_that_cannot_be_loaded_says_how_to_do_without(seeing, tmp_path):
    shutil.copytree(seeing("gemma3").folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "projector" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"no tensor .*projector.* add --language-model-only"):
        LocalEngine(tmp_path)
    assert LocalEngine(tmp_path, language_model_only=True).generate([[5, 6]], 1)[0]


def test_choices_with_other_images_share_no_hashes(seeing):
    asked = [(ONE, [picture(seed=seed)]) for seed in (0, 0, 1)]
    first, second, other = Engine(seeing("gemma3")).serve(*asked, length=2, has_siblings=True)
    assert first == other == 0 and second >= 48


def test_the_smallest_pool_takes_an_image_whole(seeing):
    engine = Engine(seeing("gemma3"), blocks=30, max_num_batched_tokens=36)
    engine.serve((TWO, PICTURES), (ONE, PICTURES[:1]), (ONE, PICTURES[1:2]))


def test_the_towers_time_limits_a_step_and_counts_in_its_deadline(seeing):
    engine = Engine(seeing("smolvlm"))
    engine.planner.clock.cost = replace(engine.planner.clock.cost, image=ImageCost(fixed=0.2))
    engine.planner.clock.observe = lambda *measured: None
    engine.serve((ONE, [picture(64, 64)]), length=1)
    assert engine.tower_passes == [2, 2, 1]
    assert [step.seconds for step in engine.steps] == pytest.approx([0.4, 0.4, 0.2], abs=0.01)


def test_what_leaves_the_tower_out(seeing, tmp_path):
    def read(folder, **settings):
        return read_model_spec(Settings(model=str(folder), **settings))

    def reason(folder, **settings):
        model = read(folder, **settings)
        assert model.tower is None
        return model.why_text_only

    folder = seeing("gemma3").folder
    assert "turned them off" in reason(folder, language_model_only=True)
    assert "turned them off" in reason(folder, limit_mm_per_prompt='{"image": 0}')
    with mock.patch("importlib.util.find_spec", return_value=None):
        assert "`vision` extra" in reason(folder)
    shutil.copy(folder / "config.json", tmp_path)
    assert "no preprocessor_config.json" in reason(tmp_path)
    shutil.copy(folder / "preprocessor_config.json", tmp_path)
    index = {"weight_map": {"language_model.model.norm.weight": "model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "tensors are missing" in reason(tmp_path)
    with pytest.raises(StartupError, match="36 tokens in one step"):
        read(folder, max_num_batched_tokens=32)
    with pytest.raises(StartupError, match="can't have max_pixels"):
        read(folder, mm_processor_kwargs={"max_pixels": 1024})
    with pytest.raises(StartupError, match="true or false"):
        read(seeing("smolvlm").folder, mm_processor_kwargs={"do_image_splitting": "false"})
    smaller = read(seeing("qwen3.5").folder, mm_processor_kwargs={"max_pixels": 1024})
    assert smaller.tower.most_tokens == 16


def tower_with(model, folder, stored, **options):
    """`stored` goes into the processor's file, and `options` are the user's."""
    shutil.copy(model.folder / "config.json", folder)
    config = json.loads((model.folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(config | stored))
    return read_model_spec(Settings(model=str(folder), mm_processor_kwargs=options)).tower


@pytest.mark.parametrize(
    ("family", "stored", "options"),
    [
        ("gemma3", {"size": {"height": 64, "width": 64}}, {}),
        ("gemma3", {"do_resize": False}, {}),
        ("gemma3", {"image_mean": None}, {}),
        ("gemma3", {"image_std": [0.5, 0, 0.5]}, {}),
        ("gemma-4-26b", {"pooling_kernel_size": 2}, {}),
        ("smolvlm", {"max_image_size": {"longest_edge": 60}}, {}),
        ("qwen3.5", {"patch_size": 8}, {}),
        ("qwen3.5", {}, {"size": {"longest_edge": 1024}}),
        ("qwen3.5", {}, {"max_pixels": 0}),
    ],
)
def test_a_processor_that_would_fail_on_images_is_refused_at_once(
    seeing, tmp_path, family, stored, options
):
    with pytest.raises(StartupError, match="Mend its files or mm_processor_kwargs"):
        tower_with(seeing(family), tmp_path, stored, **options)


@pytest.mark.parametrize(
    ("stored", "options", "tokens"),
    [
        ({"max_pixels": 16384}, {"size": {"shortest_edge": 256, "longest_edge": 1024}}, 16),
        ({}, {"max_pixels": 1.024e3}, 16),
        ({}, {"min_pixels": 65536}, 1024),
    ],
)
def test_start_up_measures_the_largest_image_that_the_options_allow(
    seeing, tmp_path, stored, options, tokens
):
    tower = tower_with(seeing("qwen3.5"), tmp_path, stored, **options)
    [image] = tower.process(tower.processor(), picture(64, 64), str).images
    assert made_up_image(tower, 10**6).tokens == image.tokens == tokens


def test_a_draft_models_own_tower_is_no_obstacle(seeing):
    draft = {"model": str(seeing("gemma3").folder)}
    options = {"speculative_config": draft, "mm_processor_kwargs": {"max_soft_tokens": 140}}
    model = read_model_spec(Settings(model=str(seeing("gemma-4-26b").folder), **options))
    assert model.tower.most_tokens == 140 and model.drafter.tower is None


@pytest.mark.slow
def test_two_stages_of_two_ranks(seeing):
    model = seeing("qwen3.5")
    tower = read_model_spec(Settings(model=str(model.folder))).tower
    prompt, images = model.request(tower, TWO, PICTURES)
    submission = Submission(0, prompt, len(prompt) + 6, Sampling(logprobs=0), images=images)
    with local_group(model.folder, 2, 2, max_num_batched_tokens=48) as group:
        group.planner.queues.add(submission)
        check(model, TWO, PICTURES, prompt, list(group.progress()))


@needs_gpu
@pytest.mark.parametrize("family", ["qwen3.5", "gemma3", "gemma-4-12b", "smolvlm"])
def test_in_bfloat16_beside_cuda_graphs(tmp_path, family):
    from execution.startup import warmup

    model = Seeing(tmp_path, family)
    engine = Engine(model, dtype="bfloat16", max_num_batched_tokens=128)
    warmup.run_largest_step(engine.runner)
    assert warmup.measure_cost(engine.runner).image.fixed > 0 and len(engine.runner.graphs) > 0
    prompt, images = model.request(engine.tower, TWO, PICTURES)
    engine.submit(0, prompt, 1, Sampling(logprobs=20), images=images)
    [progress] = engine.progress()
    expected = model.expected(TWO, PICTURES, 1)[2][0].log_softmax(0)[progress.score.top_tokens]
    assert progress.score.top_logprobs == pytest.approx(expected.tolist(), abs=0.3)
