import pytest

from tests.support.scripted import scripted_server


@pytest.fixture
def scripted(tiny):
    with scripted_server(tiny) as server:
        yield server
        assert not server.engine.playing, "a request was left open"
