"""Chooses how the weights travel to the engines."""

from collections.abc import Callable

from common.config import Config
from verbatim.runtime.placement import Slots

NCCL_PATIENCE_S = 300  # under `auto`, for each of the engines' answers during a transfer


def sends_by_nccl(config: Config, slots: Slots, all_have_vllm: Callable[[], bool]) -> bool:
    """`all_have_vllm` asks the learner and the engines, which takes time, and so is called last."""
    if not (slots.learners and slots.rollouts):
        return False
    if config.rollout.weight_transfer != "auto":
        return config.rollout.weight_transfer == "nccl"
    # NCCL refuses two members on one GPU.
    has_whole_gpus = all(slot.hardware.gpu_share >= 1 for slot in slots.learners + slots.rollouts)
    return has_whole_gpus and not config.model.lora and config.rollout.engine != "torch" and all_have_vllm()


def nccl_patience(config: Config) -> float:
    """Short enough that the learner gives a transfer up before the run loop gives the learner up."""
    timeout = config.run.timeout_s
    return min(NCCL_PATIENCE_S, timeout / 2) if config.rollout.weight_transfer == "auto" else timeout
