"""Rewriting a conversation's messages in the forms that chat templates can render."""

import hashlib
import json
import re
from itertools import groupby, takewhile

from serve_app.text.tool_calls.interface import CallFormat, Json

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def thought_of(message: Json) -> str:
    thought = message.get("reasoning") or message.get("thinking")
    return thought if isinstance(thought, str) else ""


def with_results(messages: list[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message, and the tools' results that follow it."""
    groups: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if groups and message["role"] == "tool":
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def with_results_in_order(messages: list[Json]) -> list[Json]:
    """Most templates show no ids, so that only its place tells which call a result answers."""
    ordered = []
    for message, results in with_results(messages):
        places = {call["id"]: place for place, call in enumerate(message.get("tool_calls", ()))}
        if all(str(result.get("tool_call_id")) in places for result in results):
            results.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += [message, *results]
    return ordered


def with_one_system_message(messages: list[Json]) -> list[Json]:
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [system[0] | {"content": "\n\n".join(each["content"] for each in system)}, *others]


def with_user_first(messages: list[Json]) -> list[Json]:
    """An empty question opens a chat that the user didn't, as when the assistant greets."""
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    turns = messages[len(system) :]
    if turns and turns[0]["role"] == "user":
        return messages
    return [*system, {"role": "user", "content": ""}, *turns]


def with_system_in_first_question(messages: list[Json]) -> list[Json]:
    if all(message["role"] != "system" for message in messages):
        return messages
    system, question, *others = with_user_first(with_one_system_message(messages))
    texts = filter(None, [system["content"], question["content"]])
    return [question | {"content": "\n\n".join(texts)}, *others]


def with_system_in_last_question(messages: list[Json]) -> list[Json]:
    """Where Mistral 7B's template puts the system message, but only if nothing comes after."""
    first, *others = messages
    questions = [message for message in others if message["role"] == "user"]
    if first["role"] != "system" or not questions:
        return messages
    questions[-1]["content"] = f"{first['content']}\n\n{questions[-1]['content']}"
    return others


def with_one_message_a_turn(messages: list[Json]) -> list[Json]:
    """The user's messages in a row become one, and so do the assistant's."""
    joined = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        turn = list(group)
        if role in ("user", "assistant"):
            texts = [message["content"] for message in turn if message["content"]]
            calls = [call for message in turn for call in message.get("tool_calls", ())]
            whole = turn[-1] | {"content": "\n\n".join(texts)}
            turn = [whole | {"tool_calls": calls} if calls else whole]
        joined += turn
    return joined


def with_answers_after_results(messages: list[Json]) -> list[Json]:
    """An empty answer comes between a tool's result and a message of the user's."""
    answered: list[Json] = []
    for message in messages:
        if message["role"] == "user" and answered and answered[-1]["role"] == "tool":
            answered.append({"role": "assistant", "content": ""})
        answered.append(message)
    return answered


def with_one_call_each(messages: list[Json]) -> list[Json]:
    """Each of a message's calls gets a message of its own, which its result follows."""
    fitted = []
    for message, results in with_results(messages):
        if "tool_calls" not in message:
            fitted += [message, *results]
            continue
        calls = message["tool_calls"]
        places = {call["id"]: place for place, call in enumerate(calls) if call["id"]}
        turns = [[message | {"tool_calls": calls[:1]}]]
        turns += (
            [{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls[1:]
        )
        for number, result in enumerate(results):
            place = places.get(str(result.get("tool_call_id")), min(number, len(calls) - 1))
            turns[place].append(result)
        fitted += (each for turn in turns for each in turn)
    return fitted


def with_text_as_parts(messages: list[Json]) -> list[Json]:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message["content"], str)
        else message
        for message in messages
    ]


def with_calls_as_hermes(messages: list[Json]) -> list[Json]:
    """Calls and results as text. Results share a user turn, so that roles alternate."""
    plain: list[Json] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if after_result and role in ("tool", "user"):
            plain[-1]["content"].append(content)
        elif role == "tool":
            plain.append({"role": "user", "content": [content]})
        else:
            texts = [content] if content else []
            for call in message.pop("tool_calls", ()):
                texts.append(f"<tool_call>\n{_json(call['function'])}\n</tool_call>")
            plain.append(message | {"content": texts})
        after_result = role == "tool"
    return [message | {"content": "\n".join(message["content"])} for message in plain]


def with_calls_in_content(messages: list[Json], form: CallFormat) -> list[Json]:
    """Calls as the model wrote them, in a format whose arguments are JSON."""
    number, layout = 0, form.layout
    for message in messages:
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        if functions and (form.listed or layout is None):
            message["content"] += form.openers[0] + _json(functions)
        elif functions and layout:
            calls = []
            for function in functions:
                head = layout.head.format(name=function["name"], number=number)
                calls.append(head + _json(function["arguments"]) + layout.tail)
                number += 1
            message["content"] += form.openers[0] + layout.between.join(calls) + layout.end
    return messages


def with_arguments_as_text(messages: list[Json]) -> list[Json]:
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _json(call["function"]["arguments"])
    return messages


def with_short_ids(messages: list[Json]) -> list[Json]:
    """Mistral's templates take ids of nine letters and digits only."""
    for message in messages:
        if message["role"] == "tool":
            message["tool_call_id"] = _short_id(str(message.get("tool_call_id", "")))
        for call in message.get("tool_calls", ()):
            call["id"] = _short_id(call["id"])
    return messages


def _short_id(call_id: str) -> str:
    """A hash, so that a result still matches its call, and the next turn hits the prefix cache."""
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
