"""The many ways to ask for structured output, as one llguidance grammar that is known to work."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from contracts.errors import RequestError
from serve_app.api.neutral.requests import GenerationRequest
from serve_app.text.conversation import Function
from serve_app.text.grammars.call_grammars import AnswerGrammars
from serve_app.text.grammars.forcing import may_force, without_forcing
from serve_app.text.grammars.json_schemas import Schema, keywords_in
from serve_app.text.grammars.rules import LONGEST_GRAMMAR, literal

_COMPILE_SECONDS = 5.0
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# llguidance's errors give a place in the grammar, and quote its lines. The client never saw those.
_QUOTED_GRAMMAR = re.compile(r"^(at )?\d+\(\d+\): |^ *\d+ \| .*(\n *\^ *$)?", re.MULTILINE)
_LARK_START = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:=)", re.MULTILINE)


@dataclass(frozen=True)
class Compiled:
    grammar: str | None = None  # in Lark
    unenforced: list[str] = field(default_factory=list)  # keywords of the request's schemas
    is_free_text: bool = False  # but for any calls in it
    is_json: bool = False  # unless the answer is calls
    # If it holds calls to the functions that may be called: their schemas, as they are enforced.
    parameters: dict[str, dict[str, Any]] | None = None


@dataclass(frozen=True)
class Calling:
    """What an answer may call."""

    functions: list[Function]
    grammars: AnswerGrammars
    required: bool
    several: bool
    restricted: bool  # whether the prompt shows other functions too, which may not be called


class _Constraint(NamedTuple):
    field: str
    kind: Any  # "json", "regex", "choice" or "grammar"
    value: Any
    strict: bool = False


class _Unusable(Exception):
    def __init__(self, field: str, problem: object) -> None:
        self.field, self.problem = field, _QUOTED_GRAMMAR.sub("", str(problem)).strip()[:1000]


class GrammarCompiler:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(2, "grammars")

    async def compile(self, body: GenerationRequest, calling: Calling | None = None) -> Compiled:
        answer, set_aside = _answer_constraint(body), []
        if answer and calling and calling.required:
            # A JSON format is for answers that are not calls, but the other kinds are for any text.
            set_aside = [] if answer.kind == "json" else [answer.field]
            answer = None
        if not (answer or (calling and _needs_grammar(calling))):
            return Compiled()
        whitespace = body.structured_outputs.whitespace_pattern or body.guided_whitespace_pattern
        name = answer.field if answer else "tools"
        loop, started = asyncio.get_running_loop(), asyncio.Event()

        def compile_() -> Compiled:
            loop.call_soon_threadsafe(started.set)
            compiled = self._compile(answer, calling, whitespace)
            asked = answer.value if answer else None, compiled.parameters
            if compiled.grammar and not may_force(body, asked, self._tokenizer):
                compiled = replace(compiled, grammar=without_forcing(compiled.grammar))
            return replace(compiled, unenforced=compiled.unenforced + set_aside)

        compiling = loop.run_in_executor(self._threads, compile_)
        try:
            await started.wait()  # the limit is on its own time, not on the wait for a thread
            return await asyncio.wait_for(compiling, _COMPILE_SECONDS)
        except TimeoutError:
            error = _Unusable(name, f"it takes more than {_COMPILE_SECONDS:g} s to compile")
        except (ValueError, RecursionError) as problem:
            error = _Unusable(name, problem)
        except _Unusable as unusable:
            error = unusable
        finally:
            compiling.cancel()
        message = f"{error.field} can't be used: {error.problem}"
        raise RequestError(message, param=error.field.partition(".")[0])

    def _compile(
        self, answer: _Constraint | None, calling: Calling | None, whitespace: str | None
    ) -> Compiled:
        if answer and answer.kind != "json":
            # Such a grammar describes the whole text, with any calls in it.
            grammar = _as_lark(answer)
            self._warnings(grammar)
            return Compiled(grammar, ["tools"] if calling and _needs_grammar(calling) else [])

        # Each schema goes by the name that an error would give it.
        fields = {f.name: f"tools.{f.name}" for f in calling.functions} if calling else {}
        schemas = {fields[f.name]: _arguments_of(f) for f in calling.functions} if calling else {}
        if answer:
            schemas[answer.field] = Schema.found_in(answer.value, answer.strict, whitespace)

        def write(schemas: Mapping[str, Schema]) -> str:
            functions = {name: schemas[field] for name, field in fields.items()}
            if calling and answer:
                return calling.grammars.or_answer(functions, calling.several, schemas[answer.field])
            if calling and calling.required:
                return calling.grammars.required(functions, calling.several)
            if calling:
                return calling.grammars.within_text(functions)
            [schema] = schemas.values()
            return f"start: {schema.as_lark()}"

        is_free_text = calling is not None and not (calling.required or answer)
        compiled, enforced = self._compile_schemas(schemas, write)
        parameters = {name: enforced[field].value for name, field in fields.items()}
        return replace(
            compiled,
            is_free_text=is_free_text,
            is_json=answer is not None,
            parameters=parameters or None,
        )

    def _compile_schemas(
        self, schemas: dict[str, Schema], write: Callable[[Mapping[str, Schema]], str]
    ) -> tuple[Compiled, dict[str, Schema]]:
        grammar = _within_limit(write(schemas))
        try:
            if not self._warnings(grammar):
                return Compiled(grammar), schemas
        except ValueError:
            pass  # Below, the schema at fault is mended or named.
        usable, unenforced = {}, set()
        for name, schema in schemas.items():
            try:
                usable[name], keywords = self._enforceable(schema)
            except ValueError as problem:
                raise _Unusable(name, problem) from None
            if keywords and schema.strict:
                listed = ", ".join(sorted(keywords))
                way_out = "Take that out of the schema, or turn off strict."
                raise _Unusable(name, f"it is strict, and {listed} can't be enforced. {way_out}")
            unenforced |= keywords
        grammar = write(usable)
        self._warnings(grammar)
        return Compiled(grammar, sorted(unenforced)), usable

    def _enforceable(self, schema: Schema) -> tuple[Schema, set[str]]:
        """A form of the schema that compiles, and the keywords that it won't enforce."""
        try:
            return schema, keywords_in(self._warnings(f"start: {schema.as_lark()}"))
        except ValueError:
            schema, dropped = schema.without_uncompilable()
            return schema, dropped | keywords_in(self._warnings(f"start: {schema.as_lark()}"))

    def _warnings(self, grammar: str) -> list[str]:
        """Raises `ValueError` if the grammar doesn't compile."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, _within_limit(grammar), log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher.get_grammar_warnings()


def _as_lark(constraint: _Constraint) -> str:
    if constraint.kind == "choice":
        return f"start: {' | '.join(map(literal, constraint.value))}"
    if constraint.kind == "regex":
        return f"start: /{regex_to_lark(constraint.value, use_ascii='')}/"
    text = constraint.value.removeprefix("\N{BYTE ORDER MARK}")
    return text if _LARK_START.search(text) else grammar_from("gbnf", text)


def _within_limit(grammar: str) -> str:
    if len(grammar) > LONGEST_GRAMMAR:
        raise ValueError(f"it is longer than {LONGEST_GRAMMAR} characters")
    return grammar


def _needs_grammar(calling: Calling) -> bool:
    """Otherwise the model is left to write its calls as it will, which is faster."""
    return calling.required or calling.restricted or any(f.strict for f in calling.functions)


def _arguments_of(function: Function) -> Schema:
    try:
        schema = Schema.found_in(function.parameters or _NO_PARAMETERS, bool(function.strict), None)
    except ValueError as problem:
        raise _Unusable(f"tools.{function.name}", problem) from None
    return Schema(schema.value | {"type": "object"}, schema.strict)


def _answer_constraint(body: GenerationRequest) -> _Constraint | None:
    outputs = body.structured_outputs
    any_object = {"type": "object"} if outputs.json_object and not outputs.json_schema else None
    candidates = [
        _response_format(body),
        _Constraint("structured_outputs.json", "json", outputs.json_schema),
        _Constraint("structured_outputs.json_object", "json", any_object),
        _Constraint("structured_outputs.regex", "regex", outputs.regex),
        _Constraint("structured_outputs.choice", "choice", outputs.choice),
        _Constraint("structured_outputs.grammar", "grammar", outputs.grammar),
        _Constraint("guided_json", "json", body.guided_json),
        _Constraint("guided_regex", "regex", body.guided_regex),
        _Constraint("guided_choice", "choice", body.guided_choice),
        _Constraint("guided_grammar", "grammar", body.guided_grammar),
    ]
    asked = [constraint for constraint in candidates if constraint.value is not None]
    if len(asked) > 1:
        message = (
            f"{' and '.join(c.field for c in asked)} each constrain the answer. Use one of them."
        )
        raise RequestError(message, param=asked[0].field.partition(".")[0])
    return asked[0] if asked else None


def _response_format(body: GenerationRequest) -> _Constraint:
    form, name = body.response_format, "response_format"
    if form is None:
        return _Constraint(name, "json", None)
    schema = form.bare_schema or form.json_schema
    if form.type == "text" and schema:
        raise RequestError(f"{name} has a schema, but its type is text.", param=name)
    if form.type == "json_schema" and form.bare_schema is None and form.json_schema is None:
        raise RequestError(f"{name} needs its schema.", param=name)
    without_schema = {"text": None, "json_object": {"type": "object"}, "json_schema": True}
    return _Constraint(name, "json", schema or without_schema[form.type], form.strict)
