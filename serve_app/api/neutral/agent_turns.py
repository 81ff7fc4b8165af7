"""Fitting the order of an agent's turns to the chat template.

Agents send system messages in mid-conversation, and several turns of the user's in a row. Some
templates refuse these, some drop them, and some move system messages to the top. Moved there, each
new one would change the start of the prompt, and the prefix cache would never hit. With such a
template, the message's text joins the turn next to it.
"""

from collections.abc import Callable
from functools import cached_property

from contracts.errors import RequestError
from serve_app.api.fields import Json
from serve_app.text.conversation import Conversation, Message

_SYSTEM_ROLES = ("system", "developer")
_TRIAL_CALL = {"id": "abcdef123", "function": {"name": "look", "arguments": {}}}
_NO_PARAMETERS = {"type": "object", "properties": {}}
_TRIAL_TOOL = {"name": "look", "description": "Looks.", "parameters": _NO_PARAMETERS}


class AgentTurns:
    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self._render = render

    def fitted(self, chat: Conversation) -> Conversation:
        """It may render a template, so call it from a thread."""
        messages = chat.messages
        has_later_system = any(message.role in _SYSTEM_ROLES for message in messages[1:])
        if has_later_system and not self._keeps_later_system:
            messages = _with_system_joined(messages)
        if roles := self._roles_that_no_user_may_follow:
            messages = _with_users_joined(messages, roles)
        return chat.model_copy(update={"messages": messages})

    @cached_property
    def _keeps_later_system(self) -> bool:
        roles = ("system", "system", "user", "assistant", "system", "user")
        return self._keeps([{"role": role} for role in roles])

    @cached_property
    def _roles_that_no_user_may_follow(self) -> list[str]:
        user: Json = {"role": "user"}
        call: Json = {"role": "assistant", "tool_calls": [_TRIAL_CALL]}
        result: Json = {"role": "tool", "tool_call_id": _TRIAL_CALL["id"], "name": "look"}
        return [
            turns[-1]["role"]
            for turns in ([user], [user, call, result])
            if self._keeps(turns) and not self._keeps([*turns, user])
        ]

    def _keeps(self, turns: list[Json]) -> bool:
        """Whether the template shows these in order. Beside a call, it need not show any text."""
        texts = ["" if "tool_calls" in turn else f"trial_{n}" for n, turn in enumerate(turns)]
        messages = [turn | {"content": text} for turn, text in zip(turns, texts, strict=True)]
        tools = [] if all(texts) else [{"function": _TRIAL_TOOL}]
        try:
            rendered = self._render(
                Conversation.model_validate({"messages": messages, "tools": tools})
            )
        except RequestError:
            return False
        places = [rendered.find(text) for text in texts if text]
        return min(places) >= 0 and places == sorted(places)


def _with_system_joined(messages: list[Message]) -> list[Message]:
    """A later system message joins the turn before it, or after an answer, the user's next one."""
    turns = [[messages[0]]]
    awaits_user = False
    for message in messages[1:]:
        is_system = message.role in _SYSTEM_ROLES
        if is_system and turns[-1][0].role == "assistant":
            turns.append([message.model_copy(update={"role": "user"})])
        elif is_system or (awaits_user and message.role == "user"):
            turns[-1].append(message)
        else:
            turns.append([message])
        awaits_user = is_system and turns[-1][0].role == "user"
    return list(map(_as_one, turns))


def _with_users_joined(messages: list[Message], roles: list[str]) -> list[Message]:
    """A user's message joins the turn before it, if that has one of these roles."""
    turns = [[messages[0]]]
    for message in messages[1:]:
        if message.role == "user" and turns[-1][0].role in roles:
            turns[-1].append(message)
        else:
            turns.append([message])
    return list(map(_as_one, turns))


def _as_one(messages: list[Message]) -> Message:
    content = "\n\n".join(message.content for message in messages)
    urls = {mark: url for message in messages for mark, url in message.image_urls.items()}
    return messages[0].model_copy(update={"content": content, "image_urls": urls})
