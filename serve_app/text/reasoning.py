"""The ways in which a thought opens an answer, and telling it from the rest as text streams in."""

from typing import Literal, NamedTuple

from serve_app.text.detokenizer import first_overlap


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # a word on the opener's line, which is no part of the thought

    @property
    def markers(self) -> tuple[str, str]:
        return self.opener, self.closer

    def ends_with_opener(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((self.opener, self.opener + self.label))

    def is_left_open(self, prompt: str, continued_message: str) -> bool:
        """Some chat templates open the thought themselves."""
        begun = continued_message.rfind(self.opener) > continued_message.rfind(self.closer)
        return begun or self.ends_with_opener(prompt)


THINK = ThoughtFormat("<think>", "</think>")
GEMMA4 = ThoughtFormat("<|channel>", "<channel|>", label="thought")
MISTRAL = ThoughtFormat("[THINK]", "[/THINK]")

# By vLLM's names for their parsers. Harmony's thoughts are messages, and are read with its calls.
THOUGHT_FORMATS = {
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "gemma4": GEMMA4,
    "glm45": THINK,
    "glm47": THINK,
    "kimi_k2": THINK,
    "mistral": MISTRAL,
    "qwen3": THINK,
}
HARMONY_PARSER = "openai_gptoss"


def thought_format(parser: str, template: str) -> ThoughtFormat:
    """The format that `--reasoning-parser` names, or else the one that the template has."""
    if parser in THOUGHT_FORMATS:
        return THOUGHT_FORMATS[parser]
    return next((form for form in (GEMMA4, MISTRAL) if form.opener in template), THINK)


class ThoughtReader:
    def __init__(self, form: ThoughtFormat, already_open: bool, call: str | None = None) -> None:
        """`call` is text that ends the thought too, and begins the rest of the answer."""
        self._form, self._ends = form, [form.closer, *filter(None, [call])]
        self._state: Literal["start", "label", "thought", "gap", "answer"]
        self._state = "thought" if already_open else "start"
        self._held = ""

    @property
    def is_over(self) -> bool:
        return self._state in ("gap", "answer")

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """What this text adds to the thought, and to the answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._state == "start":
            text = self._after_opener(text, final)
        if self._state == "label":
            text = self._after_label(text, final)
        if self._state == "thought":
            thought, text = self._split(text, final)
        if self._state == "gap" and (text := text.lstrip()):
            self._state = "answer"
        return thought, text

    def _after_opener(self, text: str, final: bool) -> str:
        opener = self._form.opener
        if text.lstrip().startswith(opener):
            self._state = "label" if self._form.label else "thought"
            return text.partition(opener)[2]
        if opener.startswith(text.lstrip()) and not final:
            self._held = text
            return ""
        self._state = "answer"
        return text

    def _after_label(self, text: str, final: bool) -> str:
        label = self._form.label
        if label.startswith(text):
            self._held = "" if final else text
            return ""
        self._state = "thought"
        return text.removeprefix(label).removeprefix("\n")

    def _split(self, text: str, final: bool) -> tuple[str, str]:
        if places := [text.index(end) for end in self._ends if end in text]:
            self._state = "gap"
            return text[: min(places)], text[min(places) :].removeprefix(self._form.closer)
        if final:
            return text, ""
        safe = min(first_overlap(text, end) for end in self._ends)
        self._held = text[safe:]
        return text[:safe], ""
