"""Generating from Python, in the shapes of vLLM's `LLM`."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from tqdm.auto import tqdm

from contracts.errors import RequestError
from contracts.settings import parse_settings
from serve_app.api.python.outputs import RequestOutput
from serve_app.offline.client import OfflineEngine
from stillup.images import image_urls, with_image_urls
from stillup.lora_request import LoRARequest
from stillup.sampling_params import SamplingParams

# Text, token ids, or a dictionary with `prompt` or `prompt_token_ids`, and perhaps `cache_salt`
# and `multi_modal_data`.
Prompt = str | list[int] | dict[str, Any]
Messages = list[dict[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None

_NO_LIMIT = 2**31


class LLM:
    """An engine with no port, which recovers from faults as a server's does."""

    def __init__(
        self, model: str | os.PathLike[str], *, ray_address: str | None = None, **settings: Any
    ) -> None:
        """`settings` are the flags of `stillup serve`. It returns once the model has loaded."""
        parsed = parse_settings({"model": os.fspath(model)} | settings)
        # It has no port, so nobody else could load one.
        parsed = parsed.model_copy(update={"allow_runtime_lora_updating": parsed.enable_lora})
        self._adapter_names: dict[LoRARequest, str] = {}  # under which the engine has them
        self._engine = OfflineEngine([parsed], ray_address or _current_cluster())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling = None,
        *,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
    ) -> list[RequestOutput]:
        """An output for each prompt, in order. With no parameters, the model's defaults hold.

        With `return_exceptions`, a prompt that fails has its `RequestError` in place of an output.
        """
        several: list[Any] = [prompts] if isinstance(prompts, str | dict) else list(prompts)
        if several and isinstance(several[0], int):
            several = [several]
        return self._run(
            list(map(_prompt_fields, several)),
            sampling_params,
            lora_request,
            use_tqdm,
            return_exceptions,
        )

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Sampling = None,
        *,
        lora_request: Loras = None,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or several. Thoughts and calls stay in the text."""
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        chats: Sequence[Any] = (
            [messages] if messages and isinstance(messages[0], dict) else messages
        )
        prompts = [options | {"messages": list(map(with_image_urls, chat))} for chat in chats]
        return self._run(prompts, sampling_params, lora_request, use_tqdm, return_exceptions)

    def shutdown(self) -> None:
        """Free the GPUs now. It also happens when this object is collected, or the process ends."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _run(
        self,
        prompts: list[dict[str, Any]],
        sampling: Sampling,
        loras: Loras,
        use_tqdm: bool,
        return_exceptions: bool,
    ) -> list[RequestOutput]:
        samplings = _sampling_fields(sampling, len(prompts))
        if loras is not None:
            names = self._load_adapters(loras, len(prompts))
            prompts = [each | {"model": name} for each, name in zip(prompts, names, strict=True)]
        calls = (
            (number, "generate", fields | prompt | {"request_id": str(number)})
            for number, (prompt, fields) in enumerate(zip(prompts, samplings, strict=True))
        )
        outputs: dict[int, Any] = {}
        with closing(self._engine.run(calls)) as results:
            for number, output in tqdm(
                results, total=len(prompts), unit="prompt", disable=not use_tqdm
            ):
                if isinstance(output, RequestError) and not return_exceptions:
                    output.add_note(f"This was prompt number {number}, counted from 0.")
                    raise output
                outputs[number] = output
        return [outputs[number] for number in range(len(prompts))]

    def _load_adapters(self, loras: Loras, count: int) -> list[str | None]:
        """Returns each prompt's `model`."""
        each = list(loras) if isinstance(loras, Sequence) else [loras] * count
        if len(each) != count:
            message = f"There are {count} prompts, but {len(each)} in lora_request."
            raise RequestError(message, param="lora_request")
        names = self._adapter_names
        for lora in dict.fromkeys(filter(None, each)):
            if lora.lora_path and (lora.load_inplace or lora not in names):
                # Two requests may give one name to different adapters.
                name, path = f"{lora.lora_name} ({lora.lora_path})", Path(lora.lora_path)
                source = str(path.absolute() if path.exists() else lora.lora_path)
                body = {"lora_name": name, "lora_path": source}
                [(_, error)] = self._engine.run([(0, "load_adapter", body)])
                if error:
                    raise error
                names[lora] = name
        return [names.get(lora, lora.lora_name) if lora else None for lora in each]


def _current_cluster() -> str | None:
    """The Ray that this process is connected to, or else the one that RAY_ADDRESS names."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return ray.get_runtime_context().gcs_address
    return os.environ.get("RAY_ADDRESS")


def _prompt_fields(prompt: Prompt) -> dict[str, Any]:
    given: dict[str, Any] = dict(prompt) if isinstance(prompt, dict) else {"prompt": prompt}
    fields = {"prompt": given.pop("prompt", None), "cache_salt": given.pop("cache_salt", None)}
    fields["prompt"] = given.pop("prompt_token_ids", fields["prompt"])
    if media := given.pop("multi_modal_data", None):
        fields["image_urls"] = image_urls(media)
    if unknown := next((name for name, value in given.items() if value is not None), None):
        raise RequestError(f"A prompt's {unknown} is not supported.", param=unknown)
    # In a list, so that a list of texts can't pass for one prompt.
    return fields | {"prompt": [fields["prompt"]]}


def _sampling_fields(sampling: Sampling, count: int) -> Iterator[dict[str, Any]]:
    def fields_of(params: SamplingParams) -> dict[str, Any]:
        return asdict(params) | ({"max_tokens": _NO_LIMIT} if params.max_tokens is None else {})

    if sampling is None or isinstance(sampling, SamplingParams):
        return itertools.repeat(fields_of(sampling) if sampling else {"max_tokens": 16}, count)
    if len(sampling) != count:
        message = f"There are {count} prompts, but {len(sampling)} sampling_params."
        raise RequestError(message, param="sampling_params")
    return map(fields_of, sampling)
