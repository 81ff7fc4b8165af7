"""From a request and its prompt to what holds its answer, and what reads it."""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from contracts.errors import RequestError
from contracts.requests import Grammar, ThoughtBudget
from contracts.settings import Settings
from serve_app.api.neutral.requests import ChatRequest, CompletionRequest
from serve_app.api.unsupported import unsupported
from serve_app.text.answers.harmony_reader import HarmonyReader, open_header
from serve_app.text.answers.reader import AnswerReader, ThoughtFirstReader, call_reader
from serve_app.text.answers.thought_budgets import completion_budget, thought_budget, thought_tokens
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.conversation import Tool
from serve_app.text.grammars.call_grammars import AnswerGrammars, CallGrammars
from serve_app.text.grammars.compiler import Calling, Compiled, GrammarCompiler
from serve_app.text.grammars.harmony_grammars import HarmonyGrammars
from serve_app.text.json_text import leaves_json_open
from serve_app.text.model_text import Text
from serve_app.text.reasoning import ThoughtReader
from serve_app.text.tool_calls.formats.harmony import HARMONY, NEXT_MESSAGE
from serve_app.text.tool_calls.interface import CallFormat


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
        self._reads_thoughts = settings.reasoning_parser != "none"
        self.template = ChatTemplate(text)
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
        if self._text.call_format is HARMONY:
            return await self._for_harmony(body, rendered)
        text, form = self._text, self.template.call_format(body)
        calling = self._calling(body, CallGrammars(form, text.codec.token_to_id))
        compiled = await self._compile(body, calling)
        functions = calling.functions if calling else []
        parameters = compiled.parameters or {f.name: f.parameters or {} for f in functions}
        if compiled.parameters:
            form = form.under_grammar or form

        thought, reads_thoughts = text.thought_format, self._reads_thoughts
        continued = body.messages[-1].content if body.continue_final_message else ""
        thinking = thought.is_left_open(rendered, continued)
        # Some models begin a call without closing their thought. A regex has no place for one.
        has_calls = compiled.parameters if compiled.grammar else calling
        ends_thought = form.ends_thought if has_calls else None
        call_opener = text.codec.token_to_id(form.openers[0]) if ends_thought else None
        budget, grammar = thought_budget(body, text, thinking), None
        if budget:
            budget = budget._replace(call_opener=call_opener)
        if compiled.grammar:
            grammar = Grammar(compiled.grammar, call_opener=call_opener)
            may_think = text.vocabulary.thought_tokens is not None
            may_think &= reads_thoughts or compiled.is_free_text
            # A template that has closed the thought has told the model not to think.
            if may_think and not rendered.rstrip().endswith(thought.closer):
                grammar = replace(grammar, thought="open" if thinking else "allowed")
                if call_opener is None:
                    # Workers see only tokens, so they couldn't hold such a call to the grammar.
                    ends_thought = None
            else:
                # The grammar holds from the first token, and no token of it closes a thought.
                thinking &= compiled.is_free_text
                budget = None

        markers = [*(thought.markers if reads_thoughts else ()), *(form.markers if calling else ())]
        hidden = self._hidden(markers, form) if body.skip_special_tokens else []
        # Agents tell calls apart by their ids, over the whole conversation.
        used_ids = {call.id for message in body.messages for call in message.tool_calls}

        def new_reader() -> AnswerReader:
            return ThoughtFirstReader(
                ThoughtReader(thought, thinking, ends_thought) if reads_thoughts else None,
                call_reader(form, parameters, calling.several, used_ids) if calling else None,
                hidden,
            )

        return AnswerPlan(grammar, budget, compiled.unenforced, markers, new_reader)

    async def _for_harmony(self, body: ChatRequest, rendered: str) -> AnswerPlan:
        tokens, header = thought_tokens(body, self._text), open_header(rendered)
        grammars = HarmonyGrammars(self._text.codec.token_to_id, tokens)
        calling = self._calling(body, grammars)
        compiled = await self._compile(body, calling)
        grammar = compiled.grammar
        if rendered.rstrip().endswith(NEXT_MESSAGE):
            if grammar and not compiled.parameters:
                grammar = grammars.around(grammar)
            elif not grammar and tokens is not None:
                grammar = grammars.unconstrained(may_call=calling is not None)
        elif header is None and (grammar or tokens is not None):
            reason = "In harmony, a grammar or a thinking budget needs the generation prompt"
            raise unsupported("add_generation_prompt", reason)
        elif compiled.parameters:
            reason = "In harmony, a continued message can't be followed by a forced or strict call"
            raise unsupported("continue_final_message", reason)

        names = {function.name for function in calling.functions} if calling else set()
        several = calling is None or calling.several
        # A thought in the content would spoil what the grammar has promised.
        reads_thoughts = self._reads_thoughts or bool(
            compiled.grammar and not compiled.is_free_text
        )
        return AnswerPlan(
            Grammar(grammar) if grammar else None,
            None,
            compiled.unenforced,
            HARMONY.markers,
            lambda: HarmonyReader(names, several, reads_thoughts, header),
        )

    async def _compile(self, body: ChatRequest, calling: Calling | None) -> Compiled:
        compiled = await self._grammars.compile(body, calling)
        if compiled.is_json and body.continue_final_message:
            opener, closer = self._text.thought_format.markers
            after_thought = body.messages[-1].content.rpartition(closer)[2].partition(opener)[0]
            if leaves_json_open(after_thought):
                message = (
                    "The assistant's last message has unfinished JSON, and a JSON format would "
                    "begin a new value after it. Leave out that message, or the format."
                )
                raise RequestError(message, param="messages")
        return compiled

    def _hidden(self, markers: list[str], form: CallFormat) -> list[str]:
        """Those of the markers that must not reach the client if a reader passes them by."""
        text, reserved = self._text, form.markers if form.reserved else ()
        return [
            marker
            for marker in markers
            if marker in reserved or text.codec.token_to_id(marker) in text.special_tokens
        ]

    def _calling(self, body: ChatRequest, grammars: AnswerGrammars) -> Calling | None:
        functions, settings = body.callable_functions(), self._settings
        finds_calls = settings.enable_auto_tool_choice and settings.tool_call_parser != "none"
        if not functions or not (body.must_call or finds_calls):
            return None
        return Calling(
            functions,
            grammars,
            required=body.must_call,
            several=body.allows_several_calls and not isinstance(body.tool_choice, Tool),
            restricted=len(functions) < len({tool.function.name for tool in body.tools}),
        )
