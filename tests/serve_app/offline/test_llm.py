"""`stillup.LLM`, on a scripted engine, and once on a real one."""

import enum
import json
import os
import sys
import threading
from collections import UserDict

import numpy as np
import pytest
import torch

from serve_app.hidden_packages import refuse_hidden_packages
from stillup import LLM, RequestError, SamplingParams, StartupError, StructuredOutputsParams
from tests.support import models
from tests.support.adapters import is_pefts_answer, write_adapter
from tests.support.scripted import SILENCE, call
from tests.support.server import FAULTY, ROOT, Server, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def llm(tiny, engine):
    with LLM(tiny, max_num_seqs=2) as llm:
        yield llm


def test_outputs_have_vllms_shapes_and_the_order_of_the_prompts(llm, engine):
    engine.scripts.extend([["Fast, then slow."]] * 2)  # Either prompt may reach the engine first.
    params = [SamplingParams(max_tokens=None), SamplingParams(stop=",", logprobs=1)]
    slow, fast = llm.generate(["One", {"prompt_token_ids": [5, 6]}], params)
    assert (slow.prompt, fast.prompt, fast.prompt_token_ids) == ("One", None, [5, 6])
    [slow], [fast] = slow.outputs, fast.outputs
    assert (slow.text, slow.finish_reason, slow.logprobs) == ("Fast, then slow.", "stop", None)
    assert (fast.text, fast.stop_reason, fast.cumulative_logprob) == ("Fast", ",", -2.5)
    assert fast.logprobs[0][fast.token_ids[0]].decoded_token == "F"
    assert sorted(s.max_length for s in engine.submissions) == [2 + 16, engine.context]


def test_one_prompt_or_conversation_needs_no_list(llm, engine):
    for prompt in "One", [5, 6], {"prompt": "One"}:
        [output] = llm.generate(prompt, SamplingParams(n=2))
        assert [choice.index for choice in output.outputs] == [0, 1]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["Hello."]))
    [output] = llm.chat(HELLO, params, chat_template_kwargs={"opening": "Well"})
    assert output.prompt == "<s>user\nHello</s><s>assistant\nWell"
    assert "Hello." in engine.submissions[-1].sampling.grammar.text
    assert len(llm.chat([HELLO] * 9)) == 9 and llm.generate([]) == []


def test_thoughts_and_calls_stay_in_a_chats_text(llm, engine):
    engine.scripts.append([said := f"<think>Hm.</think>{call('weather')}"])
    tools = [{"type": "function", "function": {"name": "weather"}}]
    [output] = llm.chat(HELLO, SamplingParams(max_tokens=None, logprobs=0), tools=tools)
    [answer] = output.outputs
    assert "weather" in output.prompt and (answer.text, answer.finish_reason) == (said, "stop")
    assert len(answer.logprobs) == len(answer.token_ids)


def test_a_bad_prompt_stops_the_rest_or_fails_alone(llm, engine):
    engine.scripts.append([never := threading.Event()])
    with pytest.raises(RequestError, match="prompt number 1"):
        llm.generate([[5], "x" * 5000])
    wait_for(lambda: not engine.playing, 60)
    never.set()
    good, bad = llm.generate(["One", ""], return_exceptions=True)
    assert good.finished and bad.param == "prompt"


def test_a_lost_ingress_costs_no_prompt_and_a_stopped_engine_says_so(llm, engine):
    engine.losses = 2
    assert [output.outputs[0].text for output in llm.generate(["One"] * 3)] == ["Hello."] * 3
    llm.shutdown()
    with pytest.raises(RequestError, match="shut down"):
        llm.generate("One")


def test_arrays_and_enums_are_sent_as_plain_values(llm, engine):
    class Mood(enum.StrEnum):  # The engine's process could not import it.
        GLAD = "glad"

    tokens = np.array([5, 6])
    for prompt in tokens, tokens[None], list(tokens), {"prompt_token_ids": torch.tensor([5, 6])}:
        [output] = llm.generate(prompt, SamplingParams(logit_bias={tokens[0]: 1}, logprobs=1.0))
        assert output.prompt_token_ids == [5, 6]
    llm.chat(HELLO, SamplingParams(structured_outputs=StructuredOutputsParams(choice=list(Mood))))
    assert "glad" in engine.submissions[-1].sampling.grammar.text


def test_what_is_no_prompt_is_refused_and_not_misread(llm):
    with pytest.raises(RequestError, match="input_ids"):
        llm.generate(UserDict(input_ids=[5], attention_mask=[1]))  # as a tokenizer returns it
    prompts = ["One", 5, {"prompt": "One", "other": 1}, threading.Event(), "Two"]
    one, *refused, two = llm.generate(prompts, return_exceptions=True)
    assert [error.status for error in refused] == [400] * 3
    assert (one.prompt, two.prompt) == ("One", "Two")
    with pytest.raises(RequestError, match="SamplingParams"):
        llm.generate("One", {"temperature": 0})
    with pytest.raises(RequestError, match="list of messages"):
        llm.chat(HELLO[0])


def test_a_prompt_is_truncated_to_what_fits_when_the_answer_has_no_limit(llm, engine):
    params = SamplingParams(max_tokens=None, truncate_prompt_tokens=-1)
    [output] = llm.generate("x" * 5000, params)
    assert len(output.prompt_token_ids) == engine.context - 1


def test_the_engines_seed_gives_each_prompt_the_same_seed_in_every_run(tiny, engine):
    def run():
        engine.submissions.clear()
        with LLM(tiny, seed=1) as llm:
            llm.generate([[5], [6], [7]], [SamplingParams(seed=seed) for seed in (None, -1, 9)])
            llm.generate([5])
        return {
            (submission.prompt[0], submission.sampling.seed) for submission in engine.submissions
        }

    first = run()
    assert run() == first and (7, 9) in first and len({seed for _, seed in first}) == 4


def test_prompts_with_many_choices_are_not_sent_to_a_full_queue(tiny, engine):
    held = []
    engine.admit = lambda prompts, count, tenant: held.append(len(engine.playing) + count)
    with LLM(tiny, max_num_seqs=4, max_queued_requests=8) as llm:
        engine.scripts.extend([[SILENCE, "Hi"]] * 48)
        assert len(llm.generate([[5]] * 8, SamplingParams(n=6))) == 8
    assert max(held) <= 4 + 8


def test_a_forked_process_is_told_that_the_engine_is_its_parents(llm, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(RequestError, match="forked"):
        patched.setattr(os, "getpid", lambda: 0)
        llm.generate("One")


def test_settings_may_be_paths_and_torchs_types(tiny, engine):
    with LLM(tiny, tokenizer=tiny, dtype=torch.float32) as llm:
        [output] = llm.generate({"prompt": "One", "prompt_token_ids": None})
        good, bad = llm.chat([HELLO, None], return_exceptions=True)
    assert output.prompt == "One" and good.outputs and bad.param == "messages"


def test_a_thread_can_generate_after_the_main_one_has_ended(llm):
    llm._engine._sender.shutdown()  # as Python does to every executor then
    outputs = []
    thread = threading.Thread(target=lambda: outputs.extend(llm.generate("One")))
    thread.start()
    thread.join()
    assert [output.prompt for output in outputs] == ["One"]


@pytest.mark.parametrize("file", ["attention.py", "modeling/__init__.py"])
def test_a_file_that_hides_a_package_is_named(tiny, engine, tmp_path, monkeypatch, file):
    (tmp_path / "kv").mkdir()  # A plain folder hides nothing.
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=f"{file} hides"):
        LLM(tiny)


def test_every_package_of_the_engines_is_looked_for(tmp_path):
    for package in {path.parent.name for path in ROOT.glob("*/__init__.py")}:
        if package not in ("stillup", "serve_app", "tests", "benchmarks"):
            (tmp_path / package).mkdir()
            (tmp_path / package / f"{package}.py").touch()
            with pytest.raises(StartupError, match=f"hides Stillup's package {package}"):
                refuse_hidden_packages([str(tmp_path / package)])


def test_a_misspelled_setting_is_refused(tiny):
    with pytest.raises(StartupError, match="Did you mean max_model_len"):
        LLM(tiny, max_model_length=5)


SCRIPT = """
import json, os, sys, time
from stillup import LLM, LoRARequest, SamplingParams

model, adapter, backend, prompts = sys.argv[1:]
llm = LLM(model, device="cpu", standby=False, attention_backend=backend, enable_lora=True)
params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
loras = [None, None, None, LoRARequest("tuned", 1, adapter)]
outputs = llm.generate(json.loads(prompts), params, lora_request=loras)
print("ANSWERS", json.dumps([output.outputs[0].token_ids for output in outputs]), flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_a_real_engine_outlives_its_worker_and_not_its_script(tiny, tmp_path):
    prompts = [models.random_tokens(20, seed) for seed in range(4)]
    arguments = [tiny, write_adapter(tiny, tmp_path), FAULTY, json.dumps(prompts)]
    script = Server(command=[sys.executable, "-c", SCRIPT, *arguments])
    crash = script.order("at-30", "exit")

    def printed(words):
        wait_for(lambda: words in script.log or script.process.poll() is not None, 600, 0.2)
        assert words in script.log, script.log
        return script.log.partition(words)[2]

    try:
        printed("worker 0 died")
        crash.unlink()
        *answers, tuned = json.loads(printed("ANSWERS").partition("\n")[0])
        assert answers == [models.reference_answer(tiny, prompt, 40) for prompt in prompts[:3]]
        assert len(tuned) == 40 and is_pefts_answer(tiny, tmp_path, prompts[3], tuned)
        script.process.kill()
        wait_for(lambda: not script.family(), 120, 0.5)
    finally:
        script.__exit__()
