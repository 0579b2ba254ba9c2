"""Times a whole GRPO step beside TRL's GRPOTrainer. docs/benchmarks.md has the method and the figures."""

import argparse
import json
import os
import random
import resource
import runpy
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.measuring import MODEL, THREADS, alone, describe_machine, ratio, spread


class Workload(NamedTuple):
    prompt_tokens: int  # with tools, the system prompt's
    new_tokens: int  # in each turn
    prompts: int = 4
    turns: int = 1

    @property
    def rows(self):
        return self.prompts * SAMPLES


WORKLOADS = {
    "long-prompts": Workload(180, 32),
    "long-answers": Workload(40, 128),
    "tools": Workload(400, 16, 2, turns=4),
    "images": Workload(0, 4),  # as in configs/dots, where an answer may end sooner
}
SAMPLES, SEEING_MODEL = 8, "HuggingFaceTB/SmolVLM-256M-Instruct"
RANK, ALPHA, LR = 16, 32, 1e-5
WORDS = [" the", " cat", " sat", " on", " a", " red", " mat", " and", " dog", " ran", " to", " town"]

# What could make TRL faster on a CPU. Each is tried, and the fastest is the one that is compared.
TRL_SETTINGS = {
    **{f"{rows}-rows": {"per_device_train_batch_size": rows} for rows in (2, 4, 8)},
    "continuous-batching": {
        "per_device_train_batch_size": 4,
        "use_transformers_continuous_batching": True,
        # Its defaults size the cache for a GPU. Small pages let rows share more of their prompt.
        "transformers_continuous_batching_config": {"num_blocks": 512, "page_size": 16, "max_batch_tokens": 256},
    },
}


def distinct(completions, **kwargs):
    """Costs nothing, and leaves no group flat and no advantage 0, so that neither side can skip any work."""
    return [float((index % SAMPLES) ** 2) for index in range(len(completions))]


def lookup(key: str) -> str:
    """Looks a key up.

    Args:
        key: What to look for.
    """
    return "It is" + "".join(random.Random(key).choices(WORDS, k=10))


def prepare_images(folder):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    runpy.run_path(str(Path(__file__).parents[1] / "configs/dots/make_data.py"))["write"](Path(folder))
    processor = AutoProcessor.from_pretrained(SEEING_MODEL, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(SEEING_MODEL, dtype="float32")
    for part in (processor, model):
        part.save_pretrained(f"{folder}/model")
    rows = map(json.loads, (path := Path(folder, "train.jsonl")).read_text().splitlines())
    rows = (
        {"prompt": [{"role": "user", "content": row["prompt"]}], "image": f"{folder}/{row['image']}"} for row in rows
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepare(folder, name):
    """Every sample has the same length: the model follows a script, or its end token is one that it never writes."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks import scripted_model

    if name == "images":
        return prepare_images(folder)
    workload, rng = WORKLOADS[name], random.Random(0)

    def text(tokens):
        return "".join(rng.choices(WORDS, k=tokens))

    if workload.turns > 1:
        tokenizer = scripted_model.write(f"{folder}/model", workload.new_tokens)
        bare = tokenizer.apply_chat_template([{"role": "system", "content": ""}], tools=[lookup])["input_ids"]
        system = {"role": "system", "content": text(workload.prompt_tokens - len(bare))}
        prompts = [[system, {"role": "user", "content": text(20)}] for _ in range(64)]
    else:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
        tokenizer.eos_token = "<empty_output>"
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
        for part in (tokenizer, model):
            part.save_pretrained(f"{folder}/model")
        prompts = [text(workload.prompt_tokens) for _ in range(64)]
        assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {workload.prompt_tokens}
    Path(folder, "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def time_verbatim(folder, steps, name):
    import verbatim

    shutil.rmtree(f"{folder}/run", ignore_errors=True)
    _, new_tokens, prompts, turns = WORKLOADS[name]
    actors = min(THREADS, prompts)  # decoding's small operations do not use two threads well
    tools = {"tools": [f"{__file__}:lookup"], "episode": {"max_turns": turns, "max_tokens": 1024}} if turns > 1 else {}
    metrics = verbatim.train(
        {
            "model": {"name": f"{folder}/model", "dtype": "float32", "lora": {"rank": RANK, "alpha": ALPHA}},
            "data": {"train": f"{folder}/train.jsonl"},
            "rewards": [f"{__file__}:distinct"],
            "scoring": {"workers": 1},
            "rollout": {"engine": "torch", "group_size": SAMPLES, "max_tokens": new_tokens, "actors": actors},
            "train": {
                "steps": steps + 1,
                "groups_per_step": prompts,
                "lr": LR,
                "gradient_checkpointing": False,
                "micro_batch_tokens": 3200 if tools else max(512, 9 * new_tokens),  # whole groups
            },
            "resources": {"learner": {"gpus": 0}, "rollout": {"gpus": 0}},
            "run": {"dir": f"{folder}/run"},
            **tools,
        }
    ).metrics
    print({name: metrics[-1][name] for name in ("computed_tokens", "prefilled_tokens")})
    return {
        "seconds": [step["step_time"] for step in metrics[1:]],
        "tokens": metrics[-1]["num_tokens"] / len(metrics),
        "sampled": metrics[-1]["trained_tokens"],
        "flat": max(step["frac_reward_zero_std"] for step in metrics),
        "peak_gb": metrics[-1]["memory/learner_peak_gb"],
        "split": {name: [step[name] for step in metrics[1:]] for name in metrics[-1] if name.startswith("time/")},
    }


def time_trl(folder, steps, name, settings):
    os.environ.update(OMP_NUM_THREADS=str(THREADS))
    import torch
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    torch.set_flush_denormal(True)  # as Verbatim does; the scripted model's gradients have many
    torch.set_num_threads(THREADS)
    seconds, workload = [], WORKLOADS[name]
    has_tools = workload.turns > 1

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.started = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            seconds.append(time.perf_counter() - self.started)

    config = GRPOConfig(
        f"{folder}/trl",
        max_steps=steps,  # the first is a little slower, which the median ignores
        learning_rate=LR,
        num_generations=SAMPLES,
        max_completion_length=512 if has_tools else workload.new_tokens,  # with tools, that of all turns and replies
        max_tool_calling_iterations=workload.turns - 1 if has_tools else None,
        gradient_accumulation_steps=workload.rows // settings["per_device_train_batch_size"],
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
    rows = Dataset.from_list([json.loads(line) for line in Path(folder, "train.jsonl").read_text().splitlines()])
    targets = "all-linear"
    if name == "images":  # as in Verbatim, the vision tower does not train, and so needs no backward pass
        rows, targets = rows.cast_column("image", Image()), r".*text_model.*_proj"
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=targets)
    tools = [lookup] if has_tools else None
    trainer = GRPOTrainer(f"{folder}/model", distinct, config, rows, peft_config=lora, callbacks=[Clock()], tools=tools)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "frac_reward_zero_std" in entry]
    return {
        "seconds": seconds,
        "tokens": logs[-1]["num_tokens"] / len(logs),
        "sampled": logs[-1]["completions/mean_length"] * workload.rows,
        "flat": max(log["frac_reward_zero_std"] for log in logs),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def compare(folder, options):
    workload = WORKLOADS[options.workload]
    alone(prepare, folder, options.workload)

    def side(name, function, steps, *settings):
        found = alone(function, folder, steps, options.workload, *settings)
        is_short = found["sampled"] != workload.rows * workload.turns * workload.new_tokens
        if found["flat"] or (is_short and options.workload != "images"):
            raise SystemExit(f"{name} did not run the stated workload: {found}")
        step = f"{spread(found['seconds'])} s a step of {found['tokens']:.0f} tokens"
        print(f"{name}: {step}, peak {found['peak_gb']:.2f} GB", flush=True)
        for part, seconds in found.get("split", {}).items():
            print(f"  {part}: {median(seconds):.3f} s", flush=True)
        return found

    choices = [name for name in TRL_SETTINGS if name.endswith("rows") or options.workload != "images"]  # TRL refuses
    best = options.trl or min(
        choices, key=lambda name: side(f"TRL trial, {name}", time_trl, 1, TRL_SETTINGS[name])["seconds"]
    )
    ours = side("Verbatim, torch engine", time_verbatim, options.steps)
    theirs = side(f"TRL, {best}", time_trl, options.steps, TRL_SETTINGS[best])
    memory = ours["peak_gb"] / theirs["peak_gb"]
    print(f"Beside TRL: {ratio(theirs['seconds'], ours['seconds'])} times, {memory:.0%} of its memory")
    work = zip(*(ours["split"][f"time/{p}"] for p in ("generation", "forward_backward", "optimizer")), strict=True)
    rest = [100 * (1 - sum(parts) / whole) for parts, whole in zip(work, ours["seconds"], strict=True)]
    print(f"{spread(rest)}% of a step is neither generation nor training")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=3, help="timed steps on each side")
    parser.add_argument("--trl", choices=TRL_SETTINGS, help="use these settings for TRL, with no search")
    options = parser.parse_args()
    describe_machine("torch", "transformers", "peft", "trl", "ray")
    with tempfile.TemporaryDirectory() as folder:
        compare(folder, options)


if __name__ == "__main__":
    main()
