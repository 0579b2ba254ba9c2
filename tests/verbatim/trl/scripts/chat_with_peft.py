"""Chat data, a model and a tokenizer as objects, a LoRA adapter, and an evaluation afterwards."""

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token

dataset = Dataset.from_dict({"topic": ["rain", "snow", "fog", "wind", "sun", "hail"]})
dataset = dataset.map(lambda row: {"prompt": [{"role": "user", "content": f"Write about {row['topic']}."}]})
dataset = dataset.train_test_split(test_size=2, seed=0)


def lower_case(completions, **kwargs):
    return [sum(map(str.islower, completion[0]["content"])) for completion in completions]


args = GRPOConfig(
    output_dir="out",
    num_generations=4,
    steps_per_generation=2,
    max_completion_length=12,
    max_steps=4,
    learning_rate=1e-2,
    lr_scheduler_type="cosine",
    top_p=0.9,
    logging_steps=2,
    use_cpu=True,
)
trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=lower_case,
    args=args,
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules="all-linear"),
)
trainer.model.print_trainable_parameters()
trainer.train()
print(trainer.evaluate()["eval_reward"])
trainer.save_model("trained")
