"""Small random models and a small tokenizer, made on the spot so that the tests download nothing."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from common.chat.demonstrations import demonstration
from common.config import Config
from common.config.objects import named
from common.data.examples import Example
from common.groups import GroupId
from common.model.source import Source
from common.tokenizer import freezing
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, TokenSequence, to_sequences
from learner.io.weights import as_bytes
from learner.model.sharding import ALONE
from learner.settings import LearnerSettings
from learner.trainer import Trainer
from verbatim.sending import CodeFinder

ROOT = Path(__file__).parent.parent
CHATML = (
    "{{ bos_token or '' }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
)
# As Qwen3's does, this drops the reasoning of every turn but the last.
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
MERGES = [("a", "b"), ("ab", "c"), (".", "."), ("..", "."), ("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o")]
# The tokenizer has the first two as special tokens, and lacks the others.
TAGS = ["<hypothesis>", "</hypothesis>", "<mod>", "</mod>"]
ANSWER = "<hypothesis>abc</hypothesis><mod>[1]</mod>"
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
LOSSES = "dapo", "grpo", "dr_grpo", "gspo", "cispo"  # those that need no further column
WINDOW = 8
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
LINEAR_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR_HEADS |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
# As Gemma 4 E2B: a table of inputs for each layer, wider heads in full attention, and last layers that reuse keys.
GEMMA4 = {"hidden_size_per_layer_input": 16, "global_head_dim": 64, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA4 |= {"sliding_window": WINDOW, "layer_types": SLIDING["layer_types"] * 2}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention"], **LINEAR_HEADS}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Its first layer is dense, and its routers pick among groups of experts.
DEEPSEEK = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
DEEPSEEK |= {"moe_intermediate_size": 32, "q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 2}
DEEPSEEK |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32, "head_dim": 16}
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"use_sliding_window": True, **SLIDING}),
    "phi3": ("phi3", {"sliding_window": WINDOW, "resid_pdrop": 0.5}),
    "nemotron": ("nemotron", {}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, **SLIDING}),
    "gemma3": ("gemma3_text", SLIDING),
    "multimodal": ("gemma3_text", SLIDING),  # inside a model with a vision tower, as Gemma 3 4B is
    "gpt2": ("gpt2", {}),
    "granite": ("granite", {"logits_scaling": 4.0}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, **SLIDING}),
    "moe": ("qwen3_moe", QWEN_EXPERTS),
    "granite_moe": ("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek": ("deepseek_v3", DEEPSEEK),
    "glm4_moe": ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}),
    "longrope": ("phi3", {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE}),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "gemma4": ("gemma4_text", GEMMA4),
    "mistral3": ("mistral", {}),
    "qwen3_vl": ("qwen3_vl_text", {"rope_parameters": MROPE}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "mamba": ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}),
}
TREE_ARCHITECTURES = ["llama", "qwen3", "gpt_oss", "qwen3_5", "hybrid"]
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 16, "patch_size": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
WRAPPERS = {  # of the architectures that have a vision tower
    "multimodal": ("gemma3", {"vision_config": VISION, "mm_tokens_per_image": 4}),
    "mistral3": ("mistral3", {"vision_config": VISION | {"model_type": "pixtral"}, "tie_word_embeddings": False}),
    "qwen3_vl": ("qwen3_vl", {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}}),
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN_VISION}),
}


def make_tokenizer(bos=False, template=CHATML):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, MERGES)])}
    backend = Backend(models.BPE(vocabulary, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", "<|end|>", "<hypothesis>", "</hypothesis>"])
    if bos:
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|end|>",
        bos_token="<s>" if bos else None,
        chat_template=template,
    )


def make_sentencepiece(byte_fallback=True, nfkc=False):
    """As Llama 2's, with a space before the text. With `nfkc` it is as XLM-R's, and changes the text."""
    words = ["\u2581", *"abcdehilo.<>/mf\n\u4f60", "\u2581a", "bc", "he", "lo", "\u2581he", "\u2581hel", ".."]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256 * byte_fallback)), *words]
    backend = Backend(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback))
    if nfkc:
        backend.normalizer = normalizers.NFKC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        backend.decoder = decoders.Metaspace()
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    template = (
        "<s>{% for m in messages %}{{ ' ' ~ m.content ~ '</s>' if m.role == 'assistant' else '[' ~ m.content ~ ']' }}"
        "{% endfor %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(folder, architecture="llama", tokenizer=None, seed=0, spare=50, **options):
    """Its head has `spare` more rows than the tokenizer has IDs, and its generation config lists two end tokens."""
    tokenizer = tokenizer or make_tokenizer()
    kind, extra = ARCHITECTURES[architecture]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 512}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
    if kind == "gemma4_text":
        sizes["vocab_size_per_layer_input"] = len(tokenizer) + spare
    extra = json.loads(json.dumps(extra | options))
    tokens = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer) + spare, initializer_range=0.1, **(sizes | tokens | extra)
    )
    if architecture in WRAPPERS:
        wrapper, parts = deepcopy(WRAPPERS[architecture])
        config = AutoConfig.for_model(wrapper, text_config=config.to_dict(), **parts)
    torch.manual_seed(seed)
    model = plain_class(architecture).from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a state that fades within a few tokens could be lost unnoticed
            weight.data.fill_(-4)
    if "<|end|>" in tokenizer.get_vocab():
        model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|end|>"])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def plain_class(architecture):
    return AutoModelForImageTextToText if architecture in WRAPPERS else AutoModelForCausalLM


def make_config(folder, **sections):
    values = {
        "model": {"name": str(folder), "lora": {"rank": 4}},
        "data": {"train": "unused.jsonl"},
        "rewards": ["unused:reward"],
        "rollout": {"max_tokens": 16},
        "train": {"steps": 10, "lr": 1e-2},
        "run": {"dir": "unused"},
    }
    for name, section in sections.items():
        values[name] = values.get(name, {}) | section
    config = Config.model_validate(named(values, objects := {}))
    config.objects.update(objects)
    return config


def freeze(model, today=None):
    return freezing.freeze(Source.of(model), today)


def models_of(config):
    models = {"student": config.model} | ({"teacher": config.teacher.model} if config.teacher else {})
    return {role: Source.of(model) for role, model in models.items()}


def new_trainer(config, frozen, device, max_length, resume=None, supervised=False, ranks=ALONE):
    kind = "sft" if supervised else "distill" if config.teacher else "train"
    chosen = {key: getattr(config.train, key) for key in ("loss", "advantage")}
    code = {key: CodeFinder(ROOT, config.objects)(own) for key, own in chosen.items() if ":" in own}
    settings = LearnerSettings.of(config, kind, Source.of(config.model), max_length, code)
    return Trainer(settings, frozen, device, resume, ranks)


def as_sequence(sample, prompt):
    return to_sequences([sample.as_turn(prompt)])[0]


def make_row(prompt, completion, logprobs=None, version=0):
    mask = np.array([0] * len(prompt) + [1] * len(completion), np.uint8)
    values = np.zeros(len(mask), np.float32)
    values[mask == 1] = -1 if logprobs is None else logprobs
    versions = np.where(mask, version, -1).astype(np.int32)
    return TokenSequence(
        np.array([*prompt, *completion], np.int32), mask, {"logprobs": values, "policy_versions": versions}
    )


def own_logprobs(model, row, id_count, temperature=1.0):
    """The reference: one unpadded row through the model's own forward pass."""
    ids = torch.tensor(row.token_ids, dtype=torch.long, device=model.device)
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1, :id_count].float()
    model.set_attn_implementation(before)
    return (logits / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()[row.loss_mask[1:] == 1]


def random_tree(seed, count=6):
    """Episodes of one or two rows. Each row goes on from a random point of an earlier one, or ends there."""
    random, rows, episodes = np.random.default_rng(seed), [[1, 2, 3]], []
    for _ in range(count):
        sequences = []
        for _ in range(random.integers(1, 3)):
            earlier = rows[random.integers(len(rows))]
            added = random.integers(4, size=random.choice([0, 1, 2, 9, 30, 70])).tolist()
            rows.append(row := earlier[: random.integers(max(2, len(earlier) // 2), len(earlier) + 1)] + added)
            prompt = random.integers(1, len(row))
            sequences.append(make_row(row[:prompt], row[prompt:]))
        episodes.append(Episode(tuple(sequences), random.random()))
    return episodes


def honest_group(trainer, completions, rewards, slot=0, prompt=(5, 6, 7, 8), trainable=None):
    """A group as a faithful sampler would have sent it."""
    episodes, temperature = [], trainer.policy.distribution.temperature
    for index, (completion, reward) in enumerate(zip(completions, rewards, strict=True)):
        with torch.no_grad():
            row = make_row(prompt, completion)
            logprobs = own_logprobs(trainer.policy.model, row, trainer.tokenizer.id_count, temperature)
        row = make_row(prompt, completion, logprobs.numpy(), trainer.version)
        episodes.append(Episode((row,), reward, trainable is None or trainable[index]))
    return Group(GroupId(trainer.version + 1, slot), 0, tuple(episodes))


def written_groups(frozen, answer=ANSWER, count=2):
    rows = [Example(i, "row", [user(f"hello {i}")], {}, [assistant(answer)]) for i in range(count)]
    return [Group(GroupId(0, row.id), row.id, (demonstration(Tokenizer(frozen), row),)) for row in rows]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def start_stage(folder, resume=None, supervised=True, **sections):
    """A learner with the tokenizer that its settings give."""
    config = make_config(folder, **sections)
    return new_trainer(config, freeze(config.model), "cpu", 128, resume, supervised)


def write_files(files, folder):
    folder.mkdir()
    for name, content in files:
        (folder / name).write_bytes(as_bytes(content))
    return folder


def write_tokenizer(frozen, folder):
    for name, content in frozen.files().items():
        (folder / name).write_bytes(content)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def gradient(model):
    """All gradients as one vector. It clears them."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    vector = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])
    model.zero_grad(set_to_none=False)
    return vector
