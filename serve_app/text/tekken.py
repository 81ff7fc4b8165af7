"""Mistral's `tekken.json`, for a repository that has no other tokenizer.

transformers converts it too, but with no BOS and no template, and in 5.5 with the wrong ids.
"""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from modeling.checkpoint.files import read_json
from serve_app.text.tiktoken import byte_words, ranked_tokenizer

_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Files before version 7 don't list their special tokens. These are theirs, in order of id.
_UNLISTED_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)

# Messages in a row with the same role make one turn. Version 3 has no turn for the system prompt,
# and puts it at the start of the user's last turn. Tools come before that turn, and from version 13
# before the user's first. They are left out of version 3, whose results must be parsed as JSON.
_TEMPLATE = r"""
{%- macro checked(id) %}
    {{- id if id | length == 9 else raise_exception("A call's id must have nine characters.") }}
{%- endmacro %}
{%- set system = messages | selectattr("role", "eq", "system") | map(attribute="content") | list %}
{%- set question = namespace(first=none, last=none) %}
{%- for message in messages %}
    {%- if message.role == "user" and (loop.first or loop.previtem.role != "user") %}
        {%- set question.first = question.first or loop.index %}
        {%- set question.last = loop.index %}
    {%- endif %}
{%- endfor %}
{%- set before_tools = question.last if version < 13 else question.first %}
{{- bos_token }}
{%- for message in messages %}
    {%- set opens = loop.first or loop.previtem.role != message.role %}
    {%- set closes = loop.last or loop.nextitem.role != message.role %}
    {%- if tools and version >= 7 and loop.index == (before_tools or 1) %}
        {{- "[AVAILABLE_TOOLS]" + tools | tojson + "[/AVAILABLE_TOOLS]" }}
    {%- endif %}
    {%- if message.role == "system" %}
        {{- "[SYSTEM_PROMPT]" + message.content + "[/SYSTEM_PROMPT]" if version >= 7 else "" }}
    {%- elif message.role == "user" %}
        {{- "[INST]" if opens else "\n\n" }}
        {%- if system and version < 7 and loop.index == question.last %}
            {{- system | join("\n\n") + "\n\n" }}
        {%- endif %}
        {{- message.content + ("[/INST]" if closes else "") }}
    {%- elif message.role == "assistant" %}
        {{- "" if opens else "\n\n" }}
        {{- message.content.rstrip(" ") if closes else message.content }}
        {%- for call in message.tool_calls if version >= 7 %}
            {%- if version == 7 %}
                {{- "[TOOL_CALLS][" if loop.first else ", " }}
                {{- dict(call.function, id=checked(call.id)) | tojson }}
                {{- "]" if loop.last else "" }}
            {%- else %}
                {{- "[TOOL_CALLS]" + call.function.name }}
                {{- "[CALL_ID]" + checked(call.id) if version == 11 else "" }}
                {{- "[ARGS]" + call.function.arguments | tojson }}
            {%- endif %}
        {%- endfor %}
        {{- eos_token if closes else "" }}
    {%- elif message.role == "tool" and version >= 7 %}
        {{- "[TOOL_RESULTS]" }}
        {{- checked(message.tool_call_id) + "[TOOL_CONTENT]" if version < 13 else "" }}
        {{- message.content + "[/TOOL_RESULTS]" }}
    {%- else %}
        {{- raise_exception("It has no turn for the role " + message.role + ".") }}
    {%- endif %}
{%- endfor %}"""
_VERSIONS = {"v3": 3, "v7": 7, "v11": 11, "v13": 13}


def read_tekken(path: Path) -> dict[str, Any]:
    """The arguments that make a transformers tokenizer of it."""
    tekken = read_json(path)
    return {
        "tokenizer_object": _tokenizer(tekken),
        "chat_template": _chat_template(tekken["config"]["version"]),
        **_NAMED_TOKENS,
    }


def _chat_template(version: str) -> str | None:
    if version not in _VERSIONS:
        return None
    return f"{{%- set version = {_VERSIONS[version]} %}}{_TEMPLATE}"


def _tokenizer(tekken: dict[str, Any]) -> Tokenizer:
    """Special tokens take the first ids. The rest go to byte strings in the order of merging."""
    config, special = tekken["config"], _special_tokens(tekken)
    entries = tekken["vocab"][: config["default_vocab_size"] - len(special)]
    words = byte_words(entry["token_bytes"] for entry in entries)
    ids = {word: number for number, word in enumerate(special + words)}
    tokenizer = ranked_tokenizer(ids, words, config["pattern"])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    bos = _NAMED_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, ids[bos])]
    )
    return tokenizer


def _special_tokens(tekken: dict[str, Any]) -> list[str]:
    names = dict(enumerate(_UNLISTED_SPECIAL_TOKENS.split()))
    if listed := tekken.get("special_tokens"):
        names = {entry["rank"]: entry["token_str"] for entry in listed}
    count = tekken["config"]["default_num_special_tokens"]
    return [names.get(number, f"<SPECIAL_{number}>") for number in range(count)]
