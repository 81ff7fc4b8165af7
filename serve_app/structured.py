"""The many ways to ask for structured output, as one llguidance grammar that is known to work."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from contracts.errors import RequestError
from serve_app.bodies import ChatBody, Function, GenerationBody, Tool

_COMPILE_SECONDS = 5.0
_LONGEST_GRAMMAR = 2**20  # characters
# With whitespace left free, a weak model can go on adding it until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class GrammarCompiler:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(2, "grammars")

    async def grammar_for(self, body: GenerationBody) -> str | None:
        if not (asked := _constraints(body)):
            return None
        if len(asked) > 1:
            message = f"{' and '.join(asked)} each constrain the answer. Use one of them."
            raise RequestError(message, param=next(iter(asked)).partition(".")[0])
        [(field, write)] = asked.items()
        loop, started = asyncio.get_running_loop(), asyncio.Event()

        def compile_() -> str:
            loop.call_soon_threadsafe(started.set)
            return self._checked(write())

        compiling = loop.run_in_executor(self._threads, compile_)
        try:
            await started.wait()  # the limit is on its own time, not on the wait for a thread
            return await asyncio.wait_for(compiling, _COMPILE_SECONDS)
        except TimeoutError:
            problem = f"it takes more than {_COMPILE_SECONDS:g} s to compile"
        except (ValueError, RecursionError) as error:
            problem = str(error).strip()[:1000]
        finally:
            compiling.cancel()
        raise RequestError(f"{field} can't be used: {problem}", param=field.partition(".")[0])

    def _checked(self, grammar: str) -> str:
        if len(grammar) > _LONGEST_GRAMMAR:
            raise ValueError(f"it is longer than {_LONGEST_GRAMMAR} characters")
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return grammar


def forced_functions(body: ChatBody) -> list[Function]:
    """Those of which the answer must call one, if it must."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    elif choice != "required":
        return []
    if not functions:
        raise RequestError("tool_choice asks for a tool that isn't in tools.", param="tool_choice")
    return functions


def _constraints(body: GenerationBody) -> dict[str, Callable[[], str]]:
    """For each field that constrains the answer, how to write its grammar."""
    if isinstance(body, ChatBody) and (functions := forced_functions(body)):
        several = body.parallel_tool_calls and body.tool_choice == "required"
        return {"tools": lambda: _calls(functions, several)}
    outputs, form = body.structured_outputs, body.response_format
    schema: Any = {"type": "object"} if form and form.type == "json_object" else None
    if form and form.type == "json_schema":
        if form.json_schema is None:
            raise RequestError("response_format needs its json_schema.", param="response_format")
        schema = form.json_schema.json_schema
    fields: dict[str, tuple[str, Any]] = {
        "response_format": ("json", schema),
        "structured_outputs.json": ("json", outputs.json_schema),
        "structured_outputs.json_object": (
            "json",
            {"type": "object"} if outputs.json_object else None,
        ),
        "structured_outputs.regex": ("regex", outputs.regex),
        "structured_outputs.choice": ("choice", outputs.choice),
        "structured_outputs.grammar": ("grammar", outputs.grammar),
        "guided_json": ("json", body.guided_json),
        "guided_regex": ("regex", body.guided_regex),
        "guided_choice": ("choice", body.guided_choice),
        "guided_grammar": ("grammar", body.guided_grammar),
    }
    return {
        name: partial(_grammar, kind, value)
        for name, (kind, value) in fields.items()
        if value is not None
    }


def _grammar(kind: Any, value: Any) -> str:
    if kind == "choice":
        return LLMatcher.grammar_from_lark(f"start: {' | '.join(map(_literal, value))}")
    if kind != "json":
        return grammar_from(kind, value)
    schema = json.loads(value) if isinstance(value, str) else value
    if not (schema is True or isinstance(schema, dict)):
        raise ValueError("a JSON schema must be an object")
    return LLMatcher.grammar_from_lark(f"start: {_json({} if schema is True else schema)}")


def _calls(functions: list[Function], several: bool) -> str:
    """Plain JSON, which the reader of every format understands."""
    rules = ['start: "[" call (", " call)* "]"' if several else "start: call"]
    heads = (f'{{"name": {_literal(function.name)}, "arguments": ' for function in functions)
    rules.append("call: " + " | ".join(f'{_literal(h)} of{n} "}}"' for n, h in enumerate(heads)))
    for n, function in enumerate(functions):
        rules.append(
            f"of{n}: {_json((function.parameters or _NO_PARAMETERS) | {'type': 'object'})}"
        )
    return LLMatcher.grammar_from_lark("\n".join(rules))


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({"x-guidance": _LAYOUT} | schema)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
