"""Claude Code and Codex each finish a turn with a tool call.

    npm install --prefix /tmp/agents @anthropic-ai/claude-code @openai/codex
    unshare --map-root-user --net python -m benchmarks.coding_agents /tmp/agents

They run with an empty home and environment, in a network namespace with only loopback (it needs
iproute2). The routes, templates and readers are the real ones. The tokens are scripted below them,
since no small model can write these agents' calls.
"""

import argparse
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.models import write_model
from tests.support.scripted import SILENCE, call, scripted_server

CONTEXT = 400_000  # The tokenizer has a token for each byte.
NOTE, ANSWER = "The password is swordfish.", "I have read the note."
CODEX_CONFIG = """\
model = "tiny"
model_provider = "stillup"
model_context_window = {context}
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
features.apps = false

[model_providers.stillup]
name = "Stillup"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "STILLUP_API_KEY"
"""


def claude_code(modules, home, url):
    [program] = modules.glob("@anthropic-ai/claude-code-linux-*/claude")
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "key",
        "ANTHROPIC_MODEL": "tiny",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "tiny",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
        "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK": "1",  # It would hide a broken stream.
    }
    return [program, "--bare", "-p"], environment, call("Read", file_path=str(home / "note.txt"))


def codex(modules, home, url):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(context=CONTEXT, url=url))
    command = [shutil.which("node"), modules / "@openai/codex/bin/codex.js", "exec"]
    command.append("--skip-git-repo-check")
    return command, {"STILLUP_API_KEY": "key"}, call("exec_command", cmd="cat note.txt")


def check(agent, modules, server, home):
    (home / "note.txt").write_text(NOTE)
    command, environment, reading = agent(modules, home, str(server.http.base_url).rstrip("/"))
    server.engine.reset()
    server.will_say(SILENCE, "<think>I should read it.</think>", SILENCE, f"Reading.\n{reading}")
    server.will_say(ANSWER)
    done = subprocess.run(
        [*command, "Read note.txt."],
        env=environment | {"HOME": str(home), "PATH": os.defpath},
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and ANSWER in done.stdout, done.stdout + done.stderr
    assert NOTE in server.prompt, server.prompt[-2000:]
    first, second = (submission.prompt for submission in server.engine.submissions)
    assert second[: len(first)] == first, "The second turn would miss the prefix cache."
    print(f"{agent.__name__}: read the note, and kept its first {len(first)} prompt tokens.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where npm installed the two")
    modules = parser.parse_args().prefix.absolute() / "node_modules"
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run it in a network namespace of its own, as above")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"), "llama")
        with scripted_server(model, CONTEXT, api_key="key") as server:
            for agent in claude_code, codex:
                (home := Path(scratch, agent.__name__)).mkdir()
                check(agent, modules, server, home)


if __name__ == "__main__":
    main()
