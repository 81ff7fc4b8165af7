"""Time `flood` through a server, and then its prompts through `LLM.generate`.

    python -m benchmarks.python_api MODEL [the flags of stillup serve]

Each gets an engine of its own, and the same warm-up.
"""

import asyncio
import random
import shlex
import sys
import tempfile
import time

from benchmarks import compare
from benchmarks.workloads import WORKLOADS, uniform
from serve_app.cli.commands import engine_parser
from serve_app.cli.flags import given_settings
from stillup import LLM, SamplingParams


def tokens_per_second(llm, load):
    prompts = [body["prompt"] for body in load.bodies]
    params = SamplingParams(max_tokens=load.bodies[0]["max_tokens"], ignore_eos=True)
    began = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - began
    return sum(len(output.outputs[0].token_ids) for output in outputs) / seconds


def flood_from_python(llm):
    for _ in range(2):
        tokens_per_second(llm, uniform(64, 128, 256, 16, random.Random()))
    return tokens_per_second(llm, WORKLOADS["flood"](random.Random("flood")))


def main(words):
    flags = engine_parser("serve", __doc__).read(words)
    command = shlex.join([sys.executable, "-m", "serve_app", "serve", *words])
    with tempfile.NamedTemporaryFile("w", suffix=".log", delete=False) as log:
        served = asyncio.run(compare.run(f"http://127.0.0.1:{flags.port}", command, log, ["flood"]))
    with LLM(**given_settings(flags)) as llm:
        rate = flood_from_python(llm)
    print(f"Tokens a second: {served['flood']['out_tok_s']} over HTTP, {rate:.1f} from Python.")


if __name__ == "__main__":
    main(sys.argv[1:])
