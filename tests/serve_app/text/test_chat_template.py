"""Nothing in a conversation is lost on its way through a template that doesn't know of it."""

import json
from typing import get_args

import pytest

from contracts.errors import RequestError
from contracts.settings import parse_settings
from serve_app.api.openai.bodies import ChatBody, validated
from serve_app.text.answers.thought_budgets import thought_budget
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.conversation import ReasoningEffort
from serve_app.text.model_text import Text

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
WITH_CALLS = "{{ tools | tojson }}" + PLAIN.replace(
    "{% endfor %}",
    "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.id }}{% endfor %}{% endfor %}",
)
# Like Mistral's, it takes ids of nine characters only.
SHORT_IDS = (
    "{% macro checked(id) %}{% if id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "<{{ id }}>{% endmacro %}{{ tools | tojson }}{% for m in messages %}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ checked(c.id) }}{% endfor %}"
    "{% if m.role == 'tool' %}{{ checked(m.tool_call_id) }}{% endif %}{% endfor %}"
)
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Météo"}}
HELLO = {"role": "user", "content": "Hello"}


def history(*ids):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": call_id, "function": function} for call_id in ids]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "rain"} for call_id in ids]
    return [HELLO, {"role": "assistant", "tool_calls": calls}, *results]


def body(**fields):
    return validated(ChatBody, {"messages": [HELLO]} | fields)


@pytest.fixture
def text_with(tiny):
    def text_with(template):
        template += "{{ messages[:0] | join }}"  # Start-up refuses one that never uses them.
        return Text(parse_settings({"model": str(tiny), "chat_template": template}))

    return text_with


@pytest.fixture
def render(text_with):
    def render(template, **fields):
        return ChatTemplate(text_with(template)).render(body(**fields))

    return render


@pytest.mark.parametrize(("template", "role"), [(PLAIN, "system"), (ALTERNATING, "user")])
def test_a_template_without_tools_gets_them_in_the_form_of_hermes(render, template, role):
    prompt = render(template, messages=[*history("a", "b"), HELLO], tools=[WEATHER])
    assert prompt.startswith(f"[{role}]# Tools")
    assert f"<tools>\n{json.dumps(WEATHER, ensure_ascii=False)}\n</tools>" in prompt
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    result = "<tool_response>\nrain\n</tool_response>"
    assert prompt.endswith(f"Hello[assistant]{call}\n{call}[user]{result}\n{result}\nHello")


def test_tools_join_the_system_message_unless_none_may_be_called(render):
    fields = {"messages": [{"role": "developer", "content": "Be kind."}, HELLO], "tools": [WEATHER]}
    assert render(PLAIN, **fields).startswith("[system]Be kind.\n\n# Tools")
    assert render(PLAIN, tool_choice="none", **fields) == "[system]Be kind.[user]Hello"


def test_a_template_that_teaches_granites_calls_and_drops_them_gets_them_as_text(render):
    template = "Use <|tool_call|>: {{ tools | tojson }}" + PLAIN
    prompt = render(template, messages=history("a", "b"), tools=[WEATHER])
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert prompt.endswith(f"[assistant]<|tool_call|>[{call}, {call}][tool]rain[tool]rain")


def test_a_template_with_tagged_arguments_gets_them_one_by_one(render):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "<function={{ c.function.name }}>{% for key, value in c.function.arguments | items %}"
        "<parameter={{ key }}>{{ value }}{% endfor %}{% endfor %}{% endfor %}"
    )
    prompt = render(template, messages=history("a"), tools=[WEATHER])
    assert prompt.endswith("Hello<function=weather><parameter=city>Oslorain")


def test_arguments_that_are_too_deep_to_print_stay_text(render):
    messages, deep = history("a"), '{"a":' * 1000 + "1" + "}" * 1000
    messages[1]["tool_calls"][0]["function"]["arguments"] = deep
    prompt = render("{% for m in messages %}{{ m.content }}{% endfor %}", messages=messages)
    assert deep.replace('"', '\\"') in prompt


def test_any_id_suits_a_template_that_wants_short_ones(render):
    messages = history("call_abc123XYZ456", "call_abc123XYZ457", "Ab3dE6gH9")
    prompt = render(SHORT_IDS, messages=messages, tools=[WEATHER])
    ids = [part[:9] for part in prompt.split("<")[1:]]
    assert ids[:3] == ids[3:] and len(set(ids)) == 3 and ids[2] == "Ab3dE6gH9"
    assert all(map(str.isalnum, ids))
    lenient = SHORT_IDS.replace("!= 9", "== 0")
    assert "<call_abc123XYZ456>" in render(lenient, messages=messages, tools=[WEATHER])


def test_a_template_that_takes_one_call_at_a_time_gets_each_with_its_result(render):
    template = (
        "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('Only one.') }}"
        "{% endfor %}" + WITH_CALLS
    )
    messages = history("a", "b")
    messages[2]["content"] = "snow"
    prompt = render(template, messages=messages, tools=[WEATHER])
    assert prompt.endswith("Hello[assistant]weather a[tool]snow[assistant]weather b[tool]rain")
    together = render(WITH_CALLS, messages=messages, tools=[WEATHER])
    assert together.endswith("Hello[assistant]weather aweather b[tool]snow[tool]rain")


def test_messages_in_a_row_are_one_turn_only_if_roles_must_alternate(render):
    roles = ["user", "user", "assistant", "assistant", "user"]
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
    assert render(ALTERNATING, messages=messages) == "[user]0\n\n1[assistant]2\n\n3[user]4"
    assert render(PLAIN, messages=messages) == "[user]0[user]1[assistant]2[assistant]3[user]4"


GREETING = {"role": "assistant", "content": "Welcome"}
SYSTEM = {"role": "system", "content": "Be kind."}


def test_an_empty_question_comes_before_a_greeting_only_if_the_template_needs_one(render):
    """Like Gemma 3's, the second template takes a system message before the turns."""
    chat, shown = [GREETING, HELLO], "[assistant]Welcome[user]Hello"
    turns = "messages if m.role != 'system'"
    with_system = ALTERNATING.replace("messages", turns, 1)
    assert render(ALTERNATING, messages=chat) == f"[user]{shown}"
    assert render(with_system, messages=[SYSTEM, *chat]) == f"[system]Be kind.[user]{shown}"
    assert render(PLAIN, messages=chat) == shown


@pytest.mark.parametrize(
    "template",
    [ALTERNATING, PLAIN.replace("messages", "messages if m.role != 'system'")],
    ids=["refuses", "drops"],
)
def test_a_template_without_system_messages_gets_them_in_the_first_question(render, template):
    assert render(template, messages=[SYSTEM, HELLO]) == "[user]Be kind.\n\nHello"
    later = {"role": "developer", "content": "Be brief."}
    prompt = render(template, messages=[SYSTEM, GREETING, later, HELLO])
    assert prompt == "[user]Be kind.\n\nBe brief.[assistant]Welcome[user]Hello"
    prompt = render(template, messages=[GREETING, HELLO], tools=[WEATHER])
    assert prompt.startswith("[user]# Tools") and prompt.endswith("[assistant]Welcome[user]Hello")


def test_the_user_can_follow_a_result_though_the_template_wants_an_answer_first(render):
    """As in Mistral's, the turns with calls and results don't count."""
    turns = "messages | rejectattr('tool_calls') | rejectattr('role', 'eq', 'tool')"
    template = ALTERNATING.removesuffix(PLAIN).replace("messages", turns) + WITH_CALLS
    fields = {"messages": [*history("a"), HELLO], "tools": [WEATHER]}
    assert render(template, **fields).endswith("weather a[tool]rain[assistant][user]Hello")
    assert render(WITH_CALLS, **fields).endswith("weather a[tool]rain[user]Hello")


def test_a_system_message_that_is_shown_only_in_the_users_turn_at_the_end_is_kept(render):
    """As in Mistral 7B's, which would drop it as soon as a tool has been called."""
    system = "{{ messages[0].content + '\n\n' if loop.last and m.role == 'user' }}"
    template = WITH_CALLS.replace("in messages", "in messages if m.role != 'system'")
    template = template.replace("{{ m.content }}", system + "{{ m.content }}")
    messages = [{"role": "system", "content": "Be kind."}, *history("a")]
    asking = render(template, messages=messages[:2], tools=[WEATHER])
    assert asking.endswith("[user]Be kind.\n\nHello")
    prompt = render(template, messages=messages, tools=[WEATHER])
    assert prompt == asking + "[assistant]weather a[tool]rain"


def test_a_template_that_shows_only_parts_gets_all_text_as_parts(render):
    """As Idefics3's, which would show none of it."""
    template = PLAIN.replace(
        "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be kind."}, *history("a")]
    assert render(template, messages=messages, tools=[WEATHER]) == render(
        PLAIN, messages=messages, tools=[WEATHER]
    )


def test_the_older_functions_are_tools(render):
    called = {"role": "assistant", "function_call": {"name": "weather", "arguments": "{}"}}
    messages = [HELLO, called, {"role": "function", "name": "weather", "content": "rain"}]
    prompt = render(PLAIN, messages=messages, functions=[WEATHER["function"]])
    assert "Météo" in prompt and "</tool_call>[user]<tool_response>\nrain" in prompt


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
def test_an_earlier_thought_has_both_of_its_names(render, sent):
    template = "{{ messages[0].reasoning }} {{ messages[0].reasoning_content }}"
    assert render(template, messages=[{"role": "assistant", sent: "Hm."}]) == "Hm. Hm."


def test_effort_reaches_the_template_as_a_level_and_as_a_switch(render):
    template = "{{ reasoning_effort }} {{ enable_thinking }}"
    assert render(template, reasoning_effort="high") == "high True"
    assert render(template, reasoning_effort="none") == "none False"
    kwargs = {"enable_thinking": False}
    assert render(template, reasoning_effort="low", chat_template_kwargs=kwargs) == "low False"


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ("low medium xhigh", "low low low medium xhigh xhigh xhigh"),  # Qwen3.8's
        ("none high", "none high high high high high high"),
    ],
)
def test_a_template_that_refuses_a_level_of_effort_gets_its_nearest(text_with, levels, expected):
    check = f"raise_exception('No.') if reasoning_effort not in {levels.split()}"
    template = ChatTemplate(text_with(f"{{{{ {check} else reasoning_effort }}}}"))
    efforts = get_args(ReasoningEffort)
    assert [template.render(body(reasoning_effort=each)) for each in efforts] == expected.split()


def test_effort_limits_the_thought_if_the_template_has_no_levels(text_with):
    def tokens(template, **fields):
        budget = thought_budget(body(**fields), text_with(template), already_open=False)
        return budget and budget.tokens

    assert tokens(PLAIN, reasoning_effort="low") == 1024
    assert tokens(PLAIN, reasoning_effort="low", thinking_token_budget=5) == 5
    assert tokens(PLAIN, reasoning_effort="high") is None
    assert tokens("{{ reasoning_effort }}", reasoning_effort="low") is None


@pytest.mark.parametrize(("name", "value"), [("verbosity", "low"), ("documents", [{"text": "a"}])])
def test_a_field_for_the_template_reaches_it_or_is_refused(render, name, value):
    assert render(f"{{{{ {name} }}}}", **{name: value}) == str(value)
    with pytest.raises(RequestError, match=name):
        render(PLAIN, **{name: value})


# Like Gemma 4's and gpt-oss's, it shows a tool's properties and nothing of its definitions.
ONLY_PROPERTIES = (
    "{% for t in tools or [] %}{{ t.function.name }}="
    "{{ t.function.parameters.properties | tojson }}{% endfor %}"
)
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}}


def tool_with(properties, **definitions):
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (ref("Place"), PLACE),
        (ref("Place") | {"description": "Where"}, PLACE | {"description": "Where"}),
        ({"type": "array", "items": ref("Alias")}, {"type": "array", "items": PLACE}),
        ({"$ref": "#/properties/start"}, PLACE),  # as zod writes a repeated type
        (ref("Tree"), {"type": "object", "properties": {"left": {"type": "object"}}}),
        (ref("Absent"), ref("Absent")),
        ({"properties": {"$ref": ref("Place")}}, {"properties": {"$ref": PLACE}}),
    ],
)
def test_references_are_written_out_if_the_template_drops_definitions(render, written, shown):
    tree = {"type": "object", "properties": {"left": ref("Tree")}}
    tool = tool_with({"start": PLACE, "end": written}, Place=PLACE, Alias=ref("Place"), Tree=tree)
    prompt = render(ONLY_PROPERTIES, tools=[tool])
    assert json.loads(prompt.removeprefix("f=")) == {"start": PLACE, "end": shown}


def test_a_template_that_shows_definitions_gets_the_schema_as_it_is(render):
    tool = tool_with({"end": ref("Place")}, Place=PLACE)
    assert render(WITH_CALLS, tools=[tool]).startswith(json.dumps([tool]))


@pytest.mark.parametrize(
    "definitions",
    [
        {f"D{n}": {"anyOf": [ref(f"D{n + 1}")] * 2} for n in range(30)},
        {f"D{n}": ref(f"D{n + 1}") for n in range(5000)},
        {"D0": {"anyOf": [ref("D1")] * 1000}, "D1": {"description": "x" * 100_000}},
    ],
    ids=["doubling", "deep", "long"],
)
def test_references_that_would_be_huge_are_refused(render, definitions):
    with pytest.raises(RequestError, match="too large or too deep") as refusal:
        render(ONLY_PROPERTIES, tools=[tool_with({"end": ref("D0")}, **definitions)])
    assert refusal.value.param == "tools"
