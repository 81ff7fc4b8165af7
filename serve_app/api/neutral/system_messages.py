"""Keeping an agent's later system messages where they are, whatever the template does with them.

Some templates refuse them, some drop them, and some move them to the top. Moved there, each new
one would change the start of the prompt, and the prefix cache would never hit.
"""

from collections.abc import Callable
from functools import cached_property

from contracts.errors import RequestError
from serve_app.text.conversation import Conversation, Message

_SYSTEM_ROLES = ("system", "developer")


class SystemMessages:
    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self._render = render

    def in_place(self, chat: Conversation) -> Conversation:
        """It may render a template, so call it from a thread."""
        has_later = any(message.role in _SYSTEM_ROLES for message in chat.messages[1:])
        if not has_later or self._template_keeps_them:
            return chat
        return chat.model_copy(update={"messages": _with_system_joined(chat.messages)})

    @cached_property
    def _template_keeps_them(self) -> bool:
        roles = ("system", "system", "user", "assistant", "system", "user")
        messages = [
            Message.model_validate({"role": role, "content": f"trial_{number}"})
            for number, role in enumerate(roles)
        ]
        try:
            rendered = self._render(Conversation(messages=messages))
        except RequestError:
            return False
        places = [rendered.find(message.content) for message in messages]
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


def _as_one(messages: list[Message]) -> Message:
    content = "\n\n".join(message.content for message in messages)
    urls = {mark: url for message in messages for mark, url in message.image_urls.items()}
    return messages[0].model_copy(update={"content": content, "image_urls": urls})
