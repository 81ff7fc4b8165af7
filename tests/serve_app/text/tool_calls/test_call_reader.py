"""Tool calls in JSON come out the same however their text is cut."""

import json
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from contracts.settings import Settings
from serve_app.text.tool_calls.call_reader import CallReader
from serve_app.text.tool_calls.formats import FORMATS, call_format
from tests.serve_app.text.tool_calls.reading import read_calls

ARGS = '{"city": "a \\"}\\\\", "in": {"days": [1]}}'
CALL = f'{{"name": "weather", "arguments": {ARGS}}}'
ONE = [("weather", ARGS)]
CASES = [
    ("hermes", f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>", "Let me see.", ONE),
    ("hermes", f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>\n", "", ONE * 2),
    ("hermes", f"<tool_call>{CALL}</tool_call> Done.", "Done.", ONE),
    ("hermes", f'<tool_call>{{"arguments": {ARGS}, "name": "weather"}}', "", ONE),
    ("hermes", '<tool_call>{"name": "time"}</tool_call>', "", [("time", "{}")]),
    ("hermes", f"<tool_call>{CALL}</tool_call> [1] see", "[1] see", ONE),
    ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call>\n<tool_call>{CALL}", "", ONE * 2),
    ("hermes", f"<tool_call>{CALL[:-1]}</tool_call> Done.", "Done.", ONE),
    ("hermes", f'<tool_call>{CALL[:-1]}, "id": "</tool_call>"}}</tool_call>', "", ONE),
    ("hermes", "<tool_call>{broken}</tool_call>", None, []),
    ("hermes", f"a < b <tool {CALL} ", None, []),
    ("llama3_json", CALL.replace("arguments", "parameters"), "", ONE),
    ("llama3_json", f"<|python_tag|>{CALL}; {CALL}", "", ONE * 2),
    ("llama3_json", '{"name": "Ada", "parameters": {}}', None, []),
    ("llama3_json", " [1, 2] is a list", None, []),
    ("mistral", f"[TOOL_CALLS] [{CALL}, {CALL}]", "", ONE * 2),
    ("mistral", f"Hm.[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]weather{ARGS}", "Hm.", ONE * 2),
    ("mistral", "[TOOL] or [TOOL_CALLS] no", None, []),
    ("mistral", f'[TOOL_CALLS][{CALL[:-1]}, "id": "abcdef123"}}]', "", ONE),
    ("granite", f"<|tool_call|>[{CALL}, {CALL}]", "", ONE * 2),
    ("granite", f"Hm. <tool_call>[\n  {CALL}\n]", "Hm.", ONE),
    ("granite", f'<tool_call>[{{"arguments": {ARGS}, "name": "weather"}}]', "", ONE),
    ("granite", f"[{CALL}]", "", ONE),
    ("granite", '[{"name": "Ada"}]', None, []),
]


@pytest.mark.parametrize(("name", "text", "content", "calls"), CASES)
def test_calls(name, text, content, calls):
    expected = text if content is None else content, calls
    assert read_calls(name, [text]) == read_calls(name, list(text)) == expected
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


def test_a_marker_ends_arguments_that_were_left_open_unless_it_is_in_a_string():
    left_open = '{"a": "</tool_call>"'
    text = f'<tool_call>{{"name": "time", "arguments": {left_open}</tool_call><tool_call>{CALL}'
    expected = "", [("time", left_open), *ONE]
    assert read_calls("hermes", [text]) == read_calls("hermes", list(text)) == expected


MARKERS = [marker for form in FORMATS.values() for marker in form.markers]
PARTS = st.lists(st.sampled_from([*MARKERS, CALL, ARGS, CALL[:30], *' \n[],{}"\\<', "weather"]))


@given(st.sampled_from(list(FORMATS)), PARTS.map("".join))
def test_cuts_make_no_difference_to_calls(name, text):
    assert read_calls(name, [text]) == read_calls(name, [*text, ""])


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("mistral", "[TOOL_CALLS]"),
        ("llama3_json", "ipython"),
        ("hermes", ""),
        ("hermes", "<tool_call>"),
        ("qwen3_coder", "<tool_call><function=F><parameter=K>"),
        ("glm45", "<tool_call>F<arg_key>"),
        ("granite", "respond with <|tool_call|>"),
    ],
)
def test_the_format_is_read_from_the_template(name, template):
    assert call_format("auto", template) == FORMATS[name]


def test_the_flag_can_name_every_format():
    names = get_args(Settings.model_fields["tool_call_parser"].annotation)
    assert set(names) == {"auto", "none", *FORMATS}
    assert call_format("mistral", "<tool_call>") == FORMATS["mistral"]


def test_parallel_calls_can_be_turned_off():
    reader = CallReader(FORMATS["hermes"], {"weather"}, several=False)
    _, deltas = reader.feed(f"<tool_call>{CALL}</tool_call>" * 2, final=True)
    assert [delta["function"]["arguments"] for delta in deltas] == [ARGS]


def test_the_texts_around_a_call_do_not_run_together():
    text = 'First <tool_call>{"name": "f", "arguments": {}}</tool_call> and then'
    content, calls = CallReader(FORMATS["hermes"], {"f"}).feed(text, final=True)
    assert (content, len(calls)) == ("First and then", 1)
