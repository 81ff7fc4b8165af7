"""Models with experts and with recurrent state, token for token through faults in a real server."""

import pytest

from tests.support import models
from tests.support.server import Server

pytestmark = pytest.mark.slow

PROMPTS = [models.random_tokens(20 + 30 * n, n) for n in range(2)]
ANSWER = 120


def test_a_killed_worker_changes_no_token(tmp_path):
    folder = models.write_model(tmp_path, "qwen3-moe")
    flags = ["-tp", 2, "--enable-expert-parallel", "--no-standby", "--step-timeout", 4]
    with Server(folder, *flags) as server:
        streams = [server.stream(prompt=p, temperature=0, max_tokens=ANSWER) for p in PROMPTS]
        streams[0].reach(3)
        server.signal("worker", "SIGKILL")
        assert streams[0].is_alive()
        for stream, prompt in zip(streams, PROMPTS, strict=True):
            assert stream.result() == models.reference_answer(folder, prompt, ANSWER)
        assert len(server.status()["incidents"]) == 1


def test_recurrent_state_outlives_a_killed_and_a_hung_worker(tmp_path):
    folder, length = models.write_model(tmp_path, "qwen3.5"), 300
    with Server(folder, "--step-timeout", 4) as server:
        server.until_ready()
        streams = [server.stream(prompt=p, temperature=0, max_tokens=length) for p in PROMPTS]
        for reached, signal in (60, "SIGKILL"), (150, "SIGSTOP"):
            streams[0].reach(reached)
            server.signal("worker", signal)
            assert streams[0].is_alive()
        for stream, prompt in zip(streams, PROMPTS, strict=True):
            tokens = stream.result()
            logits = models.reference_logits(folder, prompt + tokens[:-1])[len(prompt) - 1 :]
            assert len(tokens) == length and tokens == logits.argmax(1).tolist()
        assert len(server.until_idle()["incidents"]) == 2
        # The answer's last snapshot is at 320, and the faults left it in the prefix cache.
        reply = server.complete(prompt=prompt + tokens, max_tokens=1).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 320
