"""How many drafts a trained model accepts, and that its answers stay the same. It needs no GPU.

    python -m benchmarks.acceptance [MODEL]

The drafters are `ngram`, and an FP8 copy of the model itself. Each step has four drafts.
"""

import argparse
import inspect
import json
import textwrap
from fnmatch import filter as filter_names
from statistics import median

from transformers import AutoTokenizer

from contracts.requests import Sampling
from tests.support.drafters import fixed
from tests.support.local_engine import LocalEngine

TOKENS, DRAFTS = 160, 4
RENAMES = [(median, "data", "values"), (filter_names, "pat", "glob"), (textwrap.fill, "w", "box")]
TASKS = {
    "editing": [
        f"```python\n{inspect.getsource(function)}```\n"
        f"Rename the variable `{old}` to `{new}`, and give the whole function again."
        for function, old, new in RENAMES
    ],
    "prose": ["Why is the sky blue?", "Write a story about a lighthouse.", "How is bread made?"],
}


def answers(engine, tokenizer, questions, temperature):
    ends, found = frozenset([tokenizer.eos_token_id]), [[] for _ in questions]
    for number, question in enumerate(questions):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        sampling = Sampling(temperature=temperature, seed=number)
        engine.submit(number, prompt, TOKENS, sampling, stop_tokens=ends)
    for progress in engine.progress():
        found[progress.id].append(progress.token)
    return found


def main(model):
    tokenizer, plain = AutoTokenizer.from_pretrained(model), LocalEngine(model)
    cases = [(task, temperature) for task in TASKS for temperature in (0, 0.7)]
    expected = {case: answers(plain, tokenizer, TASKS[case[0]], case[1]) for case in cases}
    # An FP8 model is slow on a CPU, so it gets only the first task.
    drafters = [({"method": "ngram"}, cases), ({"model": model, "quantization": "fp8"}, cases[:2])]
    for config, own_cases in drafters:
        print(json.dumps(config))
        engine = LocalEngine(model, speculative_config=fixed(DRAFTS, **config))
        for task, temperature in own_cases:
            found = answers(engine, tokenizer, TASKS[task], temperature)
            if found != expected[task, temperature]:
                raise SystemExit(f"The answers for {task} changed.")
            counts, tokens = engine.planner.drafting.take_counts(), sum(map(len, found))
            accepted = sum(counts.accepted_by_position)
            print(
                f"  {task}, temperature {temperature}: {accepted} of {counts.drafted} drafts "
                f"accepted, {tokens / (tokens - accepted):.2f} tokens a step",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    main(parser.parse_args().model)
