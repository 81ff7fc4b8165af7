"""The status page in Chromium, against a mock server that can be told to fail."""

import json
import re
import shutil
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.server import ROOT, wait_for

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
]

WORKER = {"rank": 0, "node": "10.128.100.200", "pid": 4194301, "device": "cuda:0"}
INCIDENT = {"time": "2026-01-02T03:04:05Z", "action": "promoted the standby", "pause_ms": 194}
MODEL = "/models/" + "a_long_name_with_no_place_to_break_" * 2
LOAD = {"requests": {"running": 7, "waiting": 3}, "kv": {"total_blocks": 100, "used_blocks": 25}}
GPUS = {"used": 2, "wanted": 3}
STATUS = {
    "state": "serving",
    "reason": None,
    "models": [{"model": MODEL}, {"model": "idle"}],
    "engines": [{"model": MODEL, "replica": "abcd1234", "state": "serving", "gpus": GPUS, **LOAD}],
    "replica": "one",
    "actors": [
        {"role": "kv_manager", **WORKER},
        {"role": "standby", "attention": "vllm_flash_attn", **WORKER},
    ],
    "prefills": [{"computed": 1, "tokens": 2}],
    "drafts": {"rounds": 2, "verified": 8, "accepted": 6},
    **LOAD,
    "incidents": [{"cause": "worker 0 failed: " + "CUDA_ERROR_ILLEGAL_ADDRESS" * 3, **INCIDENT}],
}
FULL = {"error": {"message": "The context is full.", "code": "context_length_exceeded"}}


def delta(content, finish_reason=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish_reason}]}


class Mock(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.key, self.stopped, self.tokens_a_second = None, False, 0
        self.refusal = None  # a status and a body, for every route but the page
        self.events, self.endless = [delta("Hi.", "stop")], False
        self.conversations, self.models, self.client_left = [], [], threading.Event()


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def admits(self):
        mock, given = self.server, self.headers.get("Authorization", "").encode("latin-1")
        if mock.stopped:
            return False
        if mock.key and given != f"Bearer {mock.key}".encode():
            self.reply(401, {"error": {"message": "The API key is missing or wrong."}})
            return False
        if mock.refusal:
            self.reply(*mock.refusal)
            return False
        return True

    def do_GET(self):
        if self.path == "/":
            self.reply(200, (ROOT / "serve_app/api/status.html").read_text())
        elif self.admits():
            generated = int(self.server.tokens_a_second * time.monotonic())
            self.reply(200, STATUS | {"tokens": {"generated": generated}})

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.conversations.append([message["content"] for message in body["messages"]])
        mock.models.append(body["model"])
        if self.admits():
            self.reply(200, "".join(f"data: {json.dumps(event)}\n\n" for event in mock.events))
            if mock.endless:
                with suppress(ConnectionError):
                    self.rfile.read()
                mock.client_left.set()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def mock():
    with Mock() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def page(browser, mock):
    with browser.new_page(viewport={"width": 390, "height": 844}, locale="en-US") as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://127.0.0.1:{mock.server_port}/")
        expect(page.locator("#state")).to_have_text("serving")
        yield page
        assert not errors


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_label(label).press("Enter")


def ask(page, text):
    enter(page, "Message", text)
    expect(page.locator("#send")).to_be_enabled()


def test_a_wrong_key_is_told_so_and_the_right_one_may_be_any_text(page, mock):
    mock.key = "sésame\u2019s"
    expect(page.locator("#state")).to_have_text("locked")
    expect(page.get_by_role("alert")).to_be_empty()
    for key, hint in [("wrong", r"\.$"), ("\u201csesame", "\u201c"), ("a\x01b", "u0001")]:
        enter(page, "API key", key)
        expect(page.get_by_role("alert")).to_have_text(re.compile(f"That key is wrong.*{hint}"))
        expect(page.locator("#state")).to_have_text("locked")
    enter(page, "API key", f" {mock.key} ")
    expect(page.locator("#state")).to_have_text("serving")
    expect(page.locator("#unlock")).to_be_hidden()


@pytest.mark.parametrize(
    ("field", "value", "shown"),
    [
        ("stopped", True, "unreachable"),
        ("key", "changed", "locked"),
        ("refusal", (503, {"error": {"message": "Loading."}}), "unavailable Loading."),
        ("refusal", (502, "<h1>Bad Gateway</h1>"), "unavailable The server answered with HTTP 502"),
    ],
)
def test_no_figure_outlives_the_server(page, mock, field, value, shown):
    live = ["0", "7", "3", "25.0%", "50%", "75%", "ready"]
    expect(page.locator("dd")).to_have_text(live)
    setattr(mock, field, value)
    expect(page.locator("header")).to_contain_text(shown)
    expect(page.locator("dd")).to_have_text(["\u2013"] * len(live))
    expect(page.locator("#actors")).to_be_empty()
    setattr(mock, field, None)
    expect(page.locator("dd")).to_have_text(live)
    assert page.locator("#history").get_attribute("d").count("M") == 2  # the graph has a gap


def test_every_model_and_engine_is_shown_and_the_chat_asks_the_chosen_model(page, mock):
    cells = [
        MODEL,
        "abcd1234",
        "serving on 2 of 3 GPUs",
        "7",
        "3",
        "25.0%",
        "idle",
        "",
        "no engine",
    ]
    expect(page.locator("#engines td")).to_have_text(cells)
    page.get_by_label("Model").select_option("idle")
    ask(page, "Hello")
    assert mock.models == ["idle"]


def test_the_graph_has_a_title_and_a_scale_that_fits(page, mock):
    expect(page.locator("figcaption")).to_contain_text("Tokens a second")
    expect(page.locator("#times")).to_contain_text("60 s ago")
    mock.tokens_a_second = 2500
    page.reload()
    expect(page.locator("#rate")).to_have_text(re.compile(r"\d,\d{3}"))
    rate, top, path = page.evaluate(
        "[$('rate').textContent, $('top').textContent, $('history').getAttribute('d')]"
    )
    rate, top = (int(figure.replace(",", "")) for figure in (rate, top))
    height = 1 - float(path.rpartition(",")[2]) / 100
    assert top % 1000 == 0 and height == pytest.approx(rate / top, abs=0.02)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("refusal", (400, FULL), "The context is full. Press New chat"),
        ("refusal", (502, "<h1>Bad Gateway</h1>"), "HTTP 502"),
        ("events", [delta("Half"), {"error": {"message": "It broke."}}], "It broke."),
        ("events", [delta("Half")], "connection to the server was lost"),
        ("stopped", True, "connection to the server was lost"),
    ],
)
def test_an_error_in_a_full_chat_is_in_view_and_keeps_the_text(page, mock, field, value, message):
    long_answer = "A line.\n" * 30
    mock.events = [delta(long_answer, "stop")]
    ask(page, "First")
    working = getattr(mock, field)
    setattr(mock, field, value)
    ask(page, "Second")
    expect(page.locator(".error")).to_contain_text(message)
    expect(page.locator(".error")).to_be_in_viewport(ratio=0.95)
    expect(page.get_by_label("Message")).to_have_value("Second")
    setattr(mock, field, working)
    ask(page, "Third")
    assert mock.conversations[-1] == ["First", long_answer, "Third"]


def test_stop_ends_the_request_and_keeps_what_was_said(page, mock):
    mock.events, mock.endless = [delta("Once upon")], True
    enter(page, "Message", "A story")
    expect(page.locator(".assistant")).to_have_text("Once upon")
    enter(page, "Message", "Too soon")
    page.get_by_role("button", name="Stop").click()
    wait_for(mock.client_left.is_set)
    expect(page.get_by_label("Message")).to_have_value("Too soon")
    mock.events, mock.endless = [delta(" a time", "length")], False
    ask(page, "Go on")
    assert mock.conversations == [["A story"], ["A story", "Once upon", "Go on"]]
    expect(page.locator(".note, .error")).to_contain_text(["Stopped", "token limit"])


def test_a_new_chat_forgets_all_even_in_mid_answer(page, mock):
    ask(page, "First")
    mock.events, mock.endless = [delta("Once upon")], True
    enter(page, "Message", "A story")
    expect(page.locator("#chat")).to_contain_text("Once upon")
    page.get_by_role("button", name="New chat").click()
    wait_for(mock.client_left.is_set)
    expect(page.locator("#send")).to_be_enabled()
    expect(page.locator("#chat")).to_be_empty()
    mock.events, mock.endless = [delta("Hi.", "stop")], False
    ask(page, "Afresh")
    assert mock.conversations[-1] == ["Afresh"]


def test_nothing_scrolls_sideways_on_a_phone(page):
    ask(page, "x" * 200)
    too_wide = "(all) => all.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.outerHTML)"
    assert page.locator("html, section, #chat").evaluate_all(too_wide) == []


# The text's colour, and its ancestors' backgrounds painted over each other.
COLOURS = """(element) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d"), ancestors = [];
  const paint = (colour) => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    return [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  };
  for (let at = element; at; at = at.parentElement) ancestors.unshift(at);
  const behind = ancestors.map((at) => paint(getComputedStyle(at).backgroundColor)).at(-1);
  return [behind, paint(getComputedStyle(element).color)];
}"""


def luminance(colour):
    shares = [channel / 255 for channel in colour]
    red, green, blue = (s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_text_has_the_contrast_that_wcag_asks_for(page, mock):
    mock.events = [FULL]
    ask(page, "Hello")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        for selector in (".error", "#refusal", ".thought", "#state", "dt", "th", "#top"):
            darker, lighter = sorted(map(luminance, page.locator(selector).first.evaluate(COLOURS)))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (scheme, selector)
