"""Point LiteLLM and lm-evaluation-harness at a running float32 server.

    pip install litellm 'lm-eval[api]'
    python -m benchmarks.clients MODEL

The harness's log-likelihoods must match those of transformers, for the same model.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or it fetches a price list on import

import litellm
import lm_eval
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = {
    "The capital of France is": ["Paris", "a kind of cheese", "Rome"],
    "Water freezes at zero degrees": ["Celsius", "north", "of freedom"],
    "A baby cat is called a": ["kitten", "puppy", "calf"],
    "Two plus two equals": ["four", "eleven", "café"],
}


def check_litellm(model, url):
    options = {"model": f"openai/{model}", "api_base": f"{url}/v1", "api_key": "none"}
    options |= {"temperature": 0, "max_tokens": 20}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    text = litellm.completion(messages=messages, **options).choices[0].message.content
    chunks = litellm.completion(messages=messages, stream=True, **options)
    assert text == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "word " * 200_000}], **options)
    print(f"LiteLLM: {text!r}, streamed alike; an over-long prompt is recognized.")


def harness_samples(model, url, data):
    rows = ({"question": question, "choices": choices} for question, choices in QUESTIONS.items())
    data.write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    server = {"model": model, "base_url": f"{url}/v1/completions"}
    return lm_eval.simple_evaluate("local-completions", server, tasks=[task])["samples"]["facts"]


@torch.no_grad()
def check_harness(model, url):
    with tempfile.TemporaryDirectory() as folder:
        samples = harness_samples(model, url, Path(folder, "facts.jsonl"))
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer, errors = AutoTokenizer.from_pretrained(model), []
    for sample in samples:
        asked = zip(sample["arguments"], sample["filtered_resps"], strict=True)
        for (context, continuation), (logprob, greedy) in asked:
            tokens, start = tokenizer.encode(context + continuation), len(tokenizer.encode(context))
            scores = reference(torch.tensor([tokens])).logits[0, start - 1 : -1].log_softmax(1)
            errors.append(abs(scores[range(len(scores)), tokens[start:]].sum().item() - logprob))
            assert greedy == (scores.argmax(1).tolist() == tokens[start:])
    print(f"The harness: {len(errors)} log-likelihoods, within {max(errors):.1g} of transformers'.")
    assert max(errors) < 1e-3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as the server names it")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    check_litellm(args.model, args.url)
    check_harness(args.model, args.url)
