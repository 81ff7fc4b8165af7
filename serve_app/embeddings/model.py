"""An encoder, as sentence-transformers runs it. Only its own replica imports this, and so torch."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from contracts.errors import RequestError, StartupError
from contracts.settings import Settings
from execution.startup.devices import cpu_threads
from modeling.checkpoint.files import model_folder
from serve_app.embeddings.jobs import Encoded, Input, Job
from serve_app.embeddings.selection import library_class

_CLASSES = {"SentenceTransformer": SentenceTransformer, "CrossEncoder": CrossEncoder}
# No more of a text is tokenized, since a huge one would hold up all the others.
_MOST_CHARACTERS_A_TOKEN = 100


class _Fitted(NamedTuple):
    """A job that has passed every check."""

    inputs: list[Any]
    limit: int  # tokens, to which each input is truncated
    tokens: int


class EncoderModel:
    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(cpu_threads(settings.data_parallel_size))
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()  # It would warn of each input that is too long.
        self._name, folder = settings.names[0], model_folder(settings)
        self._model = model = _load(settings, folder)
        self._scores_only = isinstance(model, CrossEncoder)
        # A list's shared max_model_len is usually far above an encoder's own.
        limits = model.max_seq_length, _learned_positions(model), settings.max_model_len
        self.context: int = min(filter(None, limits))
        # One token of an input, with the special ones and those of any default prompt.
        if self._scores_only:
            self._least_tokens = 1 + model.tokenizer.num_special_tokens_to_add(pair=True)
        else:
            [[self._least_tokens]] = self._lengths(["a"])
        self._version = f"{folder} {model.dtype} {settings.hf_overrides} {self.context}"
        self.check()

    def check(self) -> None:
        """Raises if even a short input fails."""
        self._compute([("a", "b")], self.context)

    def run(self, jobs: Sequence[Job]) -> list[Encoded | RequestError]:
        """Jobs with the same kind of input and the same limit go through the model together."""
        outcomes: dict[int, Encoded | RequestError] = {}
        groups: dict[tuple[type, int], dict[int, _Fitted]] = defaultdict(dict)
        for number, job in enumerate(jobs):
            try:
                fitted = self._fit(job)
                groups[type(job.inputs[0]), fitted.limit][number] = fitted
            except RequestError as error:
                outcomes[number] = error
        for (_, limit), group in groups.items():
            values = self._compute([one for job in group.values() for one in job.inputs], limit)
            for number, fitted in group.items():
                own, values = np.split(values, [len(fitted.inputs)])
                outcomes[number] = Encoded(own, fitted.tokens, self._version)
        return [outcomes[number] for number in range(len(jobs))]

    def _fit(self, job: Job) -> _Fitted:
        if self._scores_only and not isinstance(job.inputs[0], tuple):
            message = f"{self._name} is a reranker, and makes no embeddings. Use /rerank or /score."
            raise RequestError(message, param="model")
        limit = self.context if job.truncate_to in (None, -1) else job.truncate_to
        least = self._least_tokens
        if limit is None or not least <= limit <= self.context:
            message = f"truncate_prompt_tokens must be -1, or from {least} to {self.context}."
            raise RequestError(message, param="truncate_prompt_tokens")
        inputs, tokens = [self._cut(one, limit) for one in job.inputs], 0
        for number, lengths in enumerate(self._lengths(inputs)):
            is_long = max(lengths) > limit or inputs[number] != job.inputs[number]
            if is_long and job.truncate_to is None:
                raise RequestError(
                    f"Input {job.first + number} is longer than the model's {limit} tokens. "
                    "Shorten it, or set truncate_prompt_tokens to -1.",
                    code="context_length_exceeded",
                )
            tokens += sum(min(length, limit) for length in lengths)
        return _Fitted(inputs, limit, tokens)

    def _cut(self, one: Input, limit: int) -> Input:
        if isinstance(one, list):
            # As the tokenizer would, keep the special token that closes it. Some models pool that.
            is_closed = len(one) > limit and one[-1] in self._model.tokenizer.all_special_ids
            return [*one[: limit - 1], one[-1]] if is_closed else one[:limit]
        most = limit * _MOST_CHARACTERS_A_TOKEN
        return one[:most] if isinstance(one, str) else (one[0][:most], one[1][:most])

    def _lengths(self, inputs: list[Any]) -> list[list[int]]:
        """The tokens in each input's sequences: two if its texts are embedded apart, else one."""
        if isinstance(inputs[0], list):
            vocabulary = len(self._model.tokenizer)
            if max(map(max, inputs)) >= vocabulary:
                message = f"Token ids must be this model's own, which are below {vocabulary}."
                raise RequestError(message, param="input")
            return [[len(tokens)] for tokens in inputs]
        is_apart = isinstance(inputs[0], tuple) and not self._scores_only
        features = self._model.preprocess(
            list(itertools.chain(*inputs)) if is_apart else inputs,
            prompt=self._model.prompts.get(self._model.default_prompt_name),
            processing_kwargs={"text": {"truncation": False}},
        )
        return features["attention_mask"].sum(1).view(len(inputs), -1).tolist()

    @torch.inference_mode()
    def _compute(self, inputs: list[Any], limit: int) -> np.ndarray:
        model = self._model
        options = {"processing_kwargs": {"text": {"max_length": limit}}, "show_progress_bar": False}
        if self._scores_only:
            values = model.predict(inputs, convert_to_tensor=True, **options)
        elif isinstance(inputs[0], str):
            values = model.encode(inputs, convert_to_tensor=True, **options)
        elif isinstance(inputs[0], tuple):
            texts = list(dict.fromkeys(itertools.chain(*inputs)))  # A query comes many times.
            vectors = model.encode(texts, convert_to_tensor=True, **options).float()
            rows = torch.tensor([list(map(texts.index, pair)) for pair in inputs])
            values = model.similarity_pairwise(vectors[rows[:, 0]], vectors[rows[:, 1]])
        else:  # The library's `encode` takes no token ids.
            features = model.tokenizer.pad({"input_ids": inputs}, return_tensors="pt")
            values = model(dict(features.to(model.device)))["sentence_embedding"]
        return values.float().cpu().numpy()


def _learned_positions(model: Any) -> int | None:
    """How many its table of positions has, if it has one. Users raise `max_seq_length` past it."""
    for name, module in model.transformers_model.named_modules():
        if name.endswith(".position_embeddings") and isinstance(module, torch.nn.Embedding):
            # RoBERTa's positions begin after its padding's.
            first = 0 if module.padding_idx is None else module.padding_idx + 1
            return module.num_embeddings - first
    return None


def _load(settings: Settings, folder: Path) -> Any:
    kind = library_class(folder) or "SentenceTransformer"
    if kind not in _CLASSES:
        raise StartupError(f"{settings.model} is a {kind}. Stillup runs {' and '.join(_CLASSES)}.")
    local = Path(settings.model).expanduser().is_dir()
    on_cpu = settings.device == "cpu"
    try:
        model = _CLASSES[kind](
            str(folder) if local else settings.model,
            revision=None if local else folder.name,  # the commit whose small files were read
            cache_folder=settings.download_dir,
            token=settings.hf_token.get_secret_value() if settings.hf_token else None,
            trust_remote_code=settings.trust_remote_code,
            device=settings.device,
            model_kwargs={
                "dtype": "float32" if on_cpu and settings.dtype == "auto" else settings.dtype
            },
            config_kwargs=dict(settings.hf_overrides),
        )
    except Exception as error:  # The library's errors and the hub's share no base class.
        raise StartupError(f"sentence-transformers can't load {settings.model}: {error}") from None
    # A model of images or sound would fetch any URL or file that a request's text names.
    if model.transformers_model is None or not set(model.modalities) <= {"text", "message"}:
        raise StartupError(f"{settings.model} is not a transformer of text alone.")
    if kind == "CrossEncoder" and model.num_labels != 1:
        raise StartupError(f"{settings.model} has {model.num_labels} labels. A reranker has one.")
    return model.eval()
