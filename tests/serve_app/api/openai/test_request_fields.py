"""Every field of OpenAI's and vLLM's is read, refused by name, or known to change nothing."""

import json
from typing import get_type_hints

import pytest
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats

from contracts.errors import RequestError
from serve_app.api.openai.bodies import ChatBody, CompletionBody, validated
from serve_app.api.unsupported import REFUSED, WITHOUT_EFFECT
from serve_app.text.conversation import MAX_MESSAGES, MAX_PARTS
from serve_app.text.json_text import parse_json, without_lone_surrogates

HELLO = {"role": "user", "content": "Hello"}
# What vLLM 0.36 takes beyond OpenAI's fields.
VLLM_COMMON = """
    add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params echo ignore_eos
    include_stop_str_in_output kv_transfer_params length_penalty logprob_token_ids min_p min_tokens
    mm_payload priority prompt_logprobs repetition_detection repetition_penalty request_id
    response_format return_mm_kwargs return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start session_id
    skip_special_tokens spaces_between_special_tokens stop_token_ids stream_interval
    structured_outputs thinking_token_budget top_k truncate_prompt_tokens truncation_side
    use_beam_search vllm_xargs watermarking
"""
VLLM_CHAT = """
    add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
    include_reasoning media_io_kwargs mm_processor_kwargs return_prompt_text
"""


def chat(**fields):
    return validated(ChatBody, {"messages": [HELLO]} | fields)


def refusal(**fields):
    with pytest.raises(RequestError) as caught:
        chat(**fields)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize(
    ("form", "official", "extras"),
    [
        (ChatBody, chats.CompletionCreateParamsStreaming, VLLM_CHAT),
        (CompletionBody, completions.CompletionCreateParamsStreaming, "prompt_embeds"),
    ],
)
def test_no_field_is_overlooked(form, official, extras):
    names = {*get_type_hints(official), *VLLM_COMMON.split(), *extras.split()}
    assert names - {*form.model_fields, *REFUSED, *WITHOUT_EFFECT} == set()


@pytest.mark.parametrize(
    "fields",
    [
        *({name: {"some": "thing"}} for name in REFUSED),
        {"web_search_options": {}},
        {"best_of": 2},
        {"modalities": ["text", "audio"]},
        {"format": "json"},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"tools": [{"type": "custom", "custom": {"name": "shell"}}]},
    ],
    ids=str,
)
def test_what_is_not_obeyed_is_refused_by_name(fields):
    [name], error = fields, refusal(**fields)
    assert error.param == name and name in error.message


def test_a_seed_of_minus_one_is_none_as_in_vllm():
    assert [chat(seed=seed).seed for seed in (-1, 0, -2)] == [None, 0, -2]


def test_a_field_that_asks_for_nothing_is_let_through():
    neutral = {"suffix": "", "use_beam_search": False, "vllm_xargs": {}, "audio": None}
    assert chat(best_of=2, n=2, modalities=["text"], **neutral).n == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [None] * (MAX_MESSAGES + 1)},
        {"messages": [{"content": [None] * (MAX_PARTS // 2), "tool_calls": [None]}] * 2},
        {"messages": [dict.fromkeys(map(str, range(1000)))]},
        {"tools": [None] * 2000},
        {"functions": [None] * 2000},
        {"stop": [None] * 2000},
        {"bad_words": [None] * 2000},
        {"guided_choice": [None] * 100_000},
        {"logit_bias": dict.fromkeys(map(str, range(5000)))},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_list_is_refused_for_its_length_before_its_items_are_looked_at(fields):
    error = refusal(**fields)
    assert error.param in fields and "the limit is" in error.message


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("cut \ud83d", "cut \ufffd"),
        (
            "\ude00 and \U0001f600\ud83d\U0001f600\ude00",
            "\ufffd and \U0001f600\ufffd\U0001f600\ufffd",
        ),
        ("\\ud83d\ude00 \\\ud83d\\ude00", "\\ud83d\ufffd \\\ufffd\\ude00"),
    ],
    ids=["end", "beside whole ones", "beside backslashes"],
)
def test_half_an_emoji_becomes_the_replacement_character(sent, meant):
    assert parse_json(json.dumps([sent]).encode()) == [meant]
    assert without_lone_surrogates(sent) == meant


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ('{"city": "Oslo", "note": "cut he', {"city": "Oslo", "note": "cut he"}),
        ('{"city": "Oslo", "da', {"city": "Oslo"}),
        ('{"city": "\\ud83d"}', {"city": "\ufffd"}),
        ("{", {}),
        ("", {}),
        ("null", {}),
        ("Oslo", {"arguments": "Oslo"}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_a_cut_or_odd_call_in_the_history_keeps_what_it_has(text, arguments):
    call = {"id": "1", "function": {"name": "weather", "arguments": text}}
    [message] = chat(messages=[{"role": "assistant", "tool_calls": [call]}]).messages
    assert message.for_template()["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.parametrize(
    "fields", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}]
)
def test_a_refusal_is_what_the_assistant_said(fields):
    [message] = chat(messages=[{"role": "assistant", "content": None} | fields]).messages
    assert message.for_template() == {"role": "assistant", "content": "No."}
