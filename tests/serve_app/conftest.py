import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def shared_server(tiny):
    flags = ["--served-model-name", "tiny", "alias", "--num-gpu-blocks-override", 512]
    with Server(
        tiny, *flags, "--max-num-seqs", 32, "--max-queued-requests", 32, "--no-standby"
    ) as server:
        yield server


@pytest.fixture(scope="package")
def server(shared_server):
    return shared_server
