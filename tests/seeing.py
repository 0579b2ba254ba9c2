"""Small random models that take images, and images for them."""

import json
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from common.chat.prompts import prompt_ids
from common.config import PYTHON, DataConfig, DataSource
from common.data.examples import read_examples
from tests.tiny import MROPE, QWEN3_5, QWEN_EXPERTS, QWEN_VISION, VISION, WITH_TOOLS, make_tokenizer

QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TOWER = QWEN_VISION | {"patch_size": 4, "num_position_embeddings": 16, "hidden_size": 32, "initializer_range": 0.2}
QWEN = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 4096}}
HYBRID = QWEN3_5 | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}
SEEING = {  # the text model, the wrapper's settings, and the image processor's
    "qwen3_vl": ({"rope_parameters": MROPE}, {"vision_config": TOWER | {"deepstack_visual_indexes": [0]}}, QWEN),
    "qwen3_vl_moe": (
        {"rope_parameters": MROPE, **QWEN_EXPERTS},
        {"vision_config": TOWER | {"deepstack_visual_indexes": [0]}},
        QWEN,
    ),
    "qwen3_5": (HYBRID, {"vision_config": TOWER}, QWEN),
    "qwen3_5_moe": (HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}, {"vision_config": TOWER}, QWEN),
    "qwen2_5_vl": (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}},
        {"vision_config": TOWER | {"depth": 2, "window_size": 16, "fullatt_block_indexes": [1]}},
        QWEN,
    ),
    "idefics3": (
        {"model_type": "llama"},
        {"vision_config": VISION | {"patch_size": 4}, "scale_factor": 2, "pad_token_id": None},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    ),
    "mistral3": (
        {"model_type": "mistral"},
        {"vision_config": VISION | {"model_type": "pixtral", "image_size": 64, "patch_size": 4, "head_dim": 32}},
        {"size": {"longest_edge": 64}, "patch_size": 4},
    ),
}
DATA = DataConfig(train=DataSource(dataset=PYTHON), chat=True)


def template_for(spelt):
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + spelt + "' }}{% endfor %}"
    return WITH_TOOLS.replace(
        "{{ m.content }}", "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    )


def make_seeing_model(folder, kind):
    text, wrapper, processor = json.loads(json.dumps(SEEING[kind]))
    if kind == "idefics3":
        tokens, spelt = ["<image>", "<fake_token_around_image>", "<global-img>", *TILES], "<image>"
        names, settings = ("Idefics3Processor", "Idefics3ImageProcessor"), {"image_seq_len": 4}
    elif kind == "mistral3":
        tokens, spelt = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]"
        names, settings = ("PixtralProcessor", "PixtralImageProcessor"), {"patch_size": 4, "spatial_merge_size": 2}
    else:
        tokens, spelt = QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"
        names, settings = ("Qwen2_5_VLProcessor" if "2_5" in kind else "Qwen3VLProcessor", "Qwen2VLImageProcessor"), {}
    tokenizer = make_tokenizer(template=template_for(spelt))
    tokenizer.add_tokens(tokens, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(tokens)
    keys = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    wrapper |= dict(zip(keys if tokens is QWEN_TOKENS else keys[:1], ids, strict=False))
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 512}
    sizes |= {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": len(tokenizer)}
    sizes |= {
        "initializer_range": 0.1,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=sizes | text, tie_word_embeddings=False, **wrapper)
    model = AutoModelForImageTextToText.from_config(config)
    decoder = set(model.get_decoder().parameters()) | {model.get_output_embeddings().weight}
    for weight in model.parameters():
        if weight not in decoder and weight.ndim > 1:  # so that an image matters
            weight.data.normal_(0, 0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings | {"processor_class": names[0]}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"image_processor_type": names[1]}))
    return folder


def noise(seed, width=32, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def as_file(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def asking(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def examples(*rows, with_answers=False):
    return read_examples(DATA.train, DATA, with_answers, list(rows))


def context(tokenizer, *parts):
    return tuple(prompt_ids(tokenizer, *examples({"prompt": asking(*parts)})))


def own_logprobs(model, row, id_count, temperature=1.0):
    """The reference: one row through the model's own forward pass, with its pixels."""
    ids, images = torch.tensor(row.token_ids[None], device=model.device).long(), list(row.images.values())
    pixels = {name: [torch.tensor(own.pixels[name]) for own in images] for name in (images[0].pixels if images else ())}
    if "image_sizes" in pixels:
        height, width = torch.cat(pixels["image_sizes"]).amax(0).tolist()
        pad = torch.nn.functional.pad
        pixels["pixel_values"] = [
            pad(p, (0, width - p.shape[3], 0, height - p.shape[2])) for p in pixels["pixel_values"]
        ]
    axis = int("pixel_attention_mask" in pixels)
    inputs = {name: torch.cat(parts, axis).to(model.device) for name, parts in pixels.items()}
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, :-1, :id_count].float()
    model.set_attn_implementation(before)
    return (logits / temperature).log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()[row.loss_mask[1:] == 1]
