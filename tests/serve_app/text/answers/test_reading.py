"""Each family's answers are read alike however they are cut, with no marker in their text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from contracts.errors import StartupError
from serve_app.text.conversation import CalledFunction
from tests.serve_app.text.answers.families import Model, deepseek, tool
from tests.support.scripted import scripted_server

TYPES = {"days": "integer", "more": "object", "text": "string", "via": "array"}
TOOLS = [tool("book", {"properties": {key: {"type": kind} for key, kind in TYPES.items()}})]
TOOLS.append(tool("time"))
ARGUMENTS = {"days": -3, "more": {"a": None, "b": [True]}, "text": 'é "{<\\', "via": ["a,b", 1.5]}
CALLS = [("book", ARGUMENTS), ("time", {})]
TEXTS = st.lists(st.sampled_from([*'a\n "\\{}[]<|:,é🙂', "```", "to=", "null"]), max_size=5)
TEXTS = TEXTS.map("".join)
WORDS = TEXTS.map(lambda text: f"a{text}z")  # Whitespace around a part is the format's.
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers(-99, 99),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=3,
)
BOOKINGS = st.fixed_dictionaries({}, optional={"text": TEXTS, "via": st.lists(VALUES, max_size=2)})


@pytest.fixture(scope="session")
def asked(model):
    return model.ask(tools=TOOLS)


def test_an_answer_cut_at_any_byte_comes_back_as_it_was_written(asked):
    parts = "Hm <.", "I will [1].", CALLS
    text = asked.model.family.write(*parts)
    assert asked.read_parsed(asked.chunks_of(asked.model.text.encode(text, False))) == parts
    for cut in range(len(text) + 1):
        assert asked.read_parsed([text[:cut], text[cut:]]) == parts


@settings(deadline=None, max_examples=15)
@given(WORDS, WORDS | st.just(""), st.lists(BOOKINGS, max_size=2))
def test_any_answer_does(asked, thought, content, bookings):
    parts = thought, content, [("book", arguments) for arguments in bookings]
    text = asked.model.family.write(*parts)
    assert asked.read_parsed([text]) == asked.read_parsed([*text, ""]) == parts


def test_an_answer_that_max_tokens_cuts_has_a_start_of_each_part(asked):
    tokens = asked.model.text.encode(asked.model.family.write("Hm.", "So.", CALLS), False)
    whole = asked.read(asked.chunks_of(tokens))[2]
    for length in range(len(tokens)):
        chunks = asked.chunks_of(tokens[:length])
        reasoning, content, calls = asked.read(["".join(chunks)], cut=True)
        assert "Hm.".startswith(reasoning) and content.startswith("So."[: len(content)])
        assert not any(marker in content for marker in asked.model.family.special.split())
        for (name, written), (whole_name, arguments) in zip(calls, whole, strict=False):
            assert name == whole_name and arguments.startswith(written)
            # The next request can send it back.
            assert CalledFunction(name=name, arguments=written).arguments.keys() <= TYPES.keys()


PIECES = ["book", "call:book", "functions.book:0", "function", "analysis", "final", "assistant"]
PIECES += [" to=functions.book", "thought\n", "```json", '{"a": 1}', "a:", *'{}[]",\n<1\\']


@settings(deadline=None, max_examples=30)
@given(st.data(), st.booleans())
def test_a_spoiled_answer_raises_nothing_and_shows_no_special_token(asked, data, cut):
    model = asked.model
    text = model.family.write("Hm.", "So.", [("book", {"text": "a", "via": [1]})])
    pieces = asked.chunks_of(model.text.encode(text, False))
    others = st.lists(st.sampled_from([*model.markers, "</think>", *PIECES]), max_size=3)
    for _ in range(3):
        start = data.draw(st.integers(0, len(pieces)))
        pieces[start : start + data.draw(st.integers(0, 12))] = data.draw(others)
    text = "".join(asked.chunks_of(model.text.encode("".join(pieces), False)))
    reasoning, content, _ = whole = asked.read([text], cut)
    assert asked.read([*text, ""], cut) == whole
    assert not any(marker in reasoning + content for marker in model.family.special.split())


HEADER = "<|channel|>commentary to=functions.book<|message|>"
KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>%s<|tool_call_argument_begin|>%s"
DAYS = [("book", '{"days": 3}')]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gpt-oss", "Plain text.", ("", "Plain text.", [])),
        ("gpt-oss", "<|channel|>final Hello<|return|>", ("", "Hello", [])),
        ("gpt-oss", '<|channel|>final <|constrain|>JSON<|message|>"a"', ("", '"a"', [])),
        ("gpt-oss", ' to=functions.book<|channel|>commentary json<|message|>{"days": 3}', DAYS),
        ("gpt-oss", '<|channel|>analysis to=book code<|message|>{"days": 3}<|call|>', DAYS),
        ("gpt-oss", '<|channel|>commentary to=functions.book {"days": 3}', DAYS),
        ("gpt-oss", HEADER, [("book", "{}")]),
        ("gpt-oss", "<|channel|>analysis to=python<|message|>1 + 1", ("1 + 1", "", [])),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis"
            "<|message|>B<|channel|>final<|message|>C<|message|>D",
            ("A\nB", "CD", []),
        ),
        ("gemma-4", "<|channel>thought<channel|>Yes<channel|>.", ("", "Yes.", [])),
        ("gemma-4", "<|channel>thought\nHm<|tool_call>call:book{days:3}", ("Hm", "", DAYS)),
        ("gemma-4", '<|tool_call>call:book{"days": 3,}<tool_call|>', DAYS),
        ("gemma-4", "<|tool_call>call:book{days:3<tool_call|>So.", ("", "So.", DAYS)),
        (
            "gemma-4",
            '<|tool_call>call:book{<|"|>a<|"|>:None, b:12:30, c:["\\n",[}],d}',
            [("book", '{"a": null, "b": "12:30", "c": ["\\n", []], "d": null}')],
        ),
        ("gemma-4", "<|tool_call>no call<tool_call|>", ("", "no call", [])),
        (
            "qwen3.5",
            "Hm\n<tool_call>\n<function=time>\n</function>",
            ("Hm\n", "", [("time", "{}")]),
        ),
        ("qwen3.5", "A <tool_call> tag.</think>B", ("A <tool_call> tag.", "B", [])),
        ("qwen3.5", '</think><tool_call>\n<function=book>\n{"days": 3}\n</function>', DAYS),
        ("kimi-k2", "<think>Hm" + KIMI % ("book", '{"days": 3}'), ("Hm", "", DAYS)),
        ("kimi-k2", KIMI % ("functions.time:0", "<|tool_call_end|>"), [("time", "{}")]),
        ("kimi-k2", KIMI % ("book:0", "{<|tool_call_end|>So."), ("", "So.", [("book", "{")])),
        (
            "kimi-k2",
            KIMI % ("book:0", '{"a": "<|tool_call_end|>"}'),
            [("book", '{"a": "<|tool_call_end|>"}')],
        ),
        ("deepseek-v3.1", deepseek("</think><|tool_calls_begin|>No."), ("", "No.", [])),
        ("mistral", '[TOOL_CALLS]book[CALL_ID]abcdef123[ARGS]{"days": 3}', DAYS),
    ],
)
def test_what_models_write_in_other_ways(model_of, name, text, expected):
    asked = model_of(name).ask(tools=TOOLS)
    expected = ("", "", expected) if isinstance(expected, list) else expected
    assert asked.read([text]) == asked.read([*text, ""]) == expected


def test_a_gemma_string_streams_before_it_ends(model_of):
    reader = model_of("gemma-4").ask(tools=TOOLS).plan.new_reader()
    [call] = reader.feed('<|tool_call>call:book{text:<|"|>Once upon', final=False).calls
    assert call["function"]["arguments"] == '{"text": "Once upon'


def test_kimis_ids_are_kept_unless_they_repeat(model_of):
    reader = model_of("kimi-k2").ask(tools=TOOLS).plan.new_reader()
    calls = reader.feed(KIMI % ("functions.time:7", "{}") * 2, final=True).calls
    assert calls[0]["id"] == "functions.time:7" != calls[1]["id"]


def test_kimi_gives_out_no_id_that_the_history_has_and_is_still_shown_its_own(model_of):
    model, messages, ids = model_of("kimi-k2"), [{"role": "user", "content": "Hi"}], []
    for _ in range(3):
        reader = model.ask(messages=messages, tools=TOOLS).plan.new_reader()
        [call] = reader.feed(KIMI % ("functions.time:0", "{}"), final=True).calls
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "noon"})
        ids.append(call["id"])
    assert len(set(ids)) == 3
    prompt = model.ask(messages=messages, tools=TOOLS).prompt
    assert all(prompt.count(f"functions.time:{number}") == 2 for number in range(3))


def test_harmony_goes_on_with_a_continued_message_and_calls_nothing_without_tools(model_of):
    model = model_of("gpt-oss")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Set"}]
    asked = model.ask(messages=messages, continue_final_message=True)
    assert asked.read([" to=5."]) == ("", " to=5.", [])
    assert model.ask().read([HEADER + "{}"]) == ("", "{}", [])


def test_the_parsers_must_agree_on_harmony(model_of):
    harmony, other = model_of("gpt-oss"), model_of("qwen3")
    for flags in ({"tool_call_parser": "hermes"}, {"reasoning_parser": "qwen3"}):
        with pytest.raises(StartupError, match="use openai and openai_gptoss"):
            Model(harmony.family, harmony.folder, **flags)
    with pytest.raises(StartupError, match=r"needs the token <\|start\|>"):
        Model(other.family, other.folder, reasoning_parser="openai_gptoss")
    unread = Model(harmony.family, harmony.folder, reasoning_parser="none").ask()
    assert unread.read([harmony.family.write("Hm.", "So.", [])]) == ("", "Hm.\nSo.", [])


@pytest.mark.parametrize(
    ("name", "end"), [("gpt-oss", "<|call|>"), ("gemma-4", "<|tool_response>")]
)
def test_the_openai_client_gets_the_parts_and_the_answer_stops_at_its_call(model_of, name, end):
    model = model_of(name)
    with scripted_server(model.folder, load_format="dummy") as server:
        server.will_say(model.family.write("Hm.", "So.", CALLS[:1]) + end + "Never said.")
        request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
        with server.openai.chat.completions.stream(**request) as stream:
            [choice] = stream.until_done().current_completion_snapshot.choices
    message, [call] = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.content, choice.finish_reason) == (
        "Hm.",
        "So.",
        "tool_calls",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == CALLS[0]
