"""Making a neutral request ready to run, whichever dialect it came in."""

import copy
from array import array
from dataclasses import replace
from typing import NamedTuple

from contracts.errors import RequestError
from contracts.images import Image
from contracts.requests import Adapter
from serve_app.api.neutral.agent_requests import AgentRequest, leave_out_unusable
from serve_app.api.neutral.choices import Generation
from serve_app.api.neutral.prompt_images import PromptImages
from serve_app.api.neutral.prompts import Prompts
from serve_app.api.neutral.request_params import sampling_for
from serve_app.api.neutral.requests import ChatRequest, CompletionRequest, ImagesRequest
from serve_app.api.unsupported import unsupported
from serve_app.fleet.pool import EnginePool
from serve_app.telemetry.records import Caller
from serve_app.telemetry.request_log import RequestLog
from serve_app.text.answers.planner import AnswerPlan, AnswerPlanner
from serve_app.text.conversation import Conversation
from serve_app.text.detokenizer import Detokenizer
from serve_app.text.model_text import Text


class Prepared(NamedTuple):
    """A request that has passed every check, and what a reply may have to say about it."""

    generation: Generation
    model: str  # the name that the request used
    text: Text
    unenforced: list[str]  # keywords of the request's schemas, and what was left out of it
    prompt_texts: list[str]  # a chat as it was rendered, or a completion's prompts if it echoes


class Service:
    def __init__(self, engine: EnginePool, text: Text, request_log: RequestLog | None) -> None:
        self.engine, self.text, self._settings = engine, text, engine.settings
        self._request_log = request_log
        self._answers = AnswerPlanner(text, self._settings)
        template = self._answers.template
        self.prompts = Prompts(text, template, engine.context, engine.model.vocab_size)
        self._images = PromptImages(engine.model, text, self._settings, self.prompts)
        self.adapter: Adapter | None = None

    def with_adapter(self, adapter: Adapter) -> "Service":
        adapted = copy.copy(self)
        adapted.adapter = adapter
        return adapted

    def model_name(self, asked: str | None) -> str:
        names = [self.adapter.name] if self.adapter else self.engine.names
        if asked and asked not in names:
            message = f"The model {asked[:200]} does not exist. This server has {names[0]}."
            raise RequestError(message, 404, "model", "model_not_found")
        return asked or names[0]

    async def tokenize(
        self, prompt: str | Conversation, add_special_tokens: bool, salt: bytes
    ) -> list[int]:
        if isinstance(prompt, str):
            return await self.prompts.encode(prompt, add_special_tokens, "prompt")
        rendered, _ = await self._images.render(prompt, salt)
        return await self.prompts.encode(rendered, add_special_tokens, "messages")

    async def count_tokens(self, request: AgentRequest, caller: Caller) -> int:
        """Of the prompt that `chat` would make."""
        self.model_name(request.model)
        leave_out_unusable(request, self.text, self._images.are_taken)
        salt = caller.salt(request.cache_salt)
        return len(await self.tokenize(request, request.add_special_tokens, salt))

    async def complete(self, request: CompletionRequest, caller: Caller) -> Prepared:
        name, prompts, echoes = self.model_name(request.model), [], []
        images: list[Image] = []
        for given in request.prompt:
            if isinstance(request, ImagesRequest):
                salt = caller.salt(request.cache_salt)
                given, images = await self._images.fill_in(given, request, salt)
            tokens = await self.prompts.tokens_for(given, request, "prompt")
            prompts.append(tokens)
            if request.echo and isinstance(given, str) and request.truncate_prompt_tokens is None:
                echoes.append(given)
            elif request.echo:
                echoes.append(await self.prompts.decode(tokens.tolist(), "prompt"))
        plan = await self._answers.for_completion(request, prompts)
        generation = await self._generation(request, caller, prompts, images, plan)
        return Prepared(generation, name, self.text, plan.unenforced, echoes)

    async def chat(self, request: ChatRequest, caller: Caller) -> Prepared:
        name = self.model_name(request.model)
        left_out = []
        if isinstance(request, AgentRequest):
            left_out = leave_out_unusable(request, self.text, self._images.are_taken)
        rendered, images = await self._images.render(request, caller.salt(request.cache_salt))
        prompt = await self.prompts.tokens_for(rendered, request, "messages")
        plan = await self._answers.for_chat(request, rendered)
        generation = await self._generation(request, caller, [prompt], images, plan)
        return Prepared(generation, name, self.text, plan.unenforced + left_out, [rendered])

    async def _generation(
        self,
        request: ChatRequest | CompletionRequest,
        caller: Caller,
        prompts: list[array],
        images: list[Image],
        plan: AnswerPlan,
    ) -> Generation:
        if request.priority and self._settings.scheduling_policy != "priority":
            raise unsupported("priority", "Start the server with --scheduling-policy priority")
        text, vocab = self.text, self.engine.model.vocab_size
        sampling = replace(
            sampling_for(request, text.defaults, vocab, self._settings.max_logprobs),
            grammar=plan.grammar,
            bad_words=await self.prompts.encode_bad_words(request.bad_words),
            thought_budget=plan.budget,
        )
        # Once a grammar is complete, nothing but an end token can follow.
        ends = () if request.ignore_eos and not plan.grammar else text.end_tokens
        stop_tokens = frozenset(request.stop_token_ids).union(
            token for token in ends if token < vocab
        )
        shown = set(map(text.codec.token_to_id, plan.markers))
        hidden = text.special_tokens - shown if request.skip_special_tokens else frozenset()
        continues_prompt = not isinstance(request, ChatRequest) or request.continue_final_message

        def detokenizer(prompt: array) -> Detokenizer:
            preceding = prompt if continues_prompt else ()
            return Detokenizer(
                text.codec, preceding, request.stop, request.include_stop_str_in_output, hidden
            )

        new_reader = plan.new_reader if isinstance(request, ChatRequest) else None
        placed = await self._images.place(prompts[0], images) if images else ()
        return Generation(
            self.engine,
            request,
            prompts,
            placed,
            sampling,
            stop_tokens,
            detokenizer,
            new_reader,
            caller,
            self._request_log,
            adapter=self.adapter,
        )
