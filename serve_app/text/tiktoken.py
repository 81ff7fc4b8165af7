"""Vocabularies of byte strings in the order of their merging, such as Kimi's `tiktoken.model`.

That file doesn't say how text is split into words. Only Kimi's own code does, and transformers
would use GPT-4's rule without a warning, which gives other tokens for Chinese and for camel case.
"""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

_KIMI_FILE = "tiktoken.model"
_KIMI_RESERVED_TOKENS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def is_kimi(folder: Path, tokenizer_config: dict[str, Any]) -> bool:
    """Whether the folder has only Kimi's tokenizer."""
    names_kimi = "tokenization_kimi." in str(tokenizer_config.get("auto_map"))
    return (
        names_kimi and (folder / _KIMI_FILE).exists() and not (folder / "tokenizer.json").exists()
    )


def read_kimi(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make a transformers tokenizer of it. Added tokens follow the file's."""
    lines = (folder / _KIMI_FILE).read_text("utf-8-sig").splitlines()
    encoded = {int(rank): token for token, rank in (line.split() for line in lines if line.strip())}
    if sorted(encoded) != list(range(len(encoded))):
        raise ValueError(f"the ranks in {_KIMI_FILE} have gaps")
    words = byte_words(encoded[rank] for rank in range(len(encoded)))
    listed = {int(n): entry for n, entry in tokenizer_config["added_tokens_decoder"].items()}
    end = max(len(words) + _KIMI_RESERVED_TOKENS, max(listed) + 1)
    added = []
    for number in range(len(words), end):
        entry = listed.get(number, {"content": f"<|reserved_token_{number}|>"})
        special = entry.get("special", True)
        added.append(AddedToken(entry["content"], special=special, normalized=False))
    ids = {word: number for number, word in enumerate(words + [token.content for token in added])}
    tokenizer = ranked_tokenizer(ids, words, "|".join(_KIMI_WORDS))
    tokenizer.add_tokens(added)
    names = ("bos_token", "eos_token", "unk_token", "pad_token")
    return {"tokenizer_object": tokenizer} | {name: tokenizer_config.get(name) for name in names}


def byte_words(encoded: Iterable[str]) -> list[str]:
    """From base64 to the letters that stand for bytes in a byte-level tokenizer."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    return ["".join(letters[byte] for byte in base64.b64decode(each)) for each in encoded]


def ranked_tokenizer(ids: dict[str, int], words: list[str], pattern: str) -> Tokenizer:
    """It joins any two neighbours that make one of the `words`, and the earliest word first."""
    known = set(words)
    merges = [
        (word[:cut], word[cut:])
        for word in words
        for cut in range(1, len(word))
        if word[:cut] in known and word[cut:] in known
    ]
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
