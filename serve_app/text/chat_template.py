"""Fitting a conversation to what the model's chat template can render.

Templates drop in silence what they don't know, so trial conversations show what this one does.
"""

from functools import cached_property

from contracts.errors import RequestError
from serve_app.api.unsupported import unsupported
from serve_app.images.marks import MARK, as_parts
from serve_app.text import history
from serve_app.text.conversation import Conversation
from serve_app.text.model_text import Text
from serve_app.text.tool_calls.formats.hermes import HERMES
from serve_app.text.tool_calls.interface import CallFormat, Json

_TRIAL_WORD = "trial_word"
_TRIAL_RESULT = "trial_result"
_TRIAL_USER = {"role": "user", "content": "Hello"}
_TRIAL_ARGUMENTS = {"city": "Oslo"}
_TRIAL_ID = "abcdef123"


class ChatTemplate:
    """Its methods render templates, so call them from a thread."""

    def __init__(self, text: Text) -> None:
        self._text, self._form = text, text.call_format

    def call_format(self, chat: Conversation) -> CallFormat:
        """The format that the prompt teaches. Once the chat is rendered, this renders nothing."""
        return HERMES if chat.tools and not self._teaches_own_format else self._form

    def render(self, chat: Conversation) -> str:
        form = self.call_format(chat)
        messages = [message.for_template() for message in chat.messages]
        tools = [form.fit_tool(tool.model_dump(exclude_none=True)) for tool in chat.tools]
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        if has_later_system and self._renders_system and not self._renders_later_system:
            messages = history.with_one_system_message(messages)
        messages = history.with_results_in_order(messages)
        if tools and not self._teaches_own_format:
            messages = history.with_calls_as_hermes(messages)
        else:
            messages = self._with_calls_fitted(form.fit_history(messages))
        if tools and not self.describes_tools and chat.tool_choice != "none":
            assert form.instructions
            messages = self._with_instructions(messages, form.instructions(tools))
        if any(message.image_urls for message in chat.messages) and self._renders_parts:
            messages = [_with_image_parts(message) for message in messages]
        continues = chat.continue_final_message
        options = self._variables(chat) | chat.chat_template_kwargs
        options["add_generation_prompt"] = chat.add_generation_prompt and not continues
        options["continue_final_message"] = continues
        options["tools"] = tools if tools and self.describes_tools else None
        return self._text.render_chat(messages, options)

    def _with_calls_fitted(self, messages: list[Json]) -> list[Json]:
        has_calls = any("tool_calls" in message for message in messages)
        if not (has_calls or any(message["role"] == "tool" for message in messages)):
            return messages
        if self._renders_calls:
            if self._needs_short_ids:
                messages = history.with_short_ids(messages)
            return history.with_arguments_as_text(messages) if self._wants_text else messages
        if self._takes_calls_in_content:
            return history.with_calls_in_content(messages, self._form)
        if has_calls or not self._renders_results:
            return history.with_calls_as_hermes(messages)
        return messages

    @cached_property
    def describes_tools(self) -> bool:
        return _TRIAL_WORD in self._trial([_TRIAL_USER], [_trial_tool(_TRIAL_WORD)])

    @property
    def _teaches_own_format(self) -> bool:
        """DeepSeek's templates leave that to the system message.

        The models distilled from R1 have its template, but not the tokens of its calls.
        """
        form = self._form
        if self.describes_tools:
            return True
        has_tokens = self._text.codec.token_to_id(form.openers[0]) is not None
        return form is not HERMES and form.instructions is not None and has_tokens

    @cached_property
    def _wants_text(self) -> bool:
        """For a call's arguments. Given an object, such a template fails or prints it as Python."""
        prompt = self._trial_call(_TRIAL_ID, as_text=False)
        if _TRIAL_WORD in prompt and str(_TRIAL_ARGUMENTS) not in prompt:
            return False
        return _TRIAL_WORD in self._trial_call(_TRIAL_ID, as_text=True)

    @cached_property
    def _renders_calls(self) -> bool:
        return _TRIAL_WORD in self._trial_call(_TRIAL_ID, self._wants_text)

    @cached_property
    def _renders_results(self) -> bool:
        return _TRIAL_RESULT in self._trial_call(_TRIAL_ID, self._wants_text)

    @property
    def _takes_calls_in_content(self) -> bool:
        """Granite's template shows results but drops earlier calls, and so does DeepSeek R1's."""
        form = self._form
        can_be_written = form.listed or (form.head is not None and not form.string_quote)
        return can_be_written and self._teaches_own_format and self._renders_results

    @cached_property
    def _needs_short_ids(self) -> bool:
        return not self._trial_call("call_abcdef1234567890", self._wants_text)

    @cached_property
    def _renders_system(self) -> bool:
        return _TRIAL_WORD in self._trial([{"role": "system", "content": _TRIAL_WORD}, _TRIAL_USER])

    @cached_property
    def _renders_parts(self) -> bool:
        """A template for text alone refuses a list of parts, or prints it as Python would."""
        parts = [{"type": "image"}, {"type": "text", "text": _TRIAL_WORD}]
        prompt = self._trial([{"role": "user", "content": parts}])
        return _TRIAL_WORD in prompt and str(parts) not in prompt

    @cached_property
    def _renders_later_system(self) -> bool:
        system = {"role": "system", "content": _TRIAL_WORD}
        reply = {"role": "assistant", "content": "Hi"}
        prompt = self._trial([system, _TRIAL_USER, reply, system, _TRIAL_USER])
        return prompt.count(_TRIAL_WORD) > 1

    def _variables(self, chat: Conversation) -> Json:
        variables: Json = {}
        if effort := chat.reasoning_effort:
            # Most templates have only a switch, under one of these two names.
            thinks = effort != "none"
            level = self._form.efforts.get(effort, effort)
            variables = {"reasoning_effort": level, "enable_thinking": thinks, "thinking": thinks}
        for name, value in (("documents", chat.documents), ("verbosity", chat.verbosity)):
            if value and name in self._text.template_text:
                variables[name] = value
            elif value and value != "medium":  # the default verbosity
                raise unsupported(name, "This model's chat template has no place for it")
        return variables

    def _with_instructions(self, messages: list[Json], instructions: str) -> list[Json]:
        first, rest = messages[0], messages[1:]
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self._renders_system:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]

    def _trial_call(self, call_id: str, as_text: bool) -> str:
        function = {"name": _TRIAL_WORD, "arguments": _TRIAL_ARGUMENTS}
        call = {"id": call_id, "type": "function", "function": function}
        messages: list[Json] = [
            _TRIAL_USER,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "name": "other", "content": _TRIAL_RESULT},
        ]
        messages = self._form.fit_history(messages)
        if as_text:
            messages = history.with_arguments_as_text(messages)
        return self._trial(messages, [_trial_tool("other")])

    def _trial(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        """What the template makes of these, which is nothing if it rejects them."""
        try:
            return self._text.render_chat(messages, {"tools": tools, "add_generation_prompt": True})
        except RequestError:
            return ""


def _with_image_parts(message: Json) -> Json:
    """Few templates take parts in others' turns than the user's. There a mark stays as text."""
    if message["role"] == "user" and MARK.search(message["content"]):
        return message | {"content": as_parts(message["content"])}
    return message


def _trial_tool(name: str) -> Json:
    city = {"type": "string", "description": "A city."}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": function}
