"""Times the learner on a GPU beside plain transformers, on a random model of one of Qwen3's shapes. See docs/gpu.md.

It needs neither Ray, vLLM nor a download. With `--device cpu` and small sizes it shows only that the script works.
"""

import argparse
import json
import re
import tempfile
import time
from collections import Counter
from statistics import median

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.learner_step import SAMPLES, learner_config, random_groups
from benchmarks.measuring import alone, describe_machine, new_trainer, ratio, spread
from common.config import TrainConfig
from common.hardware import GB, Hardware
from common.tokenizer.frozen import FrozenTokenizer
from learner.model.arithmetic import PEAK_TFLOPS
from learner.model.memory import Size, estimate
from learner.objectives.advantages import with_advantages

FIELDS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
MODELS = {"toy": (1, 64, 64, 8), "0.6b": (28, 1024, 3072, 16), "4b": (36, 2560, 9728, 32)}
SHAPE = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True}
SIDES = {  # Verbatim's settings
    "default": {},
    "no-checkpointing": {"train": {"gradient_checkpointing": False}},
    "plain-kernels": {"train": {"fused_kernels": False}},
    "nf4": {"model": {"quantization": "nf4"}},
    "nf4-shared": {"model": {"quantization": "nf4"}},  # as on a GPU that the learner shares with an engine
}
KERNELS = {"attention": "flex_attention|fmha|flash", "matrix products": "nvjet|gemm|cublas|cutlass", "other": ""}
ON_A_CPU = "No GPU: these times say nothing about one, and a peak is the whole process's."
RANK, IDS = 16, 151669


def useful_flops(config, options):
    """Of a step, on each distinct token once. Recomputation and the adapter's own products do not count."""
    prompt, new = options["prompt_tokens"], options["new_tokens"] - 1  # the last token predicts nothing
    queries, keys = (count * config.head_dim for count in (config.num_attention_heads, config.num_key_value_heads))
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    per_weight = 4 if options["lora"] else 6  # a frozen weight needs no gradient
    pairs = prompt**2 / 2 + SAMPLES * new * (prompt + new / 2)
    layer = per_weight * weights * (prompt + SAMPLES * new) + 12 * queries * pairs
    head = per_weight * config.hidden_size * config.vocab_size * SAMPLES * (new + 1)
    return options["groups"] * (config.num_hidden_layers * layer + head)


def profiled(step, options, version):
    """The GPU's seconds in each kind of kernel, by their names, during one more step."""
    groups = random_groups(options["groups"], IDS, version, options["prompt_tokens"], options["new_tokens"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(groups)
        torch.cuda.synchronize()
    seconds = Counter()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            kind = next(kind for kind, names in KERNELS.items() if re.search(names, event.name()))
            seconds[kind] += event.duration_ns() / 1e9
    return seconds


def timed(step, options):
    seconds = []
    for version in range(2 + options["repeats"]):  # the first steps compile
        groups = random_groups(options["groups"], IDS, version, options["prompt_tokens"], options["new_tokens"])
        started = time.perf_counter()
        step(groups)
        if options["device"] == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return {"seconds": seconds[2:], "peak_gb": Hardware(options["device"]).peak_bytes() / GB}


def time_verbatim(folder, options, side):
    device, budget = options["device"], options["micro_batch_tokens"]
    model = {"name": folder, "dtype": "bfloat16", "lora": {"rank": RANK} if options["lora"] else None}
    config = learner_config(model, micro_batch_tokens=budget).changed(**SIDES[side])
    shared = side.endswith("shared")
    fields = {"id_count": IDS, "tags": {}, "other_rows": [], "new_tags": {}}  # all that a learner reads of a tokenizer
    started = time.perf_counter()
    trainer = new_trainer(config, FrozenTokenizer.of(json.dumps(fields).encode()), device, budget, shared)
    if trainer.warnings:
        raise SystemExit("\n".join(trainer.warnings))
    start_s, tokens = time.perf_counter() - started, []
    trainer.policy.register_forward_pre_hook(lambda policy, batch: tokens.append(batch[0].input_ids.size))
    found = timed(trainer.step, options)
    found["profile"] = profiled(trainer.step, options, trainer.version) if options["profile"] else {}
    size = Size.of(AutoConfig.from_pretrained(folder), config.model, device)
    return found | {
        "start_s": start_s,
        "estimate_gb": estimate(size, config.train, max(tokens), device, shared).peak / GB,
    }


def time_transformers(folder, options):
    """The same loss on whole rows, within the same token budget, with logits for the answers alone."""
    device, new = options["device"], options["new_tokens"]
    dtype = torch.bfloat16 if options["lora"] else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device, use_kernels=False).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if options["lora"]:
        model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-6, fused=True)

    def step(groups):
        rows = [episode.sequences[0] for group in groups for episode in group.episodes]
        ids = torch.stack([torch.from_numpy(row.token_ids) for row in rows]).to(device, torch.long)
        old = torch.stack([torch.from_numpy(row.columns["logprobs"][-new:]) for row in rows]).to(device)
        weighted = with_advantages(groups, TrainConfig(steps=1, lr=1))
        gains = torch.tensor([[episode.advantage for episode in group] for group in weighted], device=device)
        size = max(1, options["micro_batch_tokens"] // ids.shape[1])
        for part, before, gain in zip(ids.split(size), old.split(size), gains.view(-1, 1).split(size), strict=True):
            with torch.autocast(device, torch.bfloat16):
                logits = model(part[:, :-1], use_cache=False, logits_to_keep=new).logits[..., :IDS].float()
            odds = (logits.log_softmax(-1).gather(2, part[:, -new:, None])[..., 0] - before).exp()
            (-torch.minimum(odds * gain, odds.clamp(0.8, 1.2) * gain).sum() / old.numel()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return timed(step, options)


def write_model(folder, options):
    config = AutoConfig.for_model("qwen3", **dict(zip(FIELDS, MODELS[options["model"]], strict=True)), **SHAPE)
    with torch.device(options["device"]):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--model", choices=MODELS, default="4b")
    parser.add_argument("--lora", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--sides", choices=SIDES, nargs="+", default=list(SIDES))
    parser.add_argument("--profile", action="store_true", help="also say where the GPU's time goes")
    parser.add_argument("--peak-tflops", type=float, help="the card's, in dense bf16, if it is not known")
    sizes = {"groups": 8, "prompt-tokens": 1024, "new-tokens": 256, "micro-batch-tokens": 12288, "repeats": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    if options["device"] == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    card = torch.cuda.get_device_name() if options["device"] == "cuda" else ON_A_CPU
    peak = options["peak_tflops"] or next((rate for name, rate in PEAK_TFLOPS.items() if name in card), None)
    describe_machine("torch", "transformers", "peft")
    print(card, options)
    with tempfile.TemporaryDirectory() as folder:
        flops = useful_flops(write_model(folder, options), options)

        def summary(found):
            rate = flops / median(found["seconds"]) / 1e12
            share = f" ({rate / peak:.1%} of the card's peak)" if peak else ""
            return f"{spread(found['seconds'], '.3f')} s a step, {rate:.0f} TFLOPS{share}, {found['peak_gb']:.1f} GB"

        plain = alone(time_transformers, folder, options)
        print(f"transformers: {summary(plain)}", flush=True)
        for side in options["sides"]:
            ours = alone(time_verbatim, folder, options, side)
            print(
                f"Verbatim, {side}: {summary(ours)} (estimated {ours['estimate_gb']:.1f}); "
                f"{ratio(plain['seconds'], ours['seconds'])} times as fast; {ours['start_s']:.0f} s to start",
                flush=True,
            )
            for kind, seconds in ours["profile"].items():
                print(f"    {kind}: {seconds:.3f} s")


if __name__ == "__main__":
    main()
