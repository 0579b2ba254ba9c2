"""Times a whole GRPO step beside TRL's GRPOTrainer. docs/benchmarks.md has the method and the figures.

Run it from the checkout: python -m benchmarks.whole_step
"""

import argparse
import json
import multiprocessing
import os
import platform
import random
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 4, 180, 8, 32
RANK, ALPHA, LR = 16, 32, 1e-5
ROWS = PROMPTS * SAMPLES
THREADS = len(os.sched_getaffinity(0))

# What could make TRL faster on a CPU. Each is tried, and the fastest is the one that is compared.
TRL_SETTINGS = {
    **{f"micro-batches of {rows} rows": {"per_device_train_batch_size": rows} for rows in (2, 4, 8)},
    "micro-batches of 4 rows, continuous batching": {
        "per_device_train_batch_size": 4,
        "use_transformers_continuous_batching": True,
        # Its defaults size the cache for a GPU. Small pages let rows share more of their prompt.
        "transformers_continuous_batching_config": {"num_blocks": 512, "page_size": 16, "max_batch_tokens": 256},
    },
}


@dataclass(frozen=True)
class Timing:
    seconds: list[float]  # of each step after the first
    tokens_per_step: float
    flat_groups: float


def distinct(completions, **kwargs):
    """Costs nothing, and leaves no group flat and no advantage 0, so that neither side can skip any work."""
    return [float((index % SAMPLES) ** 2) for index in range(len(completions))]


def prepare(folder: Path) -> None:
    """A copy of the model whose end token is one that it never writes, so that every sample has the same length."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    tokenizer.eos_token = "<empty_output>"
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    for part in (tokenizer, model):
        part.save_pretrained(folder / "model")
    words = [" the", " cat", " sat", " on", " a", " red", " mat", " and", " dog", " ran", " to", " town"]
    rng = random.Random(0)
    prompts = ["".join(rng.choices(words, k=PROMPT_TOKENS)) for _ in range(PROMPTS * 16)]
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {PROMPT_TOKENS}
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def time_verbatim(folder: Path, steps: int) -> Timing:
    import verbatim

    shutil.rmtree(folder / "run", ignore_errors=True)
    metrics = verbatim.train(
        {
            "model": {"name": str(folder / "model"), "dtype": "float32", "lora": {"rank": RANK, "alpha": ALPHA}},
            "data": {"train": folder / "train.jsonl"},
            "rewards": [f"{__file__}:distinct"],
            "rollout": {"engine": "torch", "group_size": SAMPLES, "max_tokens": NEW_TOKENS},
            "train": {
                "steps": steps + 1,
                "groups_per_step": PROMPTS,
                "lr": LR,
                "gradient_checkpointing": False,
                "micro_batch_tokens": 512,
            },
            "resources": {"learner": {"gpus": 0}, "rollout": {"gpus": 0}},
            "run": {"dir": folder / "run"},
        }
    ).metrics
    assert all(step["trained_tokens"] == ROWS * NEW_TOKENS for step in metrics)
    flat = max(step["frac_reward_zero_std"] for step in metrics)
    return Timing([step["step_time"] for step in metrics[1:]], metrics[-1]["num_tokens"] / len(metrics), flat)


def time_trl(folder: Path, steps: int, settings: dict) -> Timing:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    torch.set_num_threads(THREADS)
    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.started = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            seconds.append(time.perf_counter() - self.started)

    config = GRPOConfig(
        str(folder / "trl"),
        max_steps=steps + 1,
        learning_rate=LR,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        gradient_accumulation_steps=ROWS // settings["per_device_train_batch_size"],
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    rows = Dataset.from_list([json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()])
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    trainer = GRPOTrainer(str(folder / "model"), distinct, config, rows, peft_config=lora, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "frac_reward_zero_std" in entry]
    return Timing(seconds[1:], logs[-1]["num_tokens"] / len(logs), max(log["frac_reward_zero_std"] for log in logs))


def alone(function, *arguments):
    """In a fresh process, so that neither side inherits the other's threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def checked(name: str, timing: Timing) -> Timing:
    if timing.tokens_per_step != ROWS * (PROMPT_TOKENS + NEW_TOKENS) or timing.flat_groups:
        raise SystemExit(f"{name} did not run the stated workload: {timing}")
    low, high = min(timing.seconds), max(timing.seconds)
    print(f"{name}: {median(timing.seconds):.1f} s a step ({low:.1f} to {high:.1f})", flush=True)
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps on each side, after one to warm up")
    parser.add_argument("--trl", choices=TRL_SETTINGS, help="use these settings for TRL, with no search")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        alone(prepare, folder)
        best = options.trl
        if not best:
            trials = {n: checked(f"TRL trial, {n}", alone(time_trl, folder, 1, s)) for n, s in TRL_SETTINGS.items()}
            best = min(trials, key=lambda name: trials[name].seconds)
        theirs = checked(f"TRL, {best}", alone(time_trl, folder, options.steps, TRL_SETTINGS[best]))
        ours = checked("Verbatim", alone(time_verbatim, folder, options.steps))
    result = {
        "times_faster": round(median(theirs.seconds) / median(ours.seconds), 2),
        "verbatim": asdict(ours),
        "trl": asdict(theirs) | {"settings": best},
        "machine": f"{platform.machine()}, {THREADS} threads",
        "versions": {name: version(name) for name in ("torch", "transformers", "peft", "trl", "ray")},
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
