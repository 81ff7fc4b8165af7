import os

import pytest
import torch

from tests.support import models

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama, with a byte-level tokenizer and a chat template."""
    return models.write_model(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def smollm2():
    """The real model: SMOLLM2_FOLDER on a host with no hub, else downloaded."""
    return os.environ.get("SMOLLM2_FOLDER", "HuggingFaceTB/SmolLM2-135M-Instruct")
