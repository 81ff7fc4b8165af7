"""What a chat template can render.

Templates refuse what they don't know, or drop it in silence, so trial conversations show that.
"""

from functools import cached_property
from typing import get_args

from contracts.errors import RequestError
from serve_app.text import history
from serve_app.text.conversation import ReasoningEffort
from serve_app.text.model_text import Text
from serve_app.text.tool_calls.interface import Json

EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)  # from the least to the most

_WORD = "trial_word"
_RESULT = "trial_result"
_SYSTEM = {"role": "system", "content": _WORD}
_USER = {"role": "user", "content": "Hello"}
_REPLY = {"role": "assistant", "content": "Hi"}
_ARGUMENTS = {"city": "Oslo"}
_ID, _SECOND_ID = "abcdef123", "abcdef456"


class TemplateTrials:
    """Each property renders the template the first time that it is read, so do that in a thread."""

    def __init__(self, text: Text) -> None:
        self._text = text

    @cached_property
    def renders_parts(self) -> bool:
        """A template for text alone refuses a list of parts, or prints it as Python would."""
        parts = [{"type": "image"}, {"type": "text", "text": _WORD}]
        prompt = self._rendered([{"role": "user", "content": parts}])
        return _WORD in prompt and str(parts) not in prompt

    @cached_property
    def needs_parts(self) -> bool:
        """Idefics3's template shows nothing of a message whose content is text."""
        prompt = self._rendered([{"role": "user", "content": _WORD}])
        return _WORD not in prompt and self.renders_parts

    @cached_property
    def renders_system(self) -> bool:
        return _WORD in self._trial([_SYSTEM, _USER])

    @cached_property
    def loses_system(self) -> bool:
        return self._renders_question and not self.renders_system

    @cached_property
    def loses_later_system(self) -> bool:
        prompt = self._trial([_SYSTEM, _USER, _REPLY, _SYSTEM, _USER])
        return self.renders_system and prompt.count(_WORD) < 2

    @cached_property
    def loses_system_unless_user_is_last(self) -> bool:
        prompt = self._trial([_SYSTEM, _USER, _REPLY])
        return self.renders_system and bool(prompt) and _WORD not in prompt

    @cached_property
    def needs_alternating_roles(self) -> bool:
        return self._renders_question and not self._trial([_USER, _USER])

    @cached_property
    def needs_user_first(self) -> bool:
        return self._renders_question and not self._trial([_REPLY, _USER])

    @cached_property
    def efforts(self) -> list[str]:
        """The levels that it doesn't refuse."""
        return [
            level
            for level in EFFORTS
            if self._trial([_USER], effort_variables(level, thinks=level != "none"))
        ]

    @cached_property
    def describes_tools(self) -> bool:
        return _WORD in self._trial([_USER], {"tools": [_tool(_WORD)]})

    @cached_property
    def loses_definitions(self) -> bool:
        """Gemma 4's and gpt-oss's templates neither follow a `$ref` nor print `$defs`."""
        tool = _tool("other")
        parameters = tool["function"]["parameters"]
        parameters["$defs"] = {"City": {"type": "string", "description": _WORD}}
        parameters["properties"]["city"] = {"$ref": "#/$defs/City"}
        return self.describes_tools and _WORD not in self._trial([_USER], {"tools": [tool]})

    @cached_property
    def needs_arguments_as_text(self) -> bool:
        """Given an object, such a template fails or prints it as Python would."""
        prompt = self._trial_calls(_calls(_ID), as_text=False)
        if _WORD in prompt and str(_ARGUMENTS) not in prompt:
            return False
        return _WORD in self._trial_calls(_calls(_ID), as_text=True)

    @cached_property
    def renders_calls(self) -> bool:
        return _WORD in self._fitted_trial(_calls(_ID))

    @cached_property
    def renders_results(self) -> bool:
        return _RESULT in self._fitted_trial(_calls(_ID))

    @cached_property
    def needs_short_ids(self) -> bool:
        return not self._fitted_trial(_calls("call_abcdef1234567890"))

    @cached_property
    def needs_one_call_each(self) -> bool:
        return not self._fitted_trial(_calls(_ID, _SECOND_ID))

    @cached_property
    def needs_answer_after_results(self) -> bool:
        return not self._fitted_trial([*_calls(_ID), _USER])

    @cached_property
    def _renders_question(self) -> bool:
        """If not even that, its refusal of another trial shows nothing."""
        return bool(self._trial([_USER]))

    def _fitted_trial(self, messages: list[Json]) -> str:
        return self._trial_calls(messages, self.needs_arguments_as_text)

    def _trial_calls(self, messages: list[Json], as_text: bool) -> str:
        messages = self._text.call_format.fit_history([_USER, *messages])
        if as_text:
            messages = history.with_arguments_as_text(messages)
        return self._trial(messages, {"tools": [_tool("other")]})

    def _trial(self, messages: list[Json], variables: Json | None = None) -> str:
        if self.needs_parts:
            messages = history.with_text_as_parts(messages)
        return self._rendered(messages, variables)

    def _rendered(self, messages: list[Json], variables: Json | None = None) -> str:
        """What the template makes of these, which is nothing if it rejects them."""
        options = {"tools": None, "add_generation_prompt": True} | (variables or {})
        try:
            return self._text.render_chat(messages, options)
        except RequestError:
            return ""


def effort_variables(level: str, thinks: bool) -> Json:
    """Most templates have only a switch, under one of two names."""
    return {"reasoning_effort": level, "enable_thinking": thinks, "thinking": thinks}


def _calls(*ids: str) -> list[Json]:
    """A message with a call for each id, and their results."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": _WORD, "arguments": _ARGUMENTS}}
        for call_id in ids
    ]
    results = [
        {"role": "tool", "tool_call_id": call_id, "name": "other", "content": _RESULT}
        for call_id in ids
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _tool(name: str) -> Json:
    city = {"type": "string", "description": "A city."}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": name, "description": "Looks it up.", "parameters": parameters}
    return {"type": "function", "function": function}
