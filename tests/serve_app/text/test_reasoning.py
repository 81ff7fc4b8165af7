"""A thought comes out the same however its text is cut."""

import pytest

from serve_app.text.reasoning import THINK, ThoughtReader


@pytest.mark.parametrize(
    ("is_open", "text", "expected"),
    [
        (False, "\n<think>a </b</think>\n\nc </think>", ("a </b", "c </think>")),
        (True, "a</think>b", ("a", "b")),
        (False, "<think>cut off </thi", ("cut off </thi", "")),
        (False, " <thin ice <think>", ("", " <thin ice <think>")),
        (False, "<thi", ("", "<thi")),
    ],
)
def test_thoughts(is_open, text, expected):
    assert ThoughtReader(THINK, is_open).feed(text, final=True) == expected
    reader = ThoughtReader(THINK, is_open)
    chunks = [reader.feed(letter, final=False) for letter in text] + [reader.feed("", final=True)]
    assert tuple(map("".join, zip(*chunks, strict=True))) == expected


def test_a_continued_message_may_be_in_mid_thought():
    assert THINK.is_left_open("…", "<think>Let me") and THINK.is_left_open("<think>\n", "")
    assert not THINK.is_left_open("…", "<think>Hm.</think> So")
