"""Tenants' keys and priorities, in every dialect."""

import pytest

from contracts.errors import StartupError
from contracts.settings import parse_settings
from tests.support.scripted import ASKING, scripted_server

TENANTS = {"search": ["old", "new"], "batch": "bulk"}


@pytest.fixture(scope="module")
def server(tiny):
    settings = {"api_key": "plain", "tenant_keys": TENANTS, "scheduling_policy": "priority"}
    with scripted_server(tiny, **settings) as server:
        yield server


def post(server, way, key, **fields):
    path, body = ASKING[way]
    response = server.http.post(path, json=body | fields, headers={"x-api-key": key})
    assert response.status_code == 200, response.text
    return server.submission


@pytest.mark.parametrize("way", ASKING)
def test_the_scheduler_gets_the_tenant_its_own_salt_and_the_priority(server, way):
    sent = [post(server, way, key, priority=-3) for key in ("old", "new", "bulk", "plain")]
    assert [submission.tenant for submission in sent] == ["search", "search", "batch", "default"]
    assert {submission.priority for submission in sent} == {-3}
    old, new, bulk, plain = (submission.cache_salt for submission in sent)
    assert old == new and len({old, bulk, plain}) == 3


def test_a_cache_salt_divides_a_tenant_and_does_not_lead_into_another(server):
    asked = [("old", ""), ("old", "a"), ("plain", "a"), ("plain", "search"), ("plain", "ýsearchý")]
    salts = {post(server, "chat", key, cache_salt=salt).cache_salt for key, salt in asked}
    assert len(salts) == len(asked)


@pytest.mark.parametrize("way", ASKING)
def test_a_priority_is_refused_unless_the_server_schedules_by_it(scripted, way):
    path, body = ASKING[way]
    refused = scripted.http.post(path, json=body | {"priority": 1})
    assert refused.status_code == 400 and "--scheduling-policy priority" in refused.text
    assert post(scripted, way, "", priority=0).priority == 0


def test_stored_responses_belong_to_the_tenant_whichever_key_it_uses(server):
    stored = server.openai.with_options(api_key="old").responses.create(model="tiny", input="Hi")
    found = {
        key: server.http.get(f"/v1/responses/{stored.id}", headers={"x-api-key": key}).status_code
        for key in ("new", "bulk", "plain", "search")
    }
    assert found == {"new": 200, "bulk": 404, "plain": 404, "search": 401}


def test_tenants_alone_lock_the_server_and_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("STILLUP_TENANT_KEYS", '{"search": " sesame "}')
    settings = parse_settings({"model": "any"})
    assert settings.needs_key and "sesame" not in repr(settings)
    assert [key.get_secret_value() for key in settings.tenant_keys["search"]] == ["sesame"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("search=sesame", "write it as JSON"),
        ('["sesame"]', "write it as JSON"),
        ({"open sesame": "a"}, "a name is up to"),
        ({"a": "sesame", "b": ["sesame "]}, "given twice"),
        ({"a": "sesame", "b": []}, "needs a key"),
        ({"a": "sesame", "b": " "}, "needs a key"),
        ({"a": "sesame", "b": 83}, "in quotes"),  # YAML reads 0123 so
    ],
)
def test_a_mistake_in_the_keys_is_named_without_showing_any(given, words):
    with pytest.raises(StartupError, match=words) as raised:
        parse_settings({"model": "any", "tenant_keys": given})
    assert "sesame" not in str(raised.value)
