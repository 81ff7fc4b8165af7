"""Generating from Python, in the shapes of vLLM's `LLM`."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from tqdm.auto import tqdm

from contracts.errors import RequestError
from contracts.settings import parse_settings
from serve_app.api.fields import Json
from serve_app.api.python.outputs import RequestOutput
from serve_app.offline.client import OfflineEngine
from stillup.images import image_urls, with_image_urls
from stillup.lora_request import LoRARequest
from stillup.plain_values import plain, plain_settings
from stillup.sampling_params import SamplingParams

# Text, token ids, or a dictionary with `prompt` or `prompt_token_ids`, and perhaps `cache_salt`
# and `multi_modal_data`.
Prompt = str | list[int] | dict[str, Any]
Messages = list[dict[str, Any]]
Sampling = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """An engine with no port, which recovers from faults as a server's does."""

    def __init__(
        self, model: str | os.PathLike[str], *, ray_address: str | None = None, **settings: Any
    ) -> None:
        """`settings` are the flags of `stillup serve`. It returns once the model has loaded."""
        parsed = parse_settings(plain_settings({"model": model} | settings))
        # It has no port, so nobody else could load one.
        parsed = parsed.model_copy(update={"allow_runtime_lora_updating": parsed.enable_lora})
        self._adapter_names: dict[LoRARequest, str] = {}  # under which the engine has them
        self._run_numbers = itertools.count()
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
        return self._run(
            _as_several(prompts),
            _prompt_fields,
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
        if isinstance(messages, str | Mapping):
            raise RequestError("A conversation must be a list of messages.", param="messages")
        is_one = len(messages) > 0 and isinstance(messages[0], Mapping)
        chats: Sequence[Any] = [messages] if is_one else messages

        def fields_of(chat: Messages) -> Json:
            if not isinstance(chat, Iterable):
                raise RequestError("A conversation must be a list of messages.", param="messages")
            return options | {"messages": list(map(with_image_urls, chat))}

        return self._run(
            chats, fields_of, sampling_params, lora_request, use_tqdm, return_exceptions
        )

    def shutdown(self) -> None:
        """Free the GPUs now. It also happens when this object is collected, or the process ends."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _run(
        self,
        prompts: Sequence[Any],
        fields_of: Callable[[Any], Json],
        sampling: Sampling,
        loras: Loras,
        use_tqdm: bool,
        return_exceptions: bool,
    ) -> list[RequestOutput]:
        samplings = _sampling_fields(sampling, len(prompts))
        models = self._load_adapters(loras, len(prompts))
        run_number = next(self._run_numbers)
        outputs: dict[int, Any] = {}

        def take(number: int, output: RequestOutput | RequestError) -> None:
            if isinstance(output, RequestError) and not return_exceptions:
                output.add_note(f"This was prompt number {number}, counted from 0.")
                raise output
            outputs[number] = output
            progress.update()

        def calls() -> Iterator[tuple[int, str, Json]]:
            for number, (prompt, fields) in enumerate(zip(prompts, samplings, strict=True)):
                try:
                    body = fields | plain(fields_of(prompt))
                except RequestError as error:
                    take(number, error)
                    continue
                body |= {"model": models[number], "request_id": str(number)}
                yield number, "generate", self._engine.seeded(body, f"{run_number} {number}")

        with (
            tqdm(total=len(prompts), unit="prompt", disable=not use_tqdm) as progress,
            closing(self._engine.run(calls())) as results,
        ):
            for number, output in results:
                take(number, output)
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


def _as_several(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):  # an array or a tensor
        prompts = prompts.tolist()
    several = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [several] if several and isinstance(several[0], Integral) else several


def _prompt_fields(prompt: Prompt) -> Json:
    given: Json = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    fields = {"prompt": given.pop("prompt", None), "cache_salt": given.pop("cache_salt", None)}
    if (token_ids := given.pop("prompt_token_ids", None)) is not None:
        fields["prompt"] = token_ids
    if media := given.pop("multi_modal_data", None):
        fields["image_urls"] = image_urls(media)
    if unknown := next((name for name, value in given.items() if value is not None), None):
        raise RequestError(f"A prompt's {unknown} is not supported.", param=unknown)
    # In a list, so that a list of texts can't pass for one prompt.
    return fields | {"prompt": [fields["prompt"]]}


def _sampling_fields(sampling: Sampling, count: int) -> Iterator[Json]:
    def fields_of(params: Any) -> Json:
        if not isinstance(params, SamplingParams):
            message = f"sampling_params must be Stillup's SamplingParams, not {type(params)}."
            raise RequestError(message, param="sampling_params")
        return plain(asdict(params))

    if sampling is None:
        return itertools.repeat({"max_tokens": 16}, count)
    if not isinstance(sampling, Sequence):
        return itertools.repeat(fields_of(sampling), count)
    if len(sampling) != count:
        message = f"There are {count} prompts, but {len(sampling)} sampling_params."
        raise RequestError(message, param="sampling_params")
    return map(fields_of, sampling)
