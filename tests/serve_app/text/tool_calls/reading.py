"""Joining a reader's deltas as a client does."""

from serve_app.text.answers.reader import call_reader
from serve_app.text.tool_calls.formats import FORMATS


def read_calls(parser, chunks, functions=None, ends=True, cut=False):
    """The content, and each call's name and arguments."""
    reader = call_reader(FORMATS[parser], functions or {"weather": None})
    content, calls = "", []
    for n, chunk in enumerate(chunks):
        final = ends and n == len(chunks) - 1
        text, deltas = reader.feed(chunk, final, cut and final)
        content += text
        for delta in deltas:
            function = delta["function"]
            assert ("id" in delta) == ("name" in function) == (delta["index"] == len(calls))
            if "id" in delta:
                calls.append((function["name"], ""))
            calls[-1] = calls[-1][0], calls[-1][1] + function["arguments"]
    return content, calls
