"""For each family: a short template with the habits of its published one, and how it answers."""

import asyncio
import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from contracts.settings import parse_settings
from execution.sampling.matchers import Grammars
from serve_app.api.openai.bodies import ChatBody, validated
from serve_app.text.answers.planner import AnswerPlanner
from serve_app.text.detokenizer import Detokenizer
from serve_app.text.model_text import Text
from tests.support import models


class Family(NamedTuple):
    template: str
    write: Callable  # an answer, from its thought, its content and its calls
    special: str = ""  # markers that are special tokens
    added: str = ""  # those that are single tokens, but not special


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def thinking(thought, opener="<think>"):
    return f"{opener}{thought}</think>" if thought else ""


def deepseek(text):
    """With the fullwidth bars and the blanks of its markers."""
    text = text.replace("<|", "<\uff5c").replace("|>", "\uff5c>")
    for marker in ("calls_begin", "calls_end", "call_begin", "call_end", "sep"):
        text = text.replace(f"tool_{marker}", f"tool_{marker}".replace("_", "\u2581"))
    return text


def write_hermes(thought, content, calls):
    written = (dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return (
        thinking(thought) + content + "\n".join(f"<tool_call>\n{c}\n</tool_call>" for c in written)
    )


def write_qwen(thought, content, calls):
    text = f"{thought}</think>\n\n{content}"
    for number, (name, arguments) in enumerate(calls):
        text += ("\n" if number else "") + f"<tool_call>\n<function={name}>\n"
        for key, value in arguments.items():
            text += f"<parameter={key}>\n{value if isinstance(value, str) else dumps(value)}\n"
            text += "</parameter>\n"
        text += "</function>\n</tool_call>"
    return text


def write_glm(thought, content, calls):
    text = f"{thought}</think>{content}"
    for name, arguments in calls:
        text += f"<tool_call>{name}"
        for key, value in arguments.items():
            value = value if isinstance(value, str) else dumps(value)
            text += f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
        text += "</tool_call>"
    return text


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def write_gemma(thought, content, calls):
    text = f"<|channel>thought\n{thought}<channel|>{content}"
    return text + "".join(f"<|tool_call>call:{n}{gemma_value(a)}<tool_call|>" for n, a in calls)


def write_harmony(thought, content, calls):
    messages = [f"analysis<|message|>{thought}"] if thought else []
    if content or not calls:
        messages.append(f"{'commentary' if calls else 'final'}<|message|>{content}")
    for name, arguments in calls:
        header = f"commentary to=functions.{name} <|constrain|>json"
        messages.append(f"{header}<|message|>{dumps(arguments)}")
    return "<|end|><|start|>assistant".join(f"<|channel|>{message}" for message in messages)


def write_r1(thought, content, calls):
    call = deepseek("<|tool_call_begin|>function<|tool_sep|>%s\n```json\n%s\n```<|tool_call_end|>")
    section = deepseek("<|tool_calls_begin|>%s<|tool_calls_end|>")
    written = "\n".join(call % (name, dumps(arguments)) for name, arguments in calls)
    return f"{thought}</think>{content}" + (written and section % written)


def write_v31(thought, content, calls):
    call = deepseek("<|tool_call_begin|>%s<|tool_sep|>%s<|tool_call_end|>")
    section = deepseek("<|tool_calls_begin|>%s<|tool_calls_end|>")
    written = "".join(call % (name, dumps(arguments)) for name, arguments in calls)
    return f"{thought}</think>{content}" + (written and section % written)


def write_kimi(thought, content, calls):
    call = "<|tool_call_begin|>functions.%s:%d<|tool_call_argument_begin|>%s<|tool_call_end|>"
    section = "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"
    written = "".join(call % (name, n, dumps(values)) for n, (name, values) in enumerate(calls))
    return thinking(thought) + content + (written and section % written)


def write_mistral(thought, content, calls):
    text = f"[THINK]{thought}[/THINK]{content}" if thought else content
    return text + "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(values)}" for name, values in calls)


def template(call, ending="", tools="{{ tools | tojson if tools }}", content="{{ m.content }}"):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        tools + "{% for m in messages %}[{{ m.role }}]" + content + calls + "{% endfor %}" + ending
    )


EACH_ARGUMENT = "{%% for k, v in f.arguments.items() %%}%s{%% endfor %%}"
DEEPSEEK_MARKERS = deepseek(
    "<|tool_calls_begin|> <|tool_calls_end|> <|tool_call_begin|> <|tool_call_end|> <|tool_sep|>"
)
HARMONY_TEMPLATE = """\
Reasoning: {{ reasoning_effort | default("medium") }}
{%- for tool in tools or [] %}{{ " // " + tool.function.description + tool.function.name }}
    {%- for spec in tool.function.get("parameters", {}).get("properties", {}).values() %}
        {{- " default: " + spec.default if spec.enum and spec.default is defined }}
    {%- endfor %}
{%- endfor %}
{%- set last = namespace(name=none) %}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {{- raise_exception("Not both.") if m.content and m.thinking }}
        {%- if m.content or m.thinking %}
            {{- "<|start|>assistant<|channel|>analysis<|message|>" + (m.content or m.thinking) }}
            {{- "<|end|>" }}
        {%- endif %}
        {%- set last.name = m.tool_calls[0].function.name %}
        {{- "<|start|>assistant to=functions." + last.name + "<|channel|>commentary json" }}
        {{- "<|message|>" + m.tool_calls[0].function.arguments | tojson + "<|call|>" }}
    {%- elif m.role == "tool" %}
        {{- "<|start|>functions." + last.name + "<|message|>" + m.content + "<|end|>" }}
    {%- elif m.role == "assistant" %}
        {{- "<|start|>assistant<|channel|>final<|message|>" + m.content + "<|end|>" }}
    {%- elif m.role == "user" or loop.first %}
        {{- "<|start|>" + m.role + "<|message|>" + m.content + "<|end|>" }}
    {%- endif %}
{%- endfor %}
{{- "<|start|>assistant" if add_generation_prompt }}"""

FAMILIES = {
    "qwen3": Family(
        template("<tool_call>{{ f | tojson }}</tool_call>"),
        write_hermes,
        added="<tool_call> </tool_call>",
    ),
    "qwen3.5": Family(
        template(
            "<function={{ f.name }}>" + EACH_ARGUMENT % "<parameter={{ k }}>{{ v }}",
            ending="{{ '<think>\\n' }}",
            content="{{ raise_exception('Too late.') if m.role == 'system' and not loop.first }}"
            "{{ m.reasoning_content }}{{ m.content }}",
        ),
        write_qwen,
        added="<tool_call> </tool_call>",
    ),
    "glm-4.7": Family(
        template("<tool_call>{{ f.name }}" + EACH_ARGUMENT % "<arg_key>{{ k }} {{ v }}", "<think>"),
        write_glm,
        added="<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gemma-4": Family(
        template(
            "<|tool_call>call:{{ f.name }}" + EACH_ARGUMENT % " {{ k }}:{{ v }}",
            ending="{{ '<|channel>thought\\n<channel|>' if enable_thinking is false }}",
            content="{{ '<|channel>' + m.reasoning + '<channel|>' if m.reasoning }}{{ m.content }}",
        ),
        write_gemma,
        special='<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <turn|>',
    ),
    "gpt-oss": Family(
        HARMONY_TEMPLATE,
        write_harmony,
        special="<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
    ),
    # It shows calls only if the content is null, and adds their arguments to its own text.
    "deepseek-r1": Family(
        template(
            deepseek(
                "{{ '<|tool_sep|>' + f.name + '```json' + f.arguments if m.content is none }}"
            ),
            ending="<think>",
            tools="",
        ),
        write_r1,
        added=DEEPSEEK_MARKERS,
    ),
    "deepseek-v3.1": Family(
        template(deepseek("{{ f.name + '<|tool_sep|>' + f.arguments }}"), "<think>", tools=""),
        write_v31,
        added=DEEPSEEK_MARKERS,
    ),
    "kimi-k2": Family(
        template(
            "<|tool_calls_section_begin|>{{ c.id }} {{ f.arguments | tojson }}",
            content="{{ 'Return of ' + m.tool_call_id + ' ' if m.tool_call_id }}{{ m.content }}",
        ),
        write_kimi,
        added="<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "mistral": Family(
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "{# [THINK] #}"),
        write_mistral,
        special="[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]",
    ),
}


def write_files(family, tiny, folder):
    """All of a model but its weights."""
    tokenizer = models.byte_tokenizer()
    tokenizer.add_special_tokens(family.special.split())
    tokenizer.add_tokens(family.added.split())
    shutil.copy(tiny / "tokenizer_config.json", folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(family.template)
    config = json.loads((tiny / "config.json").read_text())
    config["vocab_size"] = tokenizer.get_vocab_size()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Model:
    def __init__(self, family, folder, **settings):
        self.family, self.folder = family, folder
        self.markers = [*family.special.split(), *family.added.split()]
        settings = parse_settings({"model": str(folder)} | settings)
        self.text = Text(settings)
        self.planner = AnswerPlanner(self.text, settings)
        self.grammars = Grammars()
        self.grammars.learn(self.text.vocabulary)

    def ask(self, **fields):
        body = validated(ChatBody, {"messages": [{"role": "user", "content": "Hi"}]} | fields)
        prompt = self.planner.template.render(body)
        return Asked(self, prompt, asyncio.run(self.planner.for_chat(body, prompt)))


class Asked:
    def __init__(self, model, prompt, plan):
        self.model, self.prompt, self.plan = model, prompt, plan

    def chunks_of(self, tokens):
        """As a server gives them to the reader, less the special tokens that it doesn't need."""
        text = self.model.text
        hidden = text.special_tokens - set(map(text.codec.token_to_id, self.plan.markers))
        detokenizer = Detokenizer(text.codec, hidden=hidden)
        return [*map(detokenizer.feed, tokens), detokenizer.flush()]

    def read(self, chunks, cut=False):
        """The reasoning, the content, and each call's name and arguments."""
        reader, reasoning, content, calls = self.plan.new_reader(), "", "", []
        for number, chunk in enumerate(chunks, 1):
            delta = reader.feed(chunk, number == len(chunks), cut and number == len(chunks))
            reasoning, content = reasoning + delta.reasoning, content + delta.content
            for call in delta.calls:
                assert ("id" in call) == (call["index"] == len(calls))
                if "id" in call:
                    calls.append([call["function"]["name"], ""])
                calls[call["index"]][1] += call["function"]["arguments"]
        assert reader.calls == len(calls)
        return reasoning, content, [tuple(call) for call in calls]

    def read_parsed(self, chunks):
        reasoning, content, calls = self.read(chunks)
        return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]

    def follow(self):
        """As a worker does: the follower, and a function for the tokens that may come next."""
        grammars, size = self.model.grammars, self.model.text.vocabulary.size
        follower = grammars.follow(self.plan.grammar)

        def allowed():
            bits = np.unpackbits(grammars.masks([follower], size).view(np.uint8), bitorder="little")
            assert not follower.has_failed
            return np.flatnonzero(bits[:size]).tolist()

        return follower, allowed

    def allows(self, answer):
        follower, allowed = self.follow()
        for token in [*self.model.text.encode(answer, False), models.END]:
            if token not in allowed():
                return False
            follower.take(token)
        return True


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | more}
