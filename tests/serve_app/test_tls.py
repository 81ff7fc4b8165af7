"""HTTPS at the ingresses' own door, and the options that go to Serve's proxy."""

import asyncio
import shutil
import ssl
import subprocess

import httpx
import pytest
import yaml

from contracts.errors import StartupError
from contracts.settings import Settings
from serve_app import build_app
from serve_app.cli.plan_command import serve_config
from serve_app.front_door import tls
from tests.serve_app.test_front_door import Door

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

PAIR = {"ssl_certfile": "server.crt", "ssl_keyfile": "server.key"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={0} {1} "
    new += "-addext subjectAltName=IP:127.0.0.1 -keyout {0}.key -out {0}.crt"
    for name, lock in ("server", "-nodes"), ("client", "-nodes"), ("locked", "-passout pass:word"):
        subprocess.run(new.format(name, lock).split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def answers(settings, client=None, scheme="https"):
    context = ssl.create_default_context(cafile="server.crt")
    if client:
        context.load_cert_chain(f"{client}.crt", f"{client}.key")

    async def scenario():
        door = Door()
        listener = door.listen(**settings)
        try:
            async with httpx.AsyncClient(verify=context, trust_env=False, timeout=60) as http:
                url = f"{scheme}://127.0.0.1:{door.address[1]}"
                return (await http.post(url, content="echo")).text == "echo"
        except (httpx.TransportError, ssl.SSLError):
            return False
        finally:
            await listener.stop()

    tls.check_files(Settings(model="any", **settings))
    return asyncio.run(scenario())


def test_the_door_speaks_only_https():
    assert answers(PAIR) and not answers(PAIR, scheme="http")


def test_a_client_can_be_made_to_show_a_certificate():
    settings = PAIR | {"ssl_ca_certs": "client.crt", "ssl_cert_reqs": 2}
    assert [answers(settings, name) for name in ("client", "server", None)] == [True, False, False]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"ssl_keyfile": "server.key"}, "ssl_keyfile needs ssl_certfile"),
        (PAIR | {"ssl_keyfile": "client.key"}, "a certificate and its key"),
        (PAIR | {"ssl_certfile": "absent.crt"}, "No such file"),
        ({"ssl_certfile": "locked.crt", "ssl_keyfile": "locked.key"}, "has a password"),
        (PAIR | {"ssl_cert_reqs": 2}, "needs ssl_ca_certs"),
        (PAIR | {"ssl_ca_certs": "client.key"}, "ssl_ca_certs must be"),
        (PAIR | {"ssl_ciphers": "none"}, "ssl_ciphers must be"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(given, words):
    with pytest.raises(StartupError, match=words):
        tls.check_files(Settings(model="any", **given))


def test_serves_proxy_gets_what_it_can_do_and_the_rest_is_refused(folder):
    config = yaml.safe_load(serve_config(Settings(model="any", **PAIR), "127.0.0.1", 8000))
    assert config["http_options"]["ssl_keyfile"] == str(folder / "server.key")
    assert config["applications"][0]["args"] == {"model": "any"}
    with pytest.raises(StartupError, match="go under http_options"):
        build_app({"model": "any"} | PAIR)
    with pytest.raises(StartupError, match="has no ssl_cert_reqs"):
        tls.serve_options(Settings(model="any", ssl_cert_reqs=2, **PAIR))
