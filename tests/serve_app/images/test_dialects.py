"""Images in each dialect reach the engine as the model's own processor would place them."""

import asyncio
import base64
import io
from itertools import accumulate

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from contracts.errors import RequestError
from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.python.generation import generate
from serve_app.images import loader, sources
from serve_app.images.decoding import decode
from serve_app.images.loader import ImageLoader
from stillup.images import image_urls, with_image_urls
from tests.support import models
from tests.support.local_engine import LocalEngine
from tests.support.scripted import SILENCE, events_of, scripted_engine, scripted_server
from tests.support.vision import IMAGE, Seeing, data_url, file_of, image_part, picture

FIRST, SECOND = picture(), picture(40, 88, seed=1)
ASKED = "<s>user\nLook:{}What is it?</s><s>assistant\n"
AFTER_CALLS = "<s>user\nGo</s><s>assistant\nab</s><s>tool\nShot:{}</s><s>tool\n{}</s><s>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Seeing(tmp_path_factory.mktemp("seeing"), "qwen3.5")


@pytest.fixture(scope="module")
def server(model):
    with scripted_server(model.folder, context=600, limit_mm_per_prompt={"image": 3}) as server:
        yield server


def text(words, kind="text"):
    return {"type": kind, "text": words}


def block(image):
    data = base64.b64encode(file_of(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def input_image(image):
    return {"type": "input_image", "image_url": data_url(file_of(image)), "detail": "auto"}


def check(model, engine, prompt, pictures):
    submission = engine.submissions[-1]
    expected = model.request(engine.model.tower, prompt, pictures)
    assert (submission.prompt, submission.images) == expected


def test_chat_completions(model, server):
    messages = [
        {"role": "user", "content": [text("Look:"), image_part(FIRST), text("What is it?")]}
    ]
    reply = server.openai.chat.completions.create(model="tiny", messages=messages, n=2)
    check(model, server.engine, ASKED, [FIRST])
    counted = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    assert reply.usage.prompt_tokens == counted == len(server.submission.prompt)


def test_results_that_come_out_of_order_keep_their_images(model, server):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [image_part(SECOND)]},
        {"role": "tool", "tool_call_id": "a", "content": [text("Shot:"), image_part(FIRST)]},
    ]
    server.openai.chat.completions.create(model="tiny", messages=messages)
    check(model, server.engine, AFTER_CALLS, [FIRST, SECOND])


def test_messages(model, server):
    messages = [{"role": "user", "content": [text("Look:"), block(FIRST), text("What is it?")]}]
    server.anthropic.messages.create(model="tiny", max_tokens=9, messages=messages)
    check(model, server.engine, ASKED, [FIRST])
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=messages)
    assert counted.input_tokens == len(server.submission.prompt)
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Shot:"), block(FIRST)]},
        {"type": "tool_result", "tool_use_id": "b", "content": [block(SECOND)]},
    ]
    turns = [("user", "Go"), ("assistant", calls), ("user", results)]
    messages = [{"role": role, "content": content} for role, content in turns]
    server.anthropic.messages.create(model="tiny", max_tokens=9, messages=messages)
    check(model, server.engine, AFTER_CALLS, [FIRST, SECOND])


def test_responses(model, server):
    content = [text("Look:", "input_text"), input_image(FIRST), text("What is it?", "input_text")]
    create = server.openai.responses.create
    first = create(model="tiny", input=[{"role": "user", "content": content}])
    check(model, server.engine, ASKED, [FIRST])
    create(model="tiny", input="And?", previous_response_id=first.id)
    check(model, server.engine, ASKED + "Hello.</s><s>user\nAnd?</s><s>assistant\n", [FIRST])
    outputs = {"a": [text("Shot:", "input_text"), input_image(FIRST)], "b": [input_image(SECOND)]}
    items = [{"role": "user", "content": "Go"}]
    items += [{"type": "function_call", "call_id": name, "name": name} for name in outputs]
    items += [{"type": "function_call_output", "call_id": n, "output": outputs[n]} for n in outputs]
    create(model="tiny", input=items)
    check(model, server.engine, AFTER_CALLS, [FIRST, SECOND])


def test_pillows_images_from_python(model):
    engine = scripted_engine(model.folder)
    content = [text("Look:"), {"type": "image_pil", "image_pil": FIRST}, text("What is it?")]
    chat = {"messages": [with_image_urls({"role": "user", "content": content})]}
    raw = {"prompt": [ASKED.format(model.placeholder)], "image_urls": image_urls({"image": FIRST})}
    for fields in (chat, raw):
        asyncio.run(generate(Dispatcher(engine), fields | {"request_id": "0"}))
        check(model, engine, ASKED, [FIRST])
    with pytest.raises(RequestError, match="for each of its 1 images"):
        asyncio.run(generate(Dispatcher(engine), raw | {"prompt": ["No place for it."]}))


def test_pillows_wide_samples_are_scaled_or_refused_as_a_files_are():
    def sent(image):
        [url] = image_urls({"image": image})
        return decode(base64.b64decode(url.partition(",")[2]))

    ramp = np.array([[0, 2**14, 2**15]])
    assert np.asarray(sent(Image.fromarray(ramp.astype(">u2"))))[0, :, 0].tolist() == [0, 64, 128]
    with pytest.raises(RequestError, match="8 or 16 bits"):
        sent(Image.fromarray(ramp.astype(np.float32)))
    with pytest.raises(RequestError, match="damaged"):
        sent(Image.open(io.BytesIO(file_of(FIRST)[:200])))


def test_a_background_response_does_not_go_on_from_another_image(server, monkeypatch):
    # The route reads the image, and then each ingress does.
    urls = iter([data_url(file_of(image)) for image in (FIRST, FIRST, picture(seed=2))])
    load = ImageLoader._load
    monkeypatch.setattr(ImageLoader, "_load", lambda self, url, salt: load(self, next(urls), salt))
    server.will_say("It is", SILENCE, RequestError("The ingress was lost.", 503))
    asked = {"input": [{"role": "user", "content": [input_image(FIRST)]}], "background": True}
    events = events_of(server.http.post("/v1/responses", json=asked | {"stream": True}))
    assert "an image was replaced" in events[-1]["response"]["error"]["message"]


@pytest.mark.parametrize("family", ["gemma3", "gemma-4-26b"])
def test_gemma_from_the_request_to_transformers_answer(tmp_path, family):
    model = Seeing(tmp_path, family)
    call = {"type": "tool_use", "id": "a", "name": "a", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(SECOND)]}
    turns = [("user", [text("Look:"), block(FIRST)]), ("assistant", [call]), ("user", [result])]
    with scripted_server(model.folder) as server:
        messages = [{"role": role, "content": content} for role, content in turns]
        server.anthropic.messages.create(model="tiny", max_tokens=5, messages=messages)
    submission, engine = server.submission, LocalEngine(model.folder)
    engine.submit(0, submission.prompt, 5, images=submission.images)
    rendered = "<s>user\nLook:{}</s><s>assistant\na</s><s>tool\n{}</s><s>assistant\n"
    prompt, answer, _ = model.expected(rendered, [FIRST, SECOND], 5)
    assert list(submission.prompt) == prompt
    assert [progress.token for progress in engine.progress()] == answer


def test_a_template_for_text_alone_shows_images_too(model):
    with scripted_server(model.folder, chat_template=models.TEMPLATE) as server:
        server.chat([text("Look:"), image_part(FIRST), text("What is it?")]).raise_for_status()
        check(model, server.engine, ASKED, [FIRST])


def test_text_that_spells_the_models_image_tokens_is_only_text(model, server):
    server.chat([text(model.placeholder), image_part(FIRST)]).raise_for_status()
    [image] = server.submission.images
    assert image.start == len(server.tokens("<s>user\n")) + 4


def test_text_that_could_pass_for_an_image_is_refused(model, server):
    server.chat([image_part(FIRST)]).raise_for_status()
    [image] = server.submission.images
    spelled = Tokenizer.from_file(f"{model.folder}/tokenizer.json").id_to_token(IMAGE)
    refusal = server.chat([text(spelled * image.tokens + "and"), image_part(FIRST)])
    assert refusal.status_code == 400 and "can't be told apart" in refusal.text


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (150, 1)])
def test_tiny_images(server, size):
    server.chat([image_part(picture(*size))]).raise_for_status()
    [image] = server.submission.images
    assert image.pixels.shape == (4 * image.tokens, 3, 16)


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("parts", "fields", "message"),
    [
        ([image_part(FIRST)] * 4, {}, "--limit-mm-per-prompt allows 3"),
        ([image_part(FIRST), at(data_url(b"words"))], {}, "Image 2 in messages can't be used"),
        ([at("cat.png")], {}, "must start with data:"),
        ([{"type": "image_url", "image_url": {}}], {}, "needs a string"),
        ([image_part(picture(900, 1))], {}, "aspect ratio"),
        ([image_part(picture(128, 128))] * 3, {}, "at least 768 tokens"),
        ([image_part(FIRST)], {"truncate_prompt_tokens": 30}, "truncate_prompt_tokens has cut"),
        ([image_part(FIRST)], {"mm_processor_kwargs": {"max_pixels": 9}}, "--mm-processor-kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, parts, fields, message):
    response = server.chat(parts, **fields)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_no_tenant_finds_an_image_that_another_has_had_processed(model, monkeypatch):
    processed, process = [], ImageLoader._process
    monkeypatch.setattr(ImageLoader, "_process", lambda *a: processed.append(a) or process(*a))
    body, counts = {"messages": [{"role": "user", "content": [image_part(FIRST)]}]}, []
    with scripted_server(model.folder, context=600, tenant_keys={"a": "A", "b": "B"}) as server:
        for key in "AB":
            for path in "/tokenize", "/v1/chat/completions":
                server.http.post(path, json=body, headers={"x-api-key": key}).raise_for_status()
                counts.append(len(processed))
    assert counts == [1, 1, 2, 2]


def test_few_fetched_files_are_held_at_once(model, monkeypatch):
    engine, held, process = scripted_engine(model.folder), [0], ImageLoader._process

    async def fetch(url, hosts):
        held.append(1)
        return file_of(picture(seed=int(url)))

    async def load_many():
        images = ImageLoader(engine.model.tower, str, engine.settings)
        urls = [{"mark": str(number)} for number in range(9)]
        await asyncio.gather(*(images.load(each, b"", int, "messages") for each in urls))

    monkeypatch.setattr(loader, "MOST_FETCHED", 2)
    monkeypatch.setattr(sources, "fetch", fetch)
    monkeypatch.setattr(ImageLoader, "_process", lambda *a: (process(*a), held.append(-1))[0])
    asyncio.run(load_many())
    assert held.count(1) == 9 and max(accumulate(held)) <= 2
