"""Text into tokens, and the defaults that the model's own files set."""

from typing import Any

from llguidance import LLTokenizer

from contracts.errors import RequestError, StartupError
from contracts.requests import Vocabulary
from contracts.settings import Settings
from modeling.checkpoint.files import read_text_config, tokenizer_folder
from serve_app.text.generation_config import end_token_ids, sampling_defaults
from serve_app.text.reasoning import HARMONY_PARSER, THOUGHT_FORMATS, thought_format
from serve_app.text.tokenizer_files import load_tokenizer, read_chat_template
from serve_app.text.tool_calls.formats import FORMATS, call_format
from serve_app.text.tool_calls.formats.harmony import HARMONY
from serve_app.text.tool_calls.interface import CallFormat


class Text:
    """Its methods may be slow on large input, and are safe to call from threads."""

    def __init__(self, settings: Settings) -> None:
        folder, config = tokenizer_folder(settings), read_text_config(settings)
        self._tokenizer = load_tokenizer(folder, config, settings.trust_remote_code)
        self.codec = self._tokenizer.backend_tokenizer
        named_template = settings.chat_template
        self._template = None if named_template is None else read_chat_template(named_template)
        self._template_defaults = settings.default_chat_template_kwargs
        self.template_text = str(self._template or self._tokenizer.chat_template or "")
        self.call_format = self._call_format(settings)
        self.thought_format = thought_format(settings.reasoning_parser, self.template_text)
        ends = [*end_token_ids(settings), self._tokenizer.eos_token_id]
        ends += map(self.codec.token_to_id, self.call_format.end_markers)
        size = max(config.get("vocab_size", 0), self.codec.get_vocab_size())
        self.end_tokens = sorted({token for token in ends if token is not None and token < size})
        self.defaults = sampling_defaults(settings)
        self._longest_token = max(map(len, self.codec.get_vocab()))
        added = self.codec.get_added_tokens_decoder()
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        opener, closer = map(self.codec.token_to_id, self.thought_format.markers)
        thought = None if opener is None or closer is None else (opener, closer)
        self.vocabulary = Vocabulary(self.codec.to_str(), size, self.end_tokens or None, thought)
        try:
            self.guide = LLTokenizer(self.vocabulary.tokenizer_json, size, self.end_tokens or None)
        except ValueError as error:
            raise StartupError(
                f"llguidance can't read the tokenizer in {folder}: {error}"
            ) from None

    def _call_format(self, settings: Settings) -> CallFormat:
        """Harmony is a format of thoughts too, so either parser can name it, and they agree."""
        calls, thoughts = settings.tool_call_parser, settings.reasoning_parser
        form = call_format(calls, self.template_text)
        taught = call_format("auto", self.template_text)
        if thoughts != HARMONY_PARSER and HARMONY not in (form, taught):
            return form
        if FORMATS.get(calls, HARMONY) is not HARMONY or thoughts in THOUGHT_FORMATS:
            raise StartupError(
                f"--tool-call-parser {calls} with --reasoning-parser {thoughts} can't read the "
                f"harmony format. Leave both out, or use openai and {HARMONY_PARSER}."
            )
        if missing := [each for each in HARMONY.markers if self.codec.token_to_id(each) is None]:
            raise StartupError(
                f"The harmony format needs the token {missing[0]}, which this tokenizer lacks. "
                "Use the model's own chat template and parsers."
            )
        return HARMONY

    def describe(self) -> dict[str, Any]:
        tokenizer = self._tokenizer
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        facts = {"tokenizer_class": type(tokenizer).__name__, "chat_template": self.template_text}
        return facts | {name: getattr(tokenizer, name) for name in names}

    def fewest_tokens(self, text: str) -> int:
        """Quick, so that a text far too long is refused without being tokenized."""
        return len(text) // self._longest_token

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls let go of Python's lock.
        return self.codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self.codec.decode_batch([tokens], skip_special_tokens=False)[0]

    def render_chat(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        if not self.template_text:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with "
                "--chat-template.",
                param="messages",
            )
        defaults = self._template_defaults
        options = options | {name: defaults[name] for name in defaults if options.get(name) is None}
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **options
            )
        except Exception as error:  # a template can raise anything
            message = f"The chat template rejected the messages: {error}"
            raise RequestError(message, param="messages") from None
