"""Tokenizers and chat templates: the ids and the text are those that the publisher meant."""

import base64
import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, normalizers, processors
from tokenizers.models import BPE

from contracts.errors import RequestError, StartupError
from contracts.settings import parse_settings
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.conversation import Conversation
from serve_app.text.model_text import Text
from tests.support import models
from tests.support.logs import logged

TEMPLATE = "{{ messages[0].content }}!"
HI = [{"role": "user", "content": "Hi"}]
SAMPLES = ["Hello world, how are you?", " a\n\n  b\t", "<s>Hi </s> there", "12345 cafe\u0301 🙂"]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def text_of(folder, **more):
    return Text(parse_settings({"model": str(folder)} | more))


def update(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def byte_level():
    tokenizer = models.byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def sentencepiece():
    words = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocab = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(BPE(vocab, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(words[:3])
    return tokenizer


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    ("model_type", "declared", "make"),
    [
        ("llama", "LlamaTokenizerFast", byte_level),  # DeepSeek's R1 distills on Llama
        ("qwen3", "LlamaTokenizerFast", byte_level),  # DeepSeek-R1-0528-Qwen3-8B
        ("qwen2", "Qwen2Tokenizer", byte_level),
        ("llama", "LlamaTokenizer", sentencepiece),
    ],
)
def test_ids_are_those_of_tokenizer_json(folder, model_type, declared, make, trusted):
    reference = make()
    reference.save(str(folder / "tokenizer.json"))
    update(folder / "config.json", model_type=model_type)
    update(folder / "tokenizer_config.json", tokenizer_class=declared, legacy=True)
    text = text_of(folder, trust_remote_code=trusted)
    for sample in SAMPLES:
        ids = reference.encode(sample).ids
        assert text.encode(sample, add_special_tokens=True) == ids
        assert text.decode(ids) == reference.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(("named", "expected"), [({}, "<s>Hi"), ({"bos_token": None}, "Hi")])
def test_a_bos_that_the_tokenizer_leaves_unnamed_comes_from_the_config(folder, named, expected):
    config = {"tokenizer_class": "LlamaTokenizer"} | named
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    update(folder / "config.json", bos_token_id=0)
    text = text_of(folder, chat_template="{{ bos_token }}{{ messages[0].content }}")
    assert text.render_chat(HI, {}) == expected


@pytest.mark.parametrize("trusted", [False, True])
def test_kimis_tiktoken_file_needs_none_of_its_code(folder, trusted):
    (folder / "tokenizer.json").unlink()
    words = [bytes([byte]) for byte in range(256)] + [b"ab", b"bC", b"b\xe4", b"12", b"34"]
    lines = [f"{base64.b64encode(word).decode()} {rank}\r\n" for rank, word in enumerate(words)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {261: ("[BOS]", True), 262: ("[EOS]", True), 270: ("<think>", False)}
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {n: {"content": c, "special": s} for n, (c, s) in added.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    text = text_of(folder, trust_remote_code=trusted)
    # Kimi splits words at a capital and before Chinese, and numbers after three digits.
    tokens = text.encode("ab bC b中1234<think>", add_special_tokens=True)
    assert tokens == [256, *" bC b中".encode(), 259, *b"34", 270]
    assert text.decode([*tokens, 263]) == "ab bC b中1234<think><|reserved_token_263|>"
    assert 262 in text.end_tokens and 262 in text.special_tokens and 270 not in text.special_tokens
    assert text.render_chat(HI, {}) == "<s>user\nHi</s>"


def only_tekken(folder, version):
    for path in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        path.unlink()
    words = [bytes([byte]) for byte in range(256)] + [b"ab", b"bc", b"abc", b"unused"]
    vocab = [{"token_bytes": base64.b64encode(word).decode()} for word in words]
    config = {"version": version, "pattern": r" ?\w+|[^\w]", "default_num_special_tokens": 30}
    tekken = {"config": config | {"default_vocab_size": 30 + 259}, "vocab": vocab}
    if version != "v3":
        names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
        tekken["special_tokens"] = [{"rank": n, "token_str": name} for n, name in enumerate(names)]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return text_of(folder)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("v3", "<s>[INST]A[/INST]B</s>[INST]S\n\nC\n\nD[/INST]"),
        ("v13", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]A[/INST]B</s>[INST]C\n\nD[/INST]"),
    ],
)
def test_tekken_alone_gives_a_bos_and_a_template(folder, version, expected):
    """The expected prompts are mistral-common's."""
    text = only_tekken(folder, version)
    assert text.encode("abcd[INST]", add_special_tokens=True) == [1, 30 + 258, 30 + ord("d"), 3]
    assert text.decode(text.encode("unused é", add_special_tokens=False)) == "unused é"
    assert text.codec.get_vocab_size() == 30 + 259 and 2 in text.end_tokens
    turns = zip(["system", "user", "assistant", "user", "user"], "SABCD", strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    assert text.render_chat(messages, {"add_generation_prompt": True}) == expected


@pytest.mark.parametrize(
    ("version", "call", "result"),
    [
        ("v7", '[{"name": "time", "arguments": {}, "id": "abcdef123"}]', "abcdef123[TOOL_CONTENT]"),
        ("v11", "time[CALL_ID]abcdef123[ARGS]{}", "abcdef123[TOOL_CONTENT]"),
        ("v13", "time[ARGS]{}", ""),
    ],
)
def test_tekken_alone_takes_tools_in_mistrals_form(folder, version, call, result):
    template = ChatTemplate(only_tekken(folder, version))
    tools = [{"type": "function", "function": {"name": "time"}}]

    def render(call_id):
        calls = [{"id": call_id, "function": {"name": "time"}}]
        messages = [*HI, {"role": "assistant", "content": "Yes?"}, *HI]
        messages.append({"role": "assistant", "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": "noon"})
        return template.render(Conversation(messages=messages, tools=tools))

    turns = ["[INST]Hi[/INST]Yes?</s>", "[INST]Hi[/INST]"]
    turns.insert(int(version != "v13"), f"[AVAILABLE_TOOLS]{json.dumps(tools)}[/AVAILABLE_TOOLS]")
    turns.append(f"[TOOL_CALLS]{call}</s>[TOOL_RESULTS]{result}noon[/TOOL_RESULTS]")
    assert render("abcdef123") == "<s>" + "".join(turns)
    assert len(render("call_from_elsewhere")) == len(render("abcdef123"))


def test_the_oldest_tekken_takes_tools_and_results_in_the_form_of_hermes(folder):
    template = ChatTemplate(only_tekken(folder, "v3"))
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "time"}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": "noon"}
    tools = [{"function": {"name": "time"}}]
    prompt = template.render(Conversation(messages=[*HI, called, result], tools=tools))
    assert '<tools>\n{"type": "function", "function": {"name": "time"}}\n</tools>' in prompt
    assert '[/INST]<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call></s>' in prompt
    # A client may have dropped the tools, or trimmed the call out of the history.
    for messages in ([*HI, called, result], [*HI, result]):
        prompt = template.render(Conversation(messages=messages))
        assert prompt.endswith("<tool_response>\nnoon\n</tool_response>[/INST]")


def test_a_template_beside_tekken_wins(folder):
    assert not only_tekken(folder, "v99").template_text
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + TEMPLATE)
    assert text_of(folder).render_chat(HI, {}) == "<s>Hi!"


@pytest.mark.parametrize(
    ("name", "content", "is_named"),
    [
        ("chat_template.jinja", TEMPLATE, False),
        ("mine.jinja", TEMPLATE, True),
        ("mine.JSON", json.dumps({"chat_template": TEMPLATE}), True),
    ],
)
def test_a_template_with_a_byte_order_mark(folder, name, content, is_named):
    (folder / name).write_text(content, encoding="utf-8-sig")
    text = text_of(folder, chat_template=str(folder / name) if is_named else None)
    assert text.render_chat(HI, {}) == "Hi!"


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is empty"), ("\ufeff \r\n", "is empty"), ("404: Not Found", "never uses `messages`")],
)
def test_a_template_that_would_hide_the_messages_is_not_used(folder, content, message):
    (path := folder / "chat_template.jinja").write_text(content)
    with pytest.raises(StartupError, match=f"chat_template.jinja {message}"):
        text_of(folder, chat_template=str(path))
    with logged() as lines, pytest.raises(RequestError, match="no chat template"):
        text_of(folder).render_chat(HI, {})
    assert "never uses `messages`" in lines[0]


def test_a_template_that_was_saved_for_a_vision_models_processor(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "chat_template.jinja").write_text(TEMPLATE + "?")
    assert text_of(folder).render_chat(HI, {}) == "Hi!?"
    (folder / "chat_template.jinja").unlink()
    update(folder / "tokenizer_config.json", chat_template=None)
    assert text_of(folder).render_chat(HI, {}) == "Hi!"


def test_a_request_wins_over_default_template_variables(folder):
    template = TEMPLATE + "{{ think }} {{ tone }}"
    defaults = '{"think": false, "tone": "dry"}'
    text = text_of(folder, chat_template=template, default_chat_template_kwargs=defaults)
    assert text.render_chat(HI, {}) == "Hi!False dry"
    assert text.render_chat(HI, {"think": True, "tone": None}) == "Hi!True dry"
    with pytest.raises(StartupError, match="tokenize can't be given a default"):
        text_of(folder, default_chat_template_kwargs={"tokenize": True})


def test_a_models_own_template_is_compiled_at_the_start(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }")
    with logged() as lines, pytest.raises(RequestError, match="no chat template"):
        text_of(folder).render_chat(HI, {})
    assert "is not valid Jinja" in lines[0]
