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
# and puts it at the start of the user's last turn.
_TEMPLATE = r"""
{%- set system = messages | selectattr("role", "eq", "system") | map(attribute="content") | list %}
{%- set last_question = namespace(index=none) %}
{%- for message in messages if not has_system_turn %}
    {%- if message.role == "user" and (loop.first or loop.previtem.role != "user") %}
        {%- set last_question.index = loop.index %}
    {%- endif %}
{%- endfor %}
{{- bos_token }}
{%- for message in messages %}
    {%- set opens = loop.first or loop.previtem.role != message.role %}
    {%- set closes = loop.last or loop.nextitem.role != message.role %}
    {%- if message.role == "system" %}
        {{- "[SYSTEM_PROMPT]" + message.content + "[/SYSTEM_PROMPT]" if has_system_turn else "" }}
    {%- elif message.role == "user" %}
        {{- "[INST]" if opens else "\n\n" }}
        {%- if system and loop.index == last_question.index %}
            {{- system | join("\n\n") + "\n\n" }}
        {%- endif %}
        {{- message.content + ("[/INST]" if closes else "") }}
    {%- elif message.role == "assistant" %}
        {{- "" if opens else "\n\n" }}
        {{- message.content.rstrip(" ") + eos_token if closes else message.content }}
    {%- else %}
        {{- raise_exception("It has no turn for the role " + message.role + ".") }}
    {%- endif %}
{%- endfor %}"""
_HAS_SYSTEM_TURN = {"v3": False, "v7": True, "v11": True, "v13": True}


def read_tekken(path: Path) -> dict[str, Any]:
    """The arguments that make a transformers tokenizer of it."""
    tekken = read_json(path)
    return {
        "tokenizer_object": _tokenizer(tekken),
        "chat_template": _chat_template(tekken["config"]["version"]),
        **_NAMED_TOKENS,
    }


def _chat_template(version: str) -> str | None:
    if version not in _HAS_SYSTEM_TURN:
        return None
    return f"{{%- set has_system_turn = {_HAS_SYSTEM_TURN[version]} %}}{_TEMPLATE}"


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
