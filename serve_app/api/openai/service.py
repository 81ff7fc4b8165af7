"""What a request's body leads to, whether it came over HTTP or through a Serve handle."""

from array import array
from dataclasses import replace

from contracts.errors import RequestError
from serve_app.api.choices import Generation
from serve_app.api.openai.bodies import ChatBody, CompletionBody, TokenizeChat, TokenizeText
from serve_app.api.openai.replies import ChatReply, CompletionReply, Reply
from serve_app.api.openai.request_params import sampling_for
from serve_app.api.prompts import Prompts
from serve_app.fleet.engine_client import Engine
from serve_app.text.answers.planner import AnswerPlan, AnswerPlanner
from serve_app.text.detokenizer import Detokenizer
from serve_app.text.model_text import Text


class Service:
    def __init__(self, engine: Engine, text: Text) -> None:
        self.engine, self.text, self._settings = engine, text, engine.settings
        self._answers = AnswerPlanner(text, self._settings)
        template = self._answers.template
        self.prompts = Prompts(text, template, engine.context, engine.model.vocab_size)

    def model_name(self, asked: str | None) -> str:
        names = self.engine.names
        if asked and asked not in names:
            message = f"The model {asked[:200]} does not exist. This server has {names[0]}."
            raise RequestError(message, 404, "model", "model_not_found")
        return asked or names[0]

    async def tokenize(self, body: TokenizeText | TokenizeChat) -> list[int]:
        if isinstance(body, TokenizeText):
            return await self.prompts.encode(body.prompt, body.add_special_tokens, "prompt")
        rendered = await self.prompts.render(body)
        return await self.prompts.encode(rendered, body.add_special_tokens, "messages")

    async def complete(self, body: CompletionBody) -> Reply:
        name, prompts, echoes = self.model_name(body.model), [], []
        for given in body.prompt:
            tokens = await self.prompts.tokens_for(given, body, "prompt")
            prompts.append(tokens)
            if body.echo and isinstance(given, str) and body.truncate_prompt_tokens is None:
                echoes.append(given)
            elif body.echo:
                echoes.append(await self.prompts.decode(tokens.tolist(), "prompt"))
        plan = await self._answers.for_completion(body, prompts)
        generation = await self._generation(body, prompts, plan)
        return CompletionReply(generation, body, name, self.text, plan.unenforced, echoes=echoes)

    async def chat(self, body: ChatBody) -> Reply:
        name = self.model_name(body.model)
        rendered = await self.prompts.render(body)
        prompt = await self.prompts.tokens_for(rendered, body, "messages")
        plan = await self._answers.for_chat(body, rendered)
        return ChatReply(
            await self._generation(body, [prompt], plan),
            body,
            name,
            self.text,
            plan.unenforced,
            prompt_text=rendered,
            new_reader=plan.new_reader,
        )

    async def _generation(
        self, body: ChatBody | CompletionBody, prompts: list[array], plan: AnswerPlan
    ) -> Generation:
        text, vocab = self.text, self.engine.model.vocab_size
        sampling = replace(
            sampling_for(body, text.defaults, vocab, self._settings.max_logprobs),
            grammar=plan.grammar,
            bad_words=await self.prompts.encode_bad_words(body.bad_words),
            thought_budget=plan.budget,
        )
        # Once a grammar is complete, nothing but an end token can follow.
        ends = () if body.ignore_eos and not plan.grammar else text.end_tokens
        stop_tokens = frozenset(body.stop_token_ids).union(token for token in ends if token < vocab)
        shown = set(map(text.codec.token_to_id, plan.markers))
        hidden = text.special_tokens - shown if body.skip_special_tokens else frozenset()
        scores_prompts = body.prompt_logprobs is not None
        if isinstance(body, CompletionBody):
            continues_prompt = True
            scores_prompts |= body.echo and body.logprobs is not None
        else:
            continues_prompt = body.continue_final_message

        def detokenizer(prompt: array) -> Detokenizer:
            preceding = prompt if continues_prompt else ()
            return Detokenizer(
                text.codec, preceding, body.stop, body.include_stop_str_in_output, hidden
            )

        return Generation(
            self.engine, body, prompts, sampling, stop_tokens, detokenizer, scores_prompts
        )
