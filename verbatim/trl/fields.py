"""What becomes of each field of TRL's `GRPOConfig` and of PEFT's `LoraConfig`. A name may have a `*` in it."""

import warnings
from collections.abc import Iterator
from dataclasses import MISSING, fields
from fnmatch import fnmatchcase
from typing import Any

from peft import LoraConfig, PeftConfig
from trl import GRPOConfig

from common.errors import InputError
from common.model.lora import EXPERT_MATRICES, are_expert_matrices

HONOURED = """output_dir seed use_cpu bf16 model_init_kwargs trust_remote_code chat_template_kwargs shuffle_dataset
    max_steps num_train_epochs per_device_train_batch_size gradient_accumulation_steps generation_batch_size
    steps_per_generation learning_rate warmup_steps weight_decay max_grad_norm gradient_checkpointing beta epsilon
    activation_checkpointing epsilon_high reward_weights mask_truncated_completions num_generations temperature top_p
    top_k num_generations_eval max_completion_length max_tool_calling_iterations use_vllm vllm_tensor_parallel_size
    logging_strategy logging_steps logging_first_step run_name report_to eval_strategy eval_steps eval_on_start
    save_strategy save_steps save_total_limit load_best_model_at_end metric_for_best_model greater_is_better r
    lora_alpha use_rslora target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out
    target_parameters"""
# These change how TRL computes or what it shows, or serve an option that is refused. None changes what is learned.
IRRELEVANT = """dataloader_* ddp_* torch_* hub_* trackio_* vllm_server_* vllm_group_port vllm_model_impl tf32 project
    vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length use_transformers_* use_liger_kernel debug
    liger_kernel_config transformers_continuous_batching_config cache_implementation use_cache *_checkpointing_kwargs
    ds3_gather_for_generation pad_to_multiple_of average_tokens_across_devices accelerator_config parallelism_config
    local_rank auto_find_batch_size *_full_eval per_device_eval_batch_size eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps prediction_loss_only include_* batch_eval_metrics label_* length_column_name data_seed
    train_sampling_strategy remove_unused_columns disable_dropout log_level* log_on_each_node log_multimodal do_*
    log_unique_prompts num_completions_to_print logging_nan_inf_filter disable_tqdm skip_memory_metrics save_only_model
    save_on_each_node enable_jit_checkpoint resume_from_checkpoint sapo_* vespo_* ref_model_* entropy_coef_* fsdp_config
    entropy_target task_type peft_type peft_version auto_mapping base_model_name_or_path revision inference_mode
    megatron_core qalora_group_size runtime_config ensure_weight_tying loftq_config eva_config corda_config astra_config
    lora_ga_config"""
# Verbatim does these jobs in its own way, and says so if one is set.
REPLACED = {
    "lora_dropout": "there is no dropout, as it would part the learner from the sampler",
    "vllm_importance_sampling_*": "each token is always weighted by its ratio to the sampler",
    "vllm_mode": "the run starts its own engines, and uses no server",
    "deepspeed fsdp": 'to shard the learner, give the trainer overrides=["train.ranks=N"]',
    "cast_lm_head_to_fp32 full_determinism": "the learner and the engines choose their own kernels",
    "log_completions log_completions_hub_repo": "every completion is stored, and `verbatim inspect` shows them",
}
OWN_LOSS = "leave it out, or write that objective as a function for train.loss"
PLAIN_LORA = "leave it out, as only plain LoRA can be trained"
REFUSED = {
    "fp16": "set bf16=True, or neither for fp32",
    "num_iterations": "a sample trains once; raise steps_per_generation for several updates from each batch",
    "adam_* optim_args optim_target_modules lr_scheduler_kwargs": "leave it out, as AdamW has torch's defaults",
    "repetition_penalty generation_kwargs vllm_structured_outputs_regex": "use temperature, top_p and top_k",
    "delta top_entropy_quantile entropy_coef use_adaptive_entropy use_bias_correction_kl": OWN_LOSS,
    "off_policy_mask_threshold": 'give the trainer overrides=["train.ratio_mask=[0.5, 5]"] in its place',
    "sync_ref_model neftune_noise_alpha eval_delay": "leave it out, as there is no such feature",
    "ignore_data_skip restore_callback_states_from_checkpoint": "leave it out; a resume restores all but callbacks",
    "push_to_hub": "call trainer.model.push_to_hub(...) after training",
    "bias lora_bias modules_to_save trainable_token_indices": "leave it out, or drop peft_config to train all weights",
    "rank_pattern alpha_pattern use_dora use_qalora use_bdlora layer_replication alora_invocation_tokens": PLAIN_LORA,
    "megatron_config velora_config monteclora_config arrow_config kasa_config": PLAIN_LORA,
}
CHOICES: dict[str, tuple[object, ...]] = {
    "loss_type": ("dapo", "grpo", "dr_grpo", "cispo", "bnpo"),
    "importance_sampling_level": ("token", "sequence"),
    "scale_rewards": ("group", "batch", "none"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "lr_scheduler_type": ("linear", "cosine", "constant", "constant_with_warmup"),
    "optim": ("adamw_torch", "adamw_torch_fused"),
    "init_lora_weights": (True, False, "gaussian", "orthogonal"),
    "min_p": (None, 0),
    "router_aux_loss_coef": (None, 0),
}


def is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def review(args: GRPOConfig, adapter: PeftConfig | None) -> None:
    """Refuses all that cannot be honoured, and warns of what is replaced."""
    if adapter and not isinstance(adapter, LoraConfig):
        raise InputError(f"peft_config: {type(adapter).__name__} is not supported; use a LoraConfig")
    targets, has_ranks = getattr(adapter, "target_parameters", None), getattr(adapter, "rank_pattern", None)
    if targets and (has_ranks or not are_expert_matrices(targets)):
        raise InputError(
            f"LoraConfig: target_parameters={sorted(targets)} is not supported; use "
            f"{[f'experts.{matrix}' for matrix in EXPERT_MATRICES]} with one rank, or leave it out. Keep experts and "
            "routers out of target_modules, as PEFT moves them here, also for 'all-linear'"
        )
    if faults := [*_faults(args, GRPOConfig), *(_faults(adapter, LoraConfig) if adapter else ()), *_conflicts(args)]:
        raise InputError("\n".join(faults))


def quantization(given: Any, is_named: bool, adapter: PeftConfig | None) -> str | None:
    """`model.quantization` for a script's `quantization_config`, which may be a dict."""
    if not given:
        return None
    own = given if isinstance(given, dict) else given.to_dict()
    if not (own.get("load_in_4bit") and own.get("bnb_4bit_quant_type") == "nf4") or own.get("llm_int8_skip_modules"):
        raise InputError(
            "GRPOTrainer: this quantization_config is not supported; use "
            "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4') with no modules to skip, or leave it out"
        )
    if not (is_named and adapter):
        raise InputError("GRPOTrainer: quantization_config needs the model's name and a peft_config, as in QLoRA")
    if own.get("bnb_4bit_use_double_quant"):
        warnings.warn("bnb_4bit_use_double_quant has no effect: each block's scale keeps its 16 bits", stacklevel=1)
    return "nf4"


def _faults(config: Any, kind: type) -> Iterator[str]:
    """Fields that a subclass adds are the script's own."""
    for field in fields(kind):
        name, value = field.name, getattr(config, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        given = f"{kind.__name__}: {name}={getattr(value, 'value', value)!r:.80}"
        if value in CHOICES.get(name, (default, {}, [])):
            continue
        if name in CHOICES:
            yield f"{given} is not supported; use one of {', '.join(map(repr, CHOICES[name]))}"
        elif reason := next((text for names, text in REPLACED.items() if is_among(name, names)), None):
            warnings.warn(f"{given} has no effect: {reason}", stacklevel=1)  # from one place, so that it is shown once
        elif not is_among(name, f"{HONOURED} {IRRELEVANT}"):
            remedies = (text for names, text in REFUSED.items() if is_among(name, names))
            yield f"{given} is not supported; {next(remedies, 'leave it out, as it is newer than Verbatim')}"


def _conflicts(args: GRPOConfig) -> Iterator[str]:
    fewer, more = sorted([args.gradient_accumulation_steps, args.steps_per_generation])
    if more % fewer:
        yield "steps_per_generation must be a multiple or a divisor of gradient_accumulation_steps"
    if args.loss_type == "bnpo" and args.gradient_accumulation_steps > 1:
        yield "loss_type='bnpo' depends on how gradient_accumulation_steps cuts a batch; use 'dapo'"
    if args.importance_sampling_level == "sequence" and args.loss_type != "grpo":
        yield "importance_sampling_level='sequence' needs loss_type='grpo', as in GSPO"
    if args.metric_for_best_model in ("loss", "eval_loss"):
        yield "evaluation computes no loss, so set metric_for_best_model to another figure, such as 'eval_reward'"
    if not args.max_completion_length:
        yield "max_completion_length must be a number, which the memory plan needs"
    if others := set(args.report_to) - {"tensorboard", "wandb", None}:
        yield f"report_to={min(others)!r} is not supported; use 'tensorboard', 'wandb' or a callback"
    if args.world_size > 1:
        yield 'start the script with plain python, and give the trainer overrides=["train.ranks=N"]'
