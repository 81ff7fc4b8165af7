"""A streamed tool loop in each official client: a call, its result, and an answer.

A tiny random model can't write a call, so a grammar dictates each turn. Each loop calls `midway`
for every piece of the call's arguments. It returns the city that its tool got, and the answer.
"""

import asyncio
import json
from functools import partial

from tests.support.scripted import call

CITY = "Llanfair" * 60
ANSWER = "It rains."
QUESTION = [{"role": "user", "content": "How is the weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}


def dictated(text):
    return {"guided_choice": [text], "thinking_token_budget": 0}


CALLING = dictated(call("weather", city=CITY))


def anthropic_loop(server, model, midway):
    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    ask = partial(server.anthropic.messages.stream, model=model, max_tokens=1000, tools=tools)
    with ask(messages=QUESTION, extra_body=CALLING) as stream:
        for event in stream:
            if event.type == "input_json":
                midway()
        first = stream.get_final_message()
    use = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Rain"}
    history = [*QUESTION, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    with ask(messages=history, extra_body=dictated(ANSWER)) as stream:
        second = stream.get_final_message()
    assert second.usage.cache_read_input_tokens > 0
    return use.input["city"], second.content[-1].text


def openai_loop(server, model, midway):
    """Its first turn is in the background, and its second follows that one."""
    tools = [{"type": "function", "name": "weather", "parameters": PARAMETERS}]
    ask = partial(server.openai.responses.stream, model=model, tools=tools)
    with ask(input=QUESTION, background=True, extra_body=CALLING) as stream:
        pieces = []
        for event in stream:
            if event.type == "response.function_call_arguments.delta":
                pieces.append(event.delta)
                midway()
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
    with ask(input=[result], previous_response_id=first.id, extra_body=dictated(ANSWER)) as stream:
        second = stream.get_final_response()
    assert second.usage.input_tokens_details.cached_tokens > 0
    return json.loads("".join(pieces))["city"], second.output_text


def agents_loop(server, model, midway):
    import agents  # late, since it takes seconds
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)  # or it would upload its traces
    cities = []

    @agents.function_tool(strict_mode=False)
    def weather(city: str) -> str:
        cities.append(city)
        agent.model_settings.extra_body = dictated(ANSWER)
        return "Rain"

    client = AsyncOpenAI(base_url=server.openai.base_url, api_key="none", max_retries=0)
    agent = agents.Agent(
        name="forecaster",
        model=agents.OpenAIResponsesModel(model, client),
        model_settings=agents.ModelSettings(extra_body=CALLING),
        tools=[weather],
    )

    async def run():
        async with client:
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and "arguments.delta" in event.data.type:
                    midway()
            return result.final_output

    answer = asyncio.run(run())
    [city] = cities
    return city, answer


LOOPS = [anthropic_loop, openai_loop, agents_loop]
