"""Times the learner on a GPU beside plain transformers, on a random model of Qwen3-0.6B's shape.

It needs neither Ray, vLLM nor a download. With `--device cpu` and small sizes it shows only that the script works.
"""

import argparse
import json
import tempfile
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.learner_step import learner_config, random_groups
from benchmarks.measuring import alone, describe_machine, ratio, spread
from common.frozen import FrozenTokenizer
from common.hardware import GB, Hardware
from learner.advantages import advantages
from learner.memory import Size, estimate
from learner.trainer import Trainer

SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
SHAPE |= {"head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True}
ON_A_CPU = "No GPU: these times say nothing about one, and a peak is the whole process's."
RANK, IDS = 16, 151669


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


def time_verbatim(folder, options, is_fused):
    device, budget = options["device"], options["micro_batch_tokens"]
    model = {"name": folder, "dtype": "bfloat16", "lora": {"rank": RANK}}
    config = learner_config(model, micro_batch_tokens=budget, fused_kernels=is_fused)
    fields = {"id_count": IDS, "tags": {}, "other_rows": [], "new_tags": {}}  # all that a learner reads of a tokenizer
    trainer = Trainer(config, FrozenTokenizer.of(json.dumps(fields).encode()), device, budget)
    if trainer.warnings:
        raise SystemExit("\n".join(trainer.warnings))
    tokens = []
    trainer.policy.register_forward_pre_hook(lambda policy, batch: tokens.append(batch[0].input_ids.size))
    found = timed(trainer.step, options)
    size = Size.of(AutoConfig.from_pretrained(folder), config.model, device)
    return found | {"estimate_gb": estimate(size, config.train, max(tokens), device).peak / GB}


def time_transformers(folder, options):
    """The same loss on whole rows, within the same token budget, with logits for the answers alone."""
    device, new = options["device"], options["new_tokens"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-6, fused=True)

    def step(groups):
        rows = [episode.rows[0] for group in groups for episode in group.episodes]
        ids = torch.stack([torch.from_numpy(row.token_ids) for row in rows]).to(device, torch.long)
        old = torch.stack([torch.from_numpy(row.logprobs[-new:]) for row in rows]).to(device)
        gains = torch.tensor(advantages([[e.reward for e in g.episodes] for g in groups], "group"), device=device)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    sizes = {"layers": 28, "groups": 8, "prompt-tokens": 1024, "new-tokens": 256, "micro-batch-tokens": 8192}
    for name, default in (sizes | {"repeats": 5}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    if options["device"] == "cuda" and not torch.cuda.is_available():
        raise SystemExit("there is no GPU")
    describe_machine("torch", "transformers", "peft")
    print(torch.cuda.get_device_name() if options["device"] == "cuda" else ON_A_CPU, options)
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("qwen3", num_hidden_layers=options["layers"], **SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        plain = alone(time_transformers, folder, options)
        print(f"transformers: {spread(plain['seconds'], '.3f')} s a step, peak {plain['peak_gb']:.2f} GB", flush=True)
        for is_fused in [False, True] if options["device"] == "cuda" else [False]:
            ours = alone(time_verbatim, folder, options, is_fused)
            print(
                f"Verbatim, {'fused' if is_fused else 'plain'} kernels: {spread(ours['seconds'], '.3f')} s a step, "
                f"{ratio(plain['seconds'], ours['seconds'])} times as fast; peak {ours['peak_gb']:.2f} GB, "
                f"estimated {ours['estimate_gb']:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
