import pytest

from tests.support.server import Server, free_port


@pytest.fixture(scope="package")
def shared_server(tiny):
    flags = ["--served-model-name", "tiny", "alias", "--num-gpu-blocks-override", 512]
    flags += ["--max-num-seqs", 32, "--max-queued-requests", 32, "--no-standby"]
    flags += ["--api-server-count", 2, "--enable-lora", "--allow-runtime-lora-updating"]
    # Traffic between its own processes must not heed this.
    dead_proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    with Server(tiny, *flags, env=dead_proxy) as server:
        yield server


@pytest.fixture(scope="package")
def server(shared_server):
    return shared_server
