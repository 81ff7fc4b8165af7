"""What an operator sees: the key, metrics, alerts, the status page and its terminal twin."""

import os
import re
import shutil
from importlib import metadata

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from serve_app.cli.commands import main
from tests.support import models
from tests.support.server import ROOT, Server, wait_for

pytestmark = pytest.mark.slow

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--root-path", "/llm", "--allowed-origins", '["https://app.example"]']
    flags += ["--served-model-name", MARKUP, "--uvicorn-log-level", "info"]
    flags += ["--enable-log-requests", "--scheduling-policy", "priority"]
    env = {"VLLM_API_KEY": KEY, "STILLUP_TENANT_KEYS": '{"search": "its-own-key"}'}
    with Server(tiny, *flags, env=env) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.mark.parametrize("prefix", ["", "/llm"])
@pytest.mark.parametrize("header", ["", "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY}x"])
def test_only_the_page_and_the_probes_need_no_key(server, prefix, header):
    def status(method, path):
        response = server.http.request(method, prefix + path, headers={"Authorization": header})
        assert response.status_code == 200 or response.json()["error"]["code"] == "invalid_api_key"
        return response.status_code

    assert {status("GET", path) for path in ("/", "/health", "/metrics")} == {200}
    assert status("GET", "/load") == status("GET", "/ping") == status("POST", "/ping") == 200
    assert {status("GET", path) for path in ("/status", "/v1/models", "/health/x", "/x")} == {401}
    assert {status("POST", path) for path in ("/v1/completions", "/tokenize")} == {401}


def test_logs_have_neither_key_nor_prompt(server, capsys):
    assert server.http.post("/llm/v1/completions", json={"prompt": "my secret"}).status_code == 200
    server.until(lambda _: "POST" in server.log)
    main(["plan", "model", "--api-key", KEY, "--yaml"])
    assert KEY not in server.log + capsys.readouterr().out and "my secret" not in server.log


@pytest.mark.parametrize(("origin", "status"), [("https://app.example", 200), ("https://x.y", 400)])
def test_a_browser_may_ask_first_without_a_key(server, origin, status):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    url = f"{server.http.base_url}/v1/completions"
    assert httpx.options(url, headers=headers, trust_env=False).status_code == status


def test_metrics_count_what_happened(server):
    before = server.metrics()
    for _ in range(2):
        server.stream(prompt=models.random_tokens(40, 8), max_tokens=10).result()
    after = server.metrics()
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 20,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 18,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_inference_time_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_max_num_generation_tokens_sum": 20,
        "request_params_max_tokens_sum": 20,
        "request_params_n_sum": 2,
        "request_prefill_kv_computed_tokens_sum": 48,
        "prompt_tokens_cached_total": 32,
        "iteration_tokens_total_sum": 48 + 18,
    }
    grown = {name: sum(after[f"vllm:{name}"]) - sum(before[f"vllm:{name}"]) for name in expected}
    assert grown == expected
    idle = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert all(after[f"vllm:{name}"] == [0] for name in (*idle, "num_preemptions_total"))
    assert after["vllm:cache_config_info"] == [1]


def test_a_tenants_request_can_be_followed(server):
    def ask(key, **fields):
        body = {"prompt": models.random_tokens(40, 9), "max_tokens": 3, "ignore_eos": True} | fields
        return server.http.post(
            "/llm/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"}
        )

    replies = [ask(key, priority=-1).json() for key in (KEY, "its-own-key", "its-own-key")]
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached == [0, 0, 32] and ask("its-own-key", n=0).status_code == 400
    [line] = wait_for(lambda: re.findall(f".*{replies[2]['id']}.*", server.log))
    [engine] = server.status()["engines"]
    assert 'tenant="search"' in line and f'engines="{engine["replica"]}"' in line
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    counted = {
        (sample.name, sample.labels.get("handler"), sample.labels.get("code")): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("tenant") == "search"
    }
    assert counted == {
        ("http_requests_total", "/v1/completions", "200"): 2,
        ("http_requests_total", "/v1/completions", "400"): 1,
        ("stillup:tenant_requests_total", None, None): 2,
        ("stillup:tenant_prompt_tokens_total", None, None): 80,
        ("stillup:tenant_prompt_tokens_cached_total", None, None): 32,
        ("stillup:tenant_generation_tokens_total", None, None): 6,
    }
    assert server.http.get("/load").json() == {"server_load": 0}
    assert server.http.get("/version").json() == {"version": metadata.version("stillup")}


def test_the_alerts_name_real_metrics(server):
    [group] = yaml.safe_load((ROOT / "configs/prometheus/alerts.yaml").read_text())["groups"]
    named = {name for rule in group["rules"] for name in re.findall(r"\w+:\w+", rule["expr"])}
    assert named and named <= server.metrics().keys()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(server):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, asked, errors = browser.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(f"{server.http.base_url}/llm")
        expect(page.locator("#state")).to_have_text("locked")
        page.get_by_label("API key").fill(KEY)
        page.get_by_text("Unlock").click()
        expect(page.locator("#standby")).to_have_text("ready")
        expect(page.locator("#actors")).to_contain_text("torch")

        page.get_by_label("Message").fill(MARKUP)
        page.get_by_text("Send").click()
        expect(page.locator("#chat .assistant")).not_to_be_empty()
        os.kill(server.pids("worker")[0], 9)
        expect(page.locator("#incidents")).to_contain_text("promoted the standby")
        expect(page.locator("#send")).to_be_enabled()
        expect(page.locator("#chat .user")).to_have_text(MARKUP)
        expect(page.locator("#model")).to_have_text(MARKUP)
        assert not page.locator("img, .error").count() and not errors
        assert all(url.startswith(f"{server.http.base_url}/llm") for url in asked)
    assert server.metrics()["stillup:pause_seconds_count"] == [1]


def test_status_in_a_terminal(server, capsys):
    with pytest.raises(SystemExit, match=r"401.*Give --api-key"):
        main(["status", "--port", str(server.port)])
    main(["status", f"127.0.0.1:{server.port}/llm/", "--api-key", KEY])
    shown = capsys.readouterr().out
    assert f"{MARKUP}: serving" in shown and str(server.pids("scheduler")[0]) in shown
