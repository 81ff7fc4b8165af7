"""Text into tokens, and the defaults that the model's own files set."""

import os
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from contracts.errors import RequestError, StartupError
from contracts.requests import Vocabulary
from contracts.settings import Settings
from modeling.files import model_folder, read_config, read_json, tokenizer_folder
from serve_app.bodies import GenerationBody, validated

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
THOUGHT_OPENER, THOUGHT_CLOSER = "<think>", "</think>"


class Text:
    """Its methods may be slow on large input, and are safe to call from threads."""

    def __init__(self, settings: Settings) -> None:
        from transformers import AutoTokenizer

        folder = tokenizer_folder(settings)
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=settings.trust_remote_code, mistral_format=False
            )
            self.codec = self._tokenizer.backend_tokenizer
        except Exception as error:  # transformers' loaders share no base class
            raise StartupError(f"Can't load a tokenizer from {folder}: {error}") from None
        self.codec.no_truncation()
        self.codec.no_padding()
        if isinstance(own_template := self._tokenizer.chat_template, str):
            self._tokenizer.chat_template = own_template.removeprefix("\N{BYTE ORDER MARK}")
        self._template = _read_template(settings.chat_template)
        own = _generation_config(model_folder(settings))
        config = read_config(settings)
        ends = own.get("eos_token_id", config.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id]
        size = max(config.get("vocab_size", 0), self.codec.get_vocab_size())
        self.end_tokens = sorted({token for token in ends if token is not None and token < size})
        self.defaults = _sampling_defaults(settings.generation_config, own)
        self.template_text = str(self._template or self._tokenizer.chat_template or "")
        self._longest_token = max(map(len, self.codec.get_vocab()))
        added = self.codec.get_added_tokens_decoder()
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        opener, closer = map(self.codec.token_to_id, (THOUGHT_OPENER, THOUGHT_CLOSER))
        thought = None if opener is None or closer is None else (opener, closer)
        self.vocabulary = Vocabulary(self.codec.to_str(), size, self.end_tokens or None, thought)
        try:
            self.guide = LLTokenizer(self.vocabulary.tokenizer_json, size, self.end_tokens or None)
        except ValueError as error:
            raise StartupError(
                f"llguidance can't read the tokenizer in {folder}: {error}"
            ) from None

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
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **options
            )
        except Exception as error:  # a template can raise anything
            message = f"The chat template rejected the messages: {error}"
            raise RequestError(message, param="messages") from None


def _read_template(setting: str | None) -> str | None:
    from transformers.utils.chat_template_utils import render_jinja_template

    if setting is None:
        return None
    template = setting
    if setting.lower().endswith(".json"):
        template = read_json(Path(setting)).get("chat_template", "")
        if not (template and isinstance(template, str)):
            raise StartupError(f"{setting} has no chat_template text.")
    elif os.path.isfile(setting) or "{" not in setting:  # noqa: PTH113 (Path raises on long names)
        try:
            template = Path(setting).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(
                f"Can't read the chat template {setting} as UTF-8: {error}"
            ) from None
    try:
        render_jinja_template([], chat_template=template)  # compiles it
    except Exception as error:
        raise StartupError(f"The chat template is not valid Jinja: {error}") from None
    return template


def _generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}


def _sampling_defaults(source: str, own: dict[str, Any]) -> dict[str, Any]:
    if source == "vllm":
        return {}
    config = own if source == "auto" else read_json(Path(source) / "generation_config.json")
    defaults = {name: config[name] for name in _SAMPLING_DEFAULTS if config.get(name) is not None}
    try:
        defaults = validated(GenerationBody, defaults).model_dump(include=set(defaults))
    except RequestError as error:
        raise StartupError(f"In generation_config.json, {error}.") from None
    return defaults | ({"temperature": 0.0} if config.get("do_sample") is False else {})
