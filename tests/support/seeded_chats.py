"""Chats with a tool, a grammar and `n`, whose five answers no fault may change."""

from concurrent.futures import ThreadPoolExecutor

LONG_LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 99}
SCHEMA = {"type": "object", "properties": {"numbers": LONG_LIST}, "required": ["numbers"]}
TOOL = {"type": "function", "function": {"name": "add", "parameters": SCHEMA}}
SEEDED = {"seed": 1, "max_tokens": 70, "ignore_eos": True, "return_token_ids": True}
CHATS = [
    {"content": "Call the tool.", "tools": [TOOL], "tool_choice": "required"},
    {"content": "Follow the grammar.", "guided_regex": "([a-f]{3}-[0-9]{2} ){100}"},
    {"content": "Give two choices.", "n": 2, "presence_penalty": 1},
    {"content": "Just answer."},
]


def ask(server, adapter=None, **changes):
    """Futures of each chat's choices' tokens. With an `adapter`, the last chat is for that."""

    def tokens(chat):
        reply = server.chat(**chat, **SEEDED | changes)
        assert reply.status_code == 200, reply.text
        return [choice["token_ids"] for choice in reply.json()["choices"]]

    threads = ThreadPoolExecutor(len(CHATS))
    return [threads.submit(tokens, chat) for chat in [*CHATS[:-1], CHATS[-1] | {"model": adapter}]]
