"""Loading a model's tokenizer and chat template, as they were published."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from contracts.errors import StartupError
from modeling.checkpoint.files import read_json
from serve_app.text.tekken import read_tekken
from serve_app.text.tiktoken import is_kimi, read_kimi

_BYTE_ORDER_MARK = "\N{BYTE ORDER MARK}"
_JSON_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")

log = logging.getLogger("stillup")


def load_tokenizer(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    """A transformers tokenizer. `config` is the model's `config.json`."""
    try:
        tokenizer = _load(folder, trust_remote_code)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers' loaders share no base class
        _name_unreadable_file(folder)
        raise StartupError(f"Can't load a tokenizer from {folder}: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    # Some files leave these to a tokenizer class's defaults, and yet their templates use them.
    for name in ("bos_token", "eos_token"):
        token_id = config.get(f"{name}_id")
        is_unnamed = name not in tokenizer.init_kwargs and getattr(tokenizer, name) is None
        if is_unnamed and isinstance(token_id, int) and token_id >= 0:
            setattr(tokenizer, name, backend.id_to_token(token_id))
    # A vision model may keep its template here, where transformers' tokenizers don't look.
    if not tokenizer.chat_template and (folder / "chat_template.json").exists():
        tokenizer.chat_template = _read_template_file(folder / "chat_template.json")
    if isinstance(template := tokenizer.chat_template, str):
        tokenizer.chat_template = template.removeprefix(_BYTE_ORDER_MARK)
        if flaw := _flaw(template):
            log.warning(f"The chat template in {folder} is left out, since it {flaw}")
            tokenizer.chat_template = None
    return tokenizer


def read_chat_template(setting: str) -> str:
    """`setting` is a template, a file that holds one, or JSON with one under `chat_template`."""
    template, source = setting, "The chat template"
    is_file = os.path.isfile(setting)  # noqa: PTH113 (Path raises on long names)
    if is_file or (setting.strip() and "{" not in setting):
        template, source = _read_template_file(Path(setting)), f"The chat template {setting}"
    template = template.removeprefix(_BYTE_ORDER_MARK)
    if not template.strip():
        raise StartupError(f"{source} is empty.")
    if flaw := _flaw(template):
        raise StartupError(f"{source} {flaw}")
    return template


def _load(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    config_path = folder / "tokenizer_config.json"
    config = read_json(config_path) if config_path.exists() else {}
    if is_kimi(folder, config):
        # Its own class isn't one of the tokenizers library, so trusting it wouldn't help.
        arguments = read_kimi(folder, config)
        return TokenizersBackend(**arguments, chat_template=_template(folder, config))
    if not (trust_remote_code and "auto_map" in config):
        if (folder / "tokenizer.json").exists():
            # A family's class would keep the file's vocabulary and replace its other rules, and
            # some checkpoints name the wrong class. This one takes the file as it is.
            return TokenizersBackend.from_pretrained(folder)
        if (folder / "tekken.json").exists():
            arguments = read_tekken(folder / "tekken.json")
            arguments["chat_template"] = _template(folder, config) or arguments["chat_template"]
            return TokenizersBackend(**arguments)
    return AutoTokenizer.from_pretrained(
        folder, trust_remote_code=trust_remote_code, mistral_format=False
    )


def _template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _read_template_file(path)
    template = tokenizer_config.get("chat_template")
    return template if isinstance(template, str) else None


def _read_template_file(path: Path) -> str:
    path = path.expanduser()
    if path.suffix.lower() == ".json":
        if not isinstance(template := read_json(path).get("chat_template"), str):
            raise StartupError(f"{path} has no chat_template text.")
        return template
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Can't read the chat template {path} as UTF-8: {error}") from None


def _flaw(template: str) -> str | None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)  # compiles it
    except Exception as error:
        return f"is not valid Jinja: {error}"
    if "messages" not in template:
        return "never uses `messages`, so the model would see none of them."
    return None


def _name_unreadable_file(folder: Path) -> None:
    """transformers' own error doesn't say which it is."""
    for path in filter(Path.exists, map(folder.joinpath, _JSON_FILES)):
        try:
            json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise StartupError(f"Can't read {path} as plain JSON: {error}") from None
