import pytest

from tests.support.scripted import scripted_server


@pytest.fixture(scope="package")
def shared_scripted(tiny):
    with scripted_server(tiny) as server:
        yield server


@pytest.fixture
def scripted(shared_scripted):
    shared_scripted.engine.reset()
    yield shared_scripted
    assert not shared_scripted.engine.playing, "a request was left open"
