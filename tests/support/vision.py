"""Small random checkpoints that can see, with transformers' processor and model of each."""

import base64
import copy
import functools
import io
import json
from array import array
from unittest import mock

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer
from transformers.models.gemma4_unified import modeling_gemma4_unified as gemma4_unified
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from serve_app.images.placing import expand_marks, mark_placeholders, place_images
from tests.support import models, published

OPENER, IMAGE, CLOSER = 260, 261, 262
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA_NAMES = {"boi_token": "<boi>", "image_token": "<soft>", "eoi_token": "<eoi>"}
_GEMMA_IDS = {"boi_token_id": OPENER, "image_token_id": IMAGE, "eoi_token_id": CLOSER}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 48, "patch_size": 4}
_HALVES = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
_GEMMA_4_PROCESSOR = transformers.Gemma4ImageProcessorPil, {"max_soft_tokens": 70, "patch_size": 4}


def _text(variant, model_type):
    return models.SHAPE | models.VARIANTS[variant][1] | {"model_type": model_type}


def _qwen(family):
    tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    tower |= {"out_hidden_size": 96, "patch_size": 4, "num_position_embeddings": 64}
    ids = {"vision_start_token_id": OPENER, "image_token_id": IMAGE, "vision_end_token_id": CLOSER}
    size = {"shortest_edge": 256, "longest_edge": 128 * 128}
    options = _HALVES | {"patch_size": 4, "size": size}
    words = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    config = published.CONFIGS[family] | ids | {"vision_config": tower}
    return config, (transformers.Qwen2VLImageProcessorPil, options), words, "".join(words)


# The config, the image processor, the tokens from `OPENER` on, and what a template writes.
FAMILIES = {
    "qwen3.5": _qwen("qwen3.5"),
    "qwen3.5-moe": _qwen("qwen3.5-moe"),
    "gemma3": (
        published.wrapper("Gemma3", "gemma3", _text("gemma3", "gemma3_text"))
        | {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 36}
        | {name.replace("_id", "_index"): token for name, token in _GEMMA_IDS.items()},
        (transformers.Gemma3ImageProcessorPil, _HALVES | {"size": {"height": 48, "width": 48}}),
        list(_GEMMA_NAMES.values()),
        "<boi>",
    ),
    "gemma-4-26b": (
        published.CONFIGS["gemma-4-26b"]
        | _GEMMA_IDS
        | {
            "vision_config": _SIGLIP
            | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
            | {"standardize": True}
        },
        _GEMMA_4_PROCESSOR,
        list(_GEMMA_NAMES.values()),
        "<soft>",
    ),
    "gemma-4-12b": (
        published.CONFIGS["gemma-4-12b"]
        | _GEMMA_IDS
        | {"vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32}},
        _GEMMA_4_PROCESSOR,
        list(_GEMMA_NAMES.values()),
        "<soft>",
    ),
    "smolvlm": (
        published.wrapper("Idefics3", "idefics3", _text("llama", "llama"))
        | {"vision_config": _SIGLIP, "scale_factor": 3, "image_token_id": IMAGE}
        | {"pad_token_id": 0},
        (
            Idefics3ImageProcessorPil,
            {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}},
        ),
        ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>", *_TILES],
        "<image>",
    ),
}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def picture(width=72, height=48, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(noise)


def file_of(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(picture):
    return {"type": "image_url", "image_url": {"url": data_url(file_of(picture))}}


class Seeing:
    def __init__(self, folder, family, **text_changes):
        config, (processor_class, options), words, self.placeholder = copy.deepcopy(
            FAMILIES[family]
        )
        config["text_config"] |= text_changes
        self.folder, self.family = folder, family
        torch.manual_seed(0)
        model_class = getattr(transformers, config["architectures"][0])
        self.reference = model_class(transformers.AutoConfig.for_model(**config)).eval()
        for name, tensor in self.reference.state_dict().items():
            published.randomize(name, tensor)
        self.reference.save_pretrained(folder)
        self.tokenizer = _tokenizer(words, _TEMPLATE.replace("PLACEHOLDER", self.placeholder))
        self.tokenizer.save_pretrained(folder)
        image_processor = processor_class(**options)
        image_processor.save_pretrained(folder)
        self.processor = _processor(family, image_processor, copy.deepcopy(self.tokenizer))

    def request(self, tower, text, pictures):
        """Stillup's prompt and images for a text with {} in place of each picture."""
        spell, processor = self.tokenizer.convert_ids_to_tokens, tower.processor()
        processed = [tower.process(processor, each, spell) for each in pictures]
        text, marks = mark_placeholders(self._filled(text), tower.placeholder(spell), len(pictures))
        text, images = expand_marks(
            text, self.placeholder, dict(zip(marks, processed, strict=True))
        )
        prompt = array("i", self.tokenizer.encode(text))
        return prompt, place_images(prompt, IMAGE, images)

    def expected(self, text, pictures, count):
        """transformers' prompt, its greedy answer, and the logits of the answer's tokens."""
        inputs = self.processor(
            text=[self._filled(text)], images=[pictures] if pictures else None, return_tensors="pt"
        )
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
        if self.family == "gemma-4-12b" and pictures:
            _join_patches(inputs)
        options |= {"pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        # transformers 5.17 has Gemma 4's masks for the 12B model, but its forward pass omits them.
        masks = gemma4_unified.create_masks_for_vision_model
        with mock.patch.object(gemma4_unified, "create_masks_for_generate", masks):
            output = self.reference.generate(**inputs, **options)
        tokens = output.sequences[0].tolist()
        return tokens[:-count], tokens[-count:], torch.cat(output.logits)

    def _filled(self, text):
        return text.replace("{}", self.placeholder)


def _tokenizer(words, template):
    described = json.loads(models.byte_tokenizer().to_str())
    by_id = {token: word for word, token in described["model"]["vocab"].items()}
    by_id |= dict(enumerate(words, OPENER))
    described["model"]["vocab"] = {word: token for token, word in by_id.items()}
    codec = Tokenizer.from_str(json.dumps(described))
    codec.add_special_tokens(words)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=codec,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<s>",
        chat_template=template,
        extra_special_tokens=_GEMMA_NAMES if "<boi>" in words else {},
    )


def _processor(family, images, tokenizer):
    """Without its parts for video, which need torchvision."""
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        if family.startswith("qwen"):
            return transformers.Qwen3VLProcessor(images, tokenizer)
        if family == "gemma3":
            return transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
        if family == "smolvlm":
            return transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)
    return functools.partial(_gemma_4_inputs, images, tokenizer)


def _gemma_4_inputs(image_processor, tokenizer, text, images, return_tensors):
    """As Gemma 4's processor makes them, which can't be imported without torchvision."""
    inputs = dict(image_processor(images, return_tensors="pt")) if images else {}
    runs = [f"<boi>{'<soft>' * n}<eoi>" for n in inputs.pop("num_soft_tokens_per_image", ())]
    inputs |= tokenizer(text[0].replace("<soft>", "{}").format(*runs), return_tensors="pt")
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == IMAGE).long()}


def _join_patches(inputs):
    """As Gemma 4 12B's own image processor does, which needs torchvision too."""
    squares, places = torch.zeros(len(inputs["pixel_values"]), 70, 12, 12, 3), []
    for number, positions in enumerate(inputs["image_position_ids"].tolist()):
        tokens = {}
        for (x, y), patch in zip(positions, inputs["pixel_values"][number], strict=True):
            if x >= 0:
                square = squares[number, tokens.setdefault((x // 3, y // 3), len(tokens))]
                square[y % 3 * 4 :, x % 3 * 4 :][:4, :4] = patch.view(4, 4, 3)
        places.append([*tokens] + [(-1, -1)] * (70 - len(tokens)))
    inputs["pixel_values"], inputs["image_position_ids"] = squares.flatten(2), torch.tensor(places)
