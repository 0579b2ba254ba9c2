"""Runs one TRL script under both trainers, and compares their held-out reward and their whole wall time."""

import argparse
import random
import tempfile
import time
from importlib import import_module

from benchmarks.measuring import MODEL, THREADS, alone, describe_machine, ratio, spread
from configs.quickstart.rewards import f1

TRAINERS = {"TRL": "trl", "Verbatim": "verbatim.trl"}
SAMPLES, NEW_TOKENS, FACTS, HELD_OUT = 8, 8, 6, 32
NAMES = ["Noor", "Gus", "Mia", "Hana", "Omar", "Dev", "Ivan", "Sara", "Tom", "Lena", "Paul", "Rosa"]
CITIES = ["Delhi", "Lima", "Tokyo", "Seoul", "Rome", "Cairo", "Vienna", "Paris", "Oslo", "Madrid", "Dublin", "Berlin"]
INSTRUCTION = (
    "The notes below are from the address book of a small company, and say where each member of the team lives. "
    "Read them with care, and then answer the question that follows with the name of the city.\n\n"
)


def rows(split, count):
    """The quick start's task, with an instruction and more facts."""
    rng, made = random.Random(split), []
    for _ in range(count):
        facts = list(zip(rng.sample(NAMES, FACTS), rng.sample(CITIES, FACTS), strict=True))
        notes, (name, city) = " ".join(f"{who} lives in {where}." for who, where in facts), rng.choice(facts)
        question = f"Question: Where does {name} live?\nAnswer: {name} lives in"
        made.append({"prompt": f"{INSTRUCTION}{notes}\n{question}", "answer": city})
    return made


def script(package, out, seed, options):
    """The two sides differ in `package` alone. The micro-batch of 8 is TRL's fastest in whole_step.py's search."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig

    torch.set_num_threads(THREADS)
    library = import_module(package)
    args = library.GRPOConfig(
        output_dir=out,
        seed=seed,
        max_steps=options["steps"],
        learning_rate=options["lr"],
        lr_scheduler_type="constant",
        num_generations=SAMPLES,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=options["prompts"],
        max_completion_length=NEW_TOKENS,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer = library.GRPOTrainer(options["model"], f1, args, Dataset.from_list(rows("train", 256)), peft_config=lora)
    trainer.train()
    trainer.save_model(f"{out}/trained")


def held_out_rewards(name, adapters):
    """By greedy decoding in plain transformers, with neither trainer: before training, and with each saved adapter."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, held_out = AutoTokenizer.from_pretrained(name, padding_side="left"), rows("held out", HELD_OUT)
    inputs, rewards = tokenizer([row["prompt"] for row in held_out], padding=True, return_tensors="pt"), []
    for adapter in [None, *adapters]:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        rewards.append(sum(f1(texts, [row["answer"] for row in held_out])) / HELD_OUT)
    return rewards


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--prompts", type=int, default=3, help=f"in a step, each with {SAMPLES} samples")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seeds", type=int, default=3)
    options = vars(parser.parse_args())
    describe_machine("torch", "transformers", "peft", "trl", "ray")
    seconds = {side: [] for side in TRAINERS}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options["seeds"]):
            for side, package in TRAINERS.items():
                started = time.perf_counter()
                alone(script, package, f"{folder}/{side}-{seed}", seed, options)
                seconds[side].append(time.perf_counter() - started)
                print(f"{side}, seed {seed}: {seconds[side][-1]:.1f} s", flush=True)
        adapters = [f"{folder}/{side}-{seed}/trained" for side in TRAINERS for seed in range(options["seeds"])]
        before, *after = alone(held_out_rewards, options["model"], adapters)
    print(f"Held-out reward before training: {before:.3f}")
    for index, side in enumerate(TRAINERS):
        rewards = after[index * options["seeds"] :][: options["seeds"]]
        print(f"{side}: held-out reward {spread(rewards, '.3f')}, in {spread(seconds[side])} s with start-up")
    print(f"Verbatim is {ratio(seconds['TRL'], seconds['Verbatim'])} times sooner")


if __name__ == "__main__":
    main()
