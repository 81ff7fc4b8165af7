"""When llguidance mustn't choose the tokens of a grammar's fixed text.

Where only one text can come next, it allows just the token that the tokenizer would write. Answers
are shorter and better for it, since a model left to spell an unexpected key does so in odd pieces.
"""

import json
import re

from llguidance import LLTokenizer

from serve_app.api.neutral.requests import GenerationRequest

_MARKER_SHAPES = re.compile(r"<[^<>]{1,64}>"), re.compile(r"\[[^\[\]]{1,64}\]")


def may_force(body: GenerationRequest, constraints: object, tokenizer: LLTokenizer) -> bool:
    """Not if the request may forbid that token, or if it is special, as no text matches those."""
    if body.allowed_token_ids or body.bad_words:
        return False
    unescaped = json.dumps(constraints, ensure_ascii=False).replace("\\", "")
    markers = {marker for shape in _MARKER_SHAPES for marker in shape.findall(unescaped)}
    tokens = (token for marker in markers for token in tokenizer.tokenize_str(marker))
    return not any(map(tokenizer.is_special_token, tokens))


def without_forcing(grammar: str) -> str:
    """The same Lark grammar, in which any tokens that spell the text will do."""
    return f'%llguidance {{"no_forcing": true}}\n{grammar}'
