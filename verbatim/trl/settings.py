"""Translates TRL's config into ours. TRL's step is one update, and ours one batch, which may serve several."""

import math
import os
from typing import Any

from trl import GRPOConfig
from trl.trainer.utils import get_callable_name

from common.errors import InputError

MAX_TURNS = 8  # TRL has no limit but that on tokens, and the memory plan needs one


class Pace:
    """Our step's groups and updates, and how many of those steps an epoch and the run have."""

    def __init__(self, args: GRPOConfig, rows: int) -> None:
        passes = max(args.gradient_accumulation_steps, args.steps_per_generation)
        self.groups = args.per_device_train_batch_size * passes // args.num_generations
        self.updates, self.epoch = passes // args.gradient_accumulation_steps, max(1, rows // self.groups)
        steps = args.max_steps / self.updates if args.max_steps > 0 else args.num_train_epochs * self.epoch
        self.steps = math.ceil(steps)

    def every(self, updates: float | None, strategy: str = "steps") -> int | None:
        """One of TRL's intervals in our steps. Below 1 it is a share of the run."""
        if strategy == "steps" and updates:
            return math.ceil(updates * self.steps if updates < 1 else updates / self.updates)
        return self.epoch if strategy == "epoch" else None


def translate(args: GRPOConfig, pace: Pace) -> dict[str, Any]:
    """All that the config decides by itself. It has passed `fields.review`."""
    schedule = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    loss = "gspo" if args.importance_sampling_level == "sequence" else args.loss_type.replace("bnpo", "dapo")
    is_gdpo = args.multi_objective_aggregation == "normalize_then_sum"
    sampling = {"temperature": args.temperature, "top_p": args.top_p, "top_k": max(args.top_k or 0, 0) or None}
    engine = {"engine": "vllm", "tensor_parallel": args.vllm_tensor_parallel_size} if args.use_vllm else {}
    calls, best = args.max_tool_calling_iterations, args.eval_strategy != "no" and args.metric_for_best_model
    wandb = {"project": os.environ.get("WANDB_PROJECT", "huggingface"), "name": args.run_name}
    trackers = {name: wandb if name == "wandb" else True for name in filter(None, args.report_to)}
    return {
        "rollout": {"group_size": args.num_generations, "max_tokens": args.max_completion_length} | sampling | engine,
        "episode": {"max_turns": MAX_TURNS if calls is None else calls + 1},
        "train": {
            "steps": pace.steps,
            "groups_per_step": pace.groups,
            "minibatches": pace.updates,
            "lr": args.learning_rate,
            "schedule": schedule.removesuffix("_with_warmup"),
            "warmup_steps": 0 if schedule == "constant" else pace.every(args.warmup_steps) or 0,
            "weight_decay": args.weight_decay,
            "max_grad_norm": args.max_grad_norm or None,
            "gradient_checkpointing": bool(args.gradient_checkpointing),
            "loss": loss,
            **({"advantage": "gdpo"} if is_gdpo else {"scale_rewards": args.scale_rewards}),
            "clip_low": args.epsilon,
            "clip_high": args.epsilon_high - 1 if loss == "cispo" else args.epsilon_high,  # CISPO's is the cap itself
            "kl_coef": args.beta,
            "mask_truncated": args.mask_truncated_completions,
        },
        "eval": {
            **sampling,
            "samples": args.num_generations_eval or args.num_generations,
            "every": pace.every(args.eval_steps, args.eval_strategy),
            "best": ("eval_" if args.greater_is_better else "-eval_") + best.removeprefix("eval_") if best else None,
        },
        "resources": {"learner": {"gpus": 0}, "rollout": {"gpus": 0}} if args.use_cpu else {},
        "metrics": {"port": None} | trackers,
        "run": {
            "seed": args.seed,
            "checkpoint_every": pace.every(args.save_steps, args.save_strategy) or pace.steps,
            "keep_checkpoints": args.save_total_limit or None,
        },
    }


def rewards(given: Any, args: GRPOConfig) -> list[dict[str, Any]]:
    functions = given if isinstance(given, list) else [] if given is None else [given]
    if len(weights := args.reward_weights or [1] * len(functions)) != len(functions):
        raise InputError(f"GRPOConfig: reward_weights has {len(weights)} numbers, for {len(functions)} reward_funcs")
    named: dict[str, dict[str, Any]] = {}
    for number, (function, weight) in enumerate(zip(functions, weights, strict=True), 1):
        if hasattr(function, "save_pretrained"):
            raise InputError("reward_funcs: save the reward model with its tokenizer, and pass the folder's name")
        is_model = isinstance(function, str)
        name = function.rstrip("/").rpartition("/")[2] if is_model else get_callable_name(function)
        model = {"model": function, "trust_remote_code": args.trust_remote_code}
        entry = {"function": "reward_model", "options": model} if is_model else {"function": function}
        named[f"{name}_{number}" if name in named else name] = entry | {"weight": weight}
    return [entry | {"name": name} for name, entry in named.items()]
