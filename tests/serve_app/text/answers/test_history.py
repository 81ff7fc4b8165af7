"""Earlier thoughts, calls and results reach each family's template in the form that it wants."""

import re

import pytest

from tests.serve_app.text.answers.families import FAMILIES, Model, deepseek, tool, write_files

DAYS = {"days": {"$ref": "#/$defs/Days", "default": 1}}  # as pydantic writes an enum
PARAMETERS = {"properties": DAYS, "$defs": {"Days": {"enum": [1, 2]}}}
TOOLS = [tool("weather", PARAMETERS), tool("time")]
CALLS = [
    {"id": "call_a", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}},
    {"id": "functions.time:7", "function": {"name": "time", "arguments": "{}"}},
]
HISTORY = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Hi"},
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "reasoning_content": "Hm.", "content": "I will.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "functions.time:7", "content": "noon"},
    {"role": "tool", "tool_call_id": "call_a", "content": "rain"},
]


def prompt_of(model, **fields):
    return model.ask(messages=HISTORY, tools=TOOLS, **fields).prompt


def test_nothing_is_lost_and_results_come_in_the_order_of_their_calls(model):
    prompt = prompt_of(model)
    assert re.search(r"Be kind\..*Be brief\..*I will\..*weather.*Tromsø.*rain.*noon", prompt, re.S)
    assert "<tool_response>" not in prompt and "{'city'" not in prompt


def test_harmony_gets_its_thought_its_preamble_and_each_call_with_its_result(model_of):
    call = "<|start|>assistant to=functions.%s<|channel|>commentary json<|message|>%s<|call|>"
    assert prompt_of(model_of("gpt-oss")).endswith(
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>I will.<|end|>"
        + call % ("weather", '{"city": "Tromsø"}')
        + "<|start|>functions.weather<|message|>rain<|end|>"
        + call % ("time", "{}")
        + "<|start|>functions.time<|message|>noon<|end|><|start|>assistant"
    )


@pytest.mark.parametrize(
    ("effort", "level"), [("minimal", "low"), ("high", "high"), ("max", "high")]
)
def test_harmony_gets_one_of_its_three_levels_of_effort(model_of, effort, level):
    asked = model_of("gpt-oss").ask(reasoning_effort=effort)
    assert asked.prompt.startswith(f"Reasoning: {level}<") and asked.plan.grammar is None


def test_kimi_gets_its_own_ids_back_and_others_in_their_form(model_of):
    prompt = prompt_of(model_of("kimi-k2"))
    assert re.findall(r"functions\.\S+", prompt) == ["functions.weather:0", "functions.time:7"] * 2


def test_gemma_gets_a_preamble_before_the_calls_of_the_turn_that_goes_on(model_of):
    assert "<|channel>Hm.\n\nI will.<channel|><|tool_call>" in prompt_of(model_of("gemma-4"))


def test_deepseek_is_told_of_its_tools_and_shown_its_calls_in_its_own_format(model_of):
    for name in ("deepseek-r1", "deepseek-v3.1"):
        system = prompt_of(model_of(name)).partition("[user]")[0]
        assert "### weather" in system and deepseek("<|tool_calls_begin|>") in system
        assert ("```json" in system) == (name == "deepseek-r1")
    calls = [("weather", {"city": "Tromsø"}), ("time", {})]
    written = FAMILIES["deepseek-r1"].write("", "I will.", calls).removeprefix("</think>")
    assert f"[assistant]{written}[tool]rain" in prompt_of(model_of("deepseek-r1"))


def test_a_model_distilled_from_r1_lacks_its_tokens_and_calls_as_hermes_does(tiny, tmp_path):
    family = FAMILIES["deepseek-r1"]._replace(added="")
    asked = Model(family, write_files(family, tiny, tmp_path)).ask(messages=HISTORY, tools=TOOLS)
    assert "<tool_response>\nrain" in asked.prompt
    assert asked.read(['</think><tool_call>{"name": "time"}</tool_call>'])[2] == [("time", "{}")]
