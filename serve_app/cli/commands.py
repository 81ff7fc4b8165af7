"""The `stillup` command."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from contracts.errors import RequestError, StartupError
from contracts.logs import configure_logging
from contracts.model_list import parse_models
from contracts.settings import key_from_environment, parse_settings
from serve_app.cli.flags import Parser, given_settings, port, size


class _PrintVersion(argparse.Action):
    """argparse's own needs the version beforehand, and a bare checkout has none to look up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"stillup {importlib.metadata.version('stillup')}")
        parser.exit()


def main(words: Sequence[str] | None = None) -> None:
    commands = {"serve": _serve, "plan": _plan, "status": _status, "run-batch": _run_batch}
    top = argparse.ArgumentParser(
        prog="stillup", description="An LLM inference server whose streams survive faults."
    )
    top.add_argument("command", choices=commands, help="see `stillup COMMAND --help`")
    top.add_argument("-v", "--version", action=_PrintVersion, nargs=0, help="show the version")
    words = sys.argv[1:] if words is None else words
    try:
        commands[top.parse_args(words[:1]).command](words[1:])
    except (StartupError, RequestError) as error:
        sys.exit(f"stillup: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def engine_parser(command: str, description: str) -> Parser:
    """These commands take the same flags, so that one launch line suits them all."""
    parser = Parser(f"stillup {command}", description)
    parser.add_argument("--host", default="127.0.0.1", help="Default: %(default)s.")
    parser.add_argument("--port", type=port, default=8000, help="Default: %(default)s.")
    parser.add_argument(
        "--ray-address",
        default=os.environ.get("RAY_ADDRESS"),
        help="The cluster to join. Default: RAY_ADDRESS, or a private Ray on this host.",
    )
    parser.add_settings()
    return parser


def _serve(words: Sequence[str]) -> None:
    from serve_app.cli.serve_command import serve_until_stopped

    flags = engine_parser("serve", "Serve a model with OpenAI's interface.").read(words)
    configure_logging("Command", sys.stdout)
    serve_until_stopped(
        parse_models(given_settings(flags)), flags.host, flags.port, flags.ray_address
    )


def _plan(words: Sequence[str]) -> None:
    from serve_app.cli import plan_command
    from serve_app.embeddings.selection import check_encoder, is_encoder
    from serve_app.front_door import tls

    parser = engine_parser("plan", "Show each GPU's shard, memory and attention. Loads no weights.")
    parser.add_argument("--gpus", help="GPUs to plan for, such as 4x2080ti:22 or a100:80,v100:32.")
    parser.add_argument(
        "--request-len",
        type=size,
        metavar="TOKENS",
        help="Count the requests of this many tokens, prompt and answer, that fit at once.",
    )
    parser.add_argument("--yaml", action="store_true", help="Print the equivalent Serve config.")
    flags = parser.read(words)
    if flags.models is not None:
        raise StartupError("Plan one model at a time: name it in place of the list of models.")
    values = given_settings(flags)
    if flags.gpus and not (values["tensor_parallel_size"] or values["pipeline_parallel_size"]):
        replication = {name: values[name] for name in ("model", "data_parallel_size")}
        engines = parse_settings(replication).data_parallel_size
        values |= plan_command.parallelism_for(plan_command.imagined_gpus(flags.gpus), engines)
    settings = parse_settings(values)
    if not (flags.yaml or flags.ray_address):
        tls.check_files(settings)
    if flags.yaml:
        print(plan_command.serve_config(settings, flags.host, flags.port), end="")
    elif is_encoder(settings):
        check_encoder(settings)
        print(
            f"{settings.model} is an embedding model or a reranker, with no shards or KV to plan."
        )
    else:
        plan_command.print_plan(plan_command.plan_for(settings, flags.gpus), flags.request_len)


def _run_batch(words: Sequence[str]) -> None:
    from serve_app.offline.batch import run_batch
    from serve_app.offline.client import OfflineEngine

    parser = engine_parser("run-batch", "Answer a file of requests in OpenAI's batch format.")
    parser.add_argument("-i", "--input-file", type=Path, help="JSONL, with a request on each line.")
    parser.add_argument("-o", "--output-file", type=Path, help="Gains the rows that it lacks.")
    flags = parser.read(words)
    if not (flags.input_file and flags.output_file):
        raise StartupError("Name the requests' file with -i, and the results' with -o.")
    models = parse_models(given_settings(flags))
    longest_line = int(models[0].max_body_mib * 2**20)
    start_engine = partial(OfflineEngine, models, flags.ray_address)
    run_batch(
        flags.input_file.expanduser(), flags.output_file.expanduser(), longest_line, start_engine
    )


def _status(words: Sequence[str]) -> None:
    from serve_app.cli import status_command

    parser = Parser("stillup status", "Show a running server's actors, load and incidents.")
    parser.add_argument("url", nargs="?", help="Default: made of --host and --port.")
    parser.add_argument("--host", default="127.0.0.1", help="Default: %(default)s.")
    parser.add_argument("--port", type=port, default=8000, help="Default: %(default)s.")
    parser.add_argument(
        "--api-key",
        default=key_from_environment(),
        help="Default: STILLUP_API_KEY or VLLM_API_KEY.",
    )
    flags = parser.read(words)
    status_command.show(flags.url or f"http://{flags.host}:{flags.port}", flags.api_key)
