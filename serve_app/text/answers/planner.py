"""From a request and its prompt to what holds its answer, and what reads it."""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from contracts.requests import Grammar, ThoughtBudget
from contracts.settings import Settings
from serve_app.api.neutral.requests import ChatRequest, CompletionRequest
from serve_app.text.answers.reader import AnswerReader, ThoughtFirstReader
from serve_app.text.answers.thought_budgets import completion_budget, thought_budget
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.conversation import Tool
from serve_app.text.grammars.call_grammars import CallGrammars
from serve_app.text.grammars.compiler import Calling, GrammarCompiler
from serve_app.text.model_text import THOUGHT_CLOSER, THOUGHT_OPENER, Text
from serve_app.text.reasoning import ThoughtReader, leaves_thought_open
from serve_app.text.tool_calls.formats import call_format
from serve_app.text.tool_calls.interface import CallFormat
from serve_app.text.tool_calls.tagged_reader import reader_for


@dataclass(frozen=True)
class AnswerPlan:
    grammar: Grammar | None
    budget: ThoughtBudget | None
    unenforced: list[str]  # keywords of the request's schemas
    markers: Collection[str]  # the reader must be shown these, even if they are special tokens
    new_reader: Callable[[], AnswerReader]  # each choice needs its own


class AnswerPlanner:
    """All that depends on the model's formats of reasoning and tool calls is decided here."""

    def __init__(self, text: Text, settings: Settings) -> None:
        self._text, self._settings = text, settings
        form = call_format(settings.tool_call_parser, text.template_text)
        self.template = ChatTemplate(text, form)
        self._grammars = GrammarCompiler(text.guide)

    async def for_completion(self, body: CompletionRequest, prompts: list[array]) -> AnswerPlan:
        compiled = await self._grammars.compile(body)
        grammar = Grammar(compiled.grammar) if compiled.grammar else None
        # A completion's grammar leaves no room for a thought.
        budget = None if grammar else completion_budget(body, self._text, prompts)
        return AnswerPlan(
            grammar, budget, compiled.unenforced, (), lambda: ThoughtFirstReader(None, None)
        )

    async def for_chat(self, body: ChatRequest, rendered: str) -> AnswerPlan:
        """`rendered` is the prompt that `template` has made of the chat."""
        form = self.template.call_format(body)
        calling = self._calling(body, form)
        compiled = await self._grammars.compile(body, calling)
        if compiled.holds_calls:
            form = form.under_grammar or form

        continued = body.messages[-1].content if body.continue_final_message else ""
        reads_thoughts = self._settings.reasoning_parser != "none"
        thinking = leaves_thought_open(rendered, continued)
        budget, grammar = thought_budget(body, self._text, thinking), None
        if compiled.grammar:
            grammar = Grammar(compiled.grammar)
            may_think = self._text.vocabulary.thought_tokens is not None
            may_think &= reads_thoughts or compiled.is_free_text
            # A template that has closed the thought has told the model not to think.
            if may_think and not rendered.rstrip().endswith(THOUGHT_CLOSER):
                grammar = replace(grammar, thought="open" if thinking else "allowed")
            else:
                # The grammar holds from the first token, and no token of it closes a thought.
                thinking &= compiled.is_free_text
                budget = None

        markers = [THOUGHT_OPENER, THOUGHT_CLOSER] if reads_thoughts else []
        if calling:
            markers += form.markers

        def new_reader() -> AnswerReader:
            thoughts, calls = ThoughtReader(thinking) if reads_thoughts else None, None
            if calling:
                parameters = {function.name: function.parameters for function in calling.functions}
                calls = reader_for(form, parameters, calling.required, calling.several)
            return ThoughtFirstReader(thoughts, calls)

        return AnswerPlan(grammar, budget, compiled.unenforced, markers, new_reader)

    def _calling(self, body: ChatRequest, form: CallFormat) -> Calling | None:
        functions, settings = body.callable_functions(), self._settings
        finds_calls = settings.enable_auto_tool_choice and settings.tool_call_parser != "none"
        if not functions or not (body.must_call or finds_calls):
            return None
        return Calling(
            functions,
            CallGrammars(form, self._text.codec.token_to_id),
            required=body.must_call,
            several=body.allows_several_calls and not isinstance(body.tool_choice, Tool),
            restricted=len(functions) < len({tool.function.name for tool in body.tools}),
        )
