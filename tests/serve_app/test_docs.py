"""The manual against the code that it describes."""

import re
import subprocess
import sys

import pytest

from contracts.settings import Settings
from contracts.vllm_flags import WITHOUT_EFFECT
from tests.support.server import ROOT, free_port

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CALLER = """
import asyncio, sys
from serve_app.ray_cluster import connected

async def ask(handle):
    whole = await handle.remote("A long story.")
    chunks = [chunk async for chunk in handle.stream.options(stream=True).remote("A long story.")]
    assert whole and whole == "".join(chunks), (whole, chunks)

example, model, defaults, port = sys.argv[1:]
with connected(None, actors=5):
    exec(example)
    serve.start(http_options={"port": int(port)})
    args = {"model": model, "device": "cpu", "standby": False, "generation_config": defaults}
    asyncio.run(ask(serve.run(build(args))))
"""


def flag(name):
    return f"`--{name.replace('_', '-')}`"


def test_every_setting_is_described():
    rows = (ROOT / "docs/settings.md").read_text().splitlines()
    for name, field in Settings.model_fields.items():
        [row] = [row for row in rows if row.startswith(f"| {flag(name)} |")]
        assert " ".join(field.description.split()) in row
    assert all(flag(name) in (ROOT / "docs/from-vllm.md").read_text() for name in WITHOUT_EFFECT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.slow
def test_the_serve_handle_example(tiny, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0}')
    command = [sys.executable, "-c", CALLER, example, tiny, tmp_path, str(free_port())]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    sources = [f"/{path}" for path in ROOT.glob("[a-z]*/**/*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", page.read_text()):
        assert any(source.endswith(f"/{name}") for source in sources), name
