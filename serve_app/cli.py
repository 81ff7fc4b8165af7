"""The `stillup` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from contracts.errors import StartupError
from contracts.settings import parse_settings
from serve_app.flags import Parser, add_settings, given_settings


def main(words: Sequence[str] | None = None) -> None:
    commands = {"serve": _serve}
    top = argparse.ArgumentParser(
        prog="stillup", description="An LLM inference server whose streams survive faults."
    )
    top.add_argument("command", choices=commands, help="see `stillup COMMAND --help`")
    words = sys.argv[1:] if words is None else words
    try:
        commands[top.parse_args(words[:1]).command](words[1:])
    except StartupError as error:
        sys.exit(f"stillup: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def serve_parser() -> Parser:
    parser = Parser(prog="stillup serve", description="Serve a model with OpenAI's interface.")
    parser.add_argument("--host", default="127.0.0.1", help="Default: %(default)s.")
    parser.add_argument("--port", type=int, default=8000, help="Default: %(default)s.")
    parser.add_argument(
        "--ray-address",
        default=os.environ.get("RAY_ADDRESS"),
        help="The cluster to join. Default: RAY_ADDRESS, or a private Ray on this host.",
    )
    add_settings(parser)
    return parser


def _serve(words: Sequence[str]) -> None:
    from serve_app.launch import serve_until_stopped

    flags = serve_parser().read(words)
    settings = parse_settings(given_settings(flags))
    serve_until_stopped(settings, flags.host, flags.port, flags.ray_address)
