"""Images from end to end: a trained model, and a real server through faults."""

import asyncio
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from PIL import Image, ImageDraw

from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.python.generation import generate
from tests.support.local_engine import LocalEngine
from tests.support.scripted import scripted_engine
from tests.support.server import ROOT, Server
from tests.support.vision import FAMILIES, Idefics3ImageProcessorPil, Seeing, image_part, picture

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
AS_A_REPLICA = """
import sys, PIL.Image
from contracts.settings import Settings
from modeling.checkpoint.files import read_model_spec
from serve_app.replica_start import model_file_reader

models = [Settings(model=folder) for folder in sys.argv[1:]]
reader = model_file_reader(models)
for settings in models:
    if tower := reader.submit(read_model_spec, settings).result().tower:
        assert tower.process(tower.processor(), PIL.Image.new("RGB", (72, 48)), str).images
print("torch" in sys.modules)
"""


def test_smolvlm_describes_a_picture_with_transformers_greedy_tokens():
    try:
        folder = snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"The hub didn't provide {SMOLVLM}: {error}")
    drawing = Image.new("RGB", (640, 320), "white")
    ImageDraw.Draw(drawing).ellipse((200, 40, 440, 280), fill="red")
    question = {"type": "text", "text": "Describe the shape and its colour."}
    three_tiles = {"size": {"longest_edge": 1024}}  # Its own nine are slow on a CPU.

    ingress = scripted_engine(folder, mm_processor_kwargs=three_tiles)
    fields = {"messages": [{"role": "user", "content": [image_part(drawing), question]}]}
    asyncio.run(generate(Dispatcher(ingress), fields | {"request_id": "0"}))
    [submission], engine = ingress.submissions, LocalEngine(folder, max_num_batched_tokens=100)
    engine.submit(0, submission.prompt, 10, images=submission.images)
    answer = [progress.token for progress in engine.progress()]

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = Idefics3ImageProcessorPil.from_pretrained(folder, **three_tiles)
    chat = [{"role": "user", "content": [{"type": "image"}, question]}]
    inputs = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)(
        [drawing],
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False),
        return_tensors="pt",
    )
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32
    )
    [expected] = reference.generate(**inputs, do_sample=False, max_new_tokens=10).tolist()
    assert [*submission.prompt, *answer][: len(expected)] == expected
    assert "circle" in tokenizer.decode(answer).lower()


def test_a_replica_loads_torch_only_for_a_tower(tiny, tmp_path):
    """It takes a new process, since transformers looks for torch only once."""

    def loads_torch(*folders):
        command = [sys.executable, "-c", AS_A_REPLICA, *folders]
        return subprocess.check_output(command, cwd=ROOT, text=True) == "True\n"

    assert not loads_torch(tiny)
    assert loads_torch(tiny, *(Seeing(tmp_path / name, name).folder for name in FAMILIES))


def test_images_outlive_a_killed_worker_and_a_killed_kv_manager(tmp_path):
    model, pictures, length = Seeing(tmp_path, "qwen3.5"), [picture(), picture(seed=1)], 350
    _, expected, _ = model.expected("<s>user\n{}{}</s><s>assistant\n", pictures, length)
    messages = [{"role": "user", "content": list(map(image_part, pictures))}]
    options = {"ignore_eos": True, "return_token_ids": True}
    faults, tokens = {5: "worker", 150: "kv_manager"}, []
    with Server(model.folder, "--no-standby", "--num-scheduler-steps", 1) as server:
        for chunk in server.openai.chat.completions.create(
            model=str(model.folder),
            messages=messages,
            temperature=0,
            max_tokens=length,
            stream=True,
            extra_body=options,
        ):
            tokens += getattr(chunk.choices[0], "token_ids", None) or []
            if faults and len(tokens) >= min(faults):
                server.signal(faults.pop(min(faults)), "SIGKILL")
        assert tokens == expected
        assert len(server.until_idle()["incidents"]) == 2
