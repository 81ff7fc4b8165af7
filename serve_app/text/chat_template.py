"""Fitting a conversation to what the model's chat template can render."""

from serve_app.api.unsupported import unsupported
from serve_app.images.marks import MARK, as_parts
from serve_app.text import history
from serve_app.text.conversation import Conversation
from serve_app.text.model_text import Text
from serve_app.text.template_trials import EFFORTS, TemplateTrials, effort_variables
from serve_app.text.tool_calls.formats.hermes import HERMES
from serve_app.text.tool_calls.interface import CallFormat, Json
from serve_app.text.tool_calls.schema_references import ReferenceWriter


class ChatTemplate:
    """Its methods render templates, so call them from a thread."""

    def __init__(self, text: Text) -> None:
        self._text, self._form, self._trials = text, text.call_format, TemplateTrials(text)

    def call_format(self, chat: Conversation) -> CallFormat:
        """The format that the prompt teaches. Once the chat is rendered, this renders nothing."""
        return HERMES if chat.tools and not self._teaches_own_format else self._form

    def render(self, chat: Conversation) -> str:
        form, trials = self.call_format(chat), self._trials
        messages = [message.for_template() for message in chat.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in chat.tools]
        if tools and trials.loses_definitions:
            writer = ReferenceWriter()
            tools = [writer.written_out(tool) for tool in tools]
        tools = [form.fit_tool(tool) for tool in tools]
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        if has_later_system and trials.loses_later_system:
            messages = history.with_one_system_message(messages)
        messages = history.with_results_in_order(messages)
        if tools and not self._teaches_own_format:
            messages = history.with_calls_as_hermes(messages)
        else:
            messages = self._with_calls_fitted(form.fit_history(messages))
        if tools and not trials.describes_tools and chat.tool_choice != "none":
            assert form.instructions
            messages = _with_instructions(messages, form.instructions(tools))
        if trials.loses_system:
            messages = history.with_system_in_first_question(messages)
        if trials.needs_user_first:
            messages = history.with_user_first(messages)
        if trials.needs_alternating_roles:
            messages = history.with_one_message_a_turn(messages)
        if messages[-1]["role"] != "user" and trials.loses_system_unless_user_is_last:
            messages = history.with_system_in_last_question(messages)
        if any(message.image_urls for message in chat.messages) and trials.renders_parts:
            messages = [_with_image_parts(message) for message in messages]
        if trials.needs_parts:
            messages = history.with_text_as_parts(messages)
        continues = chat.continue_final_message
        options = self._variables(chat) | chat.chat_template_kwargs
        options["add_generation_prompt"] = chat.add_generation_prompt and not continues
        options["continue_final_message"] = continues
        options["tools"] = tools if tools and trials.describes_tools else None
        return self._text.render_chat(messages, options)

    def _with_calls_fitted(self, messages: list[Json]) -> list[Json]:
        trials = self._trials
        has_calls = any("tool_calls" in message for message in messages)
        if not (has_calls or any(message["role"] == "tool" for message in messages)):
            return messages
        if trials.renders_calls:
            return self._with_calls_for_template(messages)
        if self._takes_calls_in_content:
            return history.with_calls_in_content(messages, self._form)
        if has_calls or not trials.renders_results:
            return history.with_calls_as_hermes(messages)
        return messages

    def _with_calls_for_template(self, messages: list[Json]) -> list[Json]:
        trials = self._trials
        if trials.needs_one_call_each:
            messages = history.with_one_call_each(messages)
        if trials.needs_answer_after_results:
            messages = history.with_answers_after_results(messages)
        if trials.needs_short_ids:
            messages = history.with_short_ids(messages)
        if trials.needs_arguments_as_text:
            messages = history.with_arguments_as_text(messages)
        return messages

    @property
    def _teaches_own_format(self) -> bool:
        """DeepSeek's templates leave that to the system message.

        The models distilled from R1 have its template, but not the tokens of its calls.
        """
        form = self._form
        if self._trials.describes_tools:
            return True
        has_tokens = self._text.codec.token_to_id(form.openers[0]) is not None
        return form is not HERMES and form.instructions is not None and has_tokens

    @property
    def _takes_calls_in_content(self) -> bool:
        """Granite's template shows results but drops earlier calls, and so does DeepSeek R1's."""
        form = self._form
        can_be_written = form.listed or (form.head is not None and not form.string_quote)
        return can_be_written and self._teaches_own_format and self._trials.renders_results

    def _variables(self, chat: Conversation) -> Json:
        variables: Json = {}
        if effort := chat.reasoning_effort:
            level = _nearest_effort(self._form.efforts.get(effort, effort), self._trials.efforts)
            variables = effort_variables(level, thinks=effort != "none")
        for name, value in (("documents", chat.documents), ("verbosity", chat.verbosity)):
            if value and name in self._text.template_text:
                variables[name] = value
            elif value and value != "medium":  # the default verbosity
                raise unsupported(name, "This model's chat template has no place for it")
        return variables


def _with_instructions(messages: list[Json], instructions: str) -> list[Json]:
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]
    return [{"role": "system", "content": instructions}, *messages]


def _nearest_effort(level: str, known: list[str]) -> str:
    """Of two that are as near, the higher. No level that thinks becomes `none`."""
    if level in known:
        return level
    thinking = [each for each in reversed(known) if each != "none"]
    place = EFFORTS.index(level)
    return min(thinking, key=lambda each: abs(EFFORTS.index(each) - place), default=level)


def _with_image_parts(message: Json) -> Json:
    """Few templates take parts in others' turns than the user's. There a mark stays as text."""
    if message["role"] == "user" and MARK.search(message["content"]):
        return message | {"content": as_parts(message["content"])}
    return message
