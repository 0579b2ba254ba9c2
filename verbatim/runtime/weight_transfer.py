"""How the learner's weights reach the engines: through the object store, or by NCCL for as long as that works."""

from collections.abc import Sequence

from ray import ObjectRef

from common.config import Config, RolloutConfig
from common.errors import PeerLostError, RunError, TransferError
from verbatim.runtime import stopping
from verbatim.runtime.cache_loan import CacheLoan
from verbatim.runtime.calls import each
from verbatim.runtime.supervisor import Supervisor

UPDATING = "a weight update"
NCCL_PATIENCE_S = 300  # under `auto`, for each of the engines' answers during a transfer
RECOVERY_S = 60  # for the ranks to come out of a failed transfer


def sends_by_nccl(config: Config, supervisor: Supervisor) -> bool:
    slots = supervisor.slots
    if not (slots.learners and slots.rollouts) or supervisor.has_left_nccl:
        return False
    if config.rollout.weight_transfer != "auto":
        return config.rollout.weight_transfer == "nccl"
    # NCCL refuses two members on one GPU, and its group cannot take a new one.
    has_whole_gpus = all(slot.hardware.gpu_share >= 1 for slot in slots.learners + slots.rollouts)
    applies = has_whole_gpus and not (slots.absent or config.model.lora) and config.rollout.engine != "torch"
    return applies and all(supervisor.call("looking for vLLM", supervisor.ranks | supervisor.rollouts, "has_vllm"))


class WeightTransfer:
    def __init__(self, supervisor: Supervisor, loan: CacheLoan, config: RolloutConfig, by_nccl: bool) -> None:
        self._supervisor, self._loan, self._workers, self.by_nccl = supervisor, loan, config.tensor_parallel, by_nccl
        self._can_fall_back, self._is_proven = config.weight_transfer == "auto", False

    def to_all(self) -> None:
        if self.by_nccl and not self._supervisor.losses:
            self._engines("pause")  # which may find one lost
        if self.by_nccl and self._supervisor.losses:
            self._leave_nccl("a rollout actor was lost, and NCCL's group cannot take its replacement")
        if self.by_nccl:
            self._send_by_nccl()
        else:
            self.through_object_store(list(self._supervisor.serving))

    @stopping.deferred()
    def through_object_store(self, names: Sequence[str]) -> None:
        """At most two buckets exist at once: one is made while the one before is received."""
        supervisor = self._supervisor
        (first, learner), *others = supervisor.ranks.items()
        self._loan.to_learner()
        lending, receiving, is_last = each(dict(others), "lend_shards"), dict[str, ObjectRef](), False
        while not is_last:
            made, bucket = each({first: learner}, "next_bucket")[first]
            is_last = supervisor.wait(UPDATING, {first: made} | receiving, watched=lending)[first]
            receiving = each(supervisor.living(names), "receive", bucket)
        supervisor.wait(UPDATING, receiving | lending)

    def end_trial(self) -> bool:
        """Whether the coming probe is the first since NCCL was chosen, so that a failure of it may be NCCL's."""
        is_on_trial, self._is_proven = self.by_nccl and self._can_fall_back and not self._is_proven, True
        return is_on_trial

    def fall_back(self, cause: str) -> None:
        self._leave_nccl(cause)
        self._supervisor.remove_rollouts()  # they may have half of the weights, or be waiting for the rest

    def _send_by_nccl(self) -> None:
        supervisor, engines = self._supervisor, list(self._supervisor.rollouts.values())
        # Short enough that the learner gives a transfer up before the run loop gives the learner up.
        patience = min(NCCL_PATIENCE_S, supervisor.timeout_s / 2) if self._can_fall_back else supervisor.timeout_s
        timeout = min(2 * patience, supervisor.timeout_s)
        try:
            if not self._is_proven:  # or a transfer that does nothing would pass the first probe
                self._engines("forget_weights")
            sending = each(supervisor.ranks, "send_by_nccl", engines, self._workers, patience)
            version, *_ = supervisor.wait(UPDATING, sending, timeout_s=timeout).values()
            self._engines("resume", version)
        except RunError as error:
            if not self._can_fall_back or isinstance(error, PeerLostError):  # that comes from a group, not from NCCL
                raise
            self.fall_back(str(error))
            try:
                supervisor.wait(UPDATING, each(supervisor.ranks, "__ray_ready__"), timeout_s=min(RECOVERY_S, timeout))
            except RunError:
                raise TransferError("the learner did not come out of the transfer by NCCL") from None

    def _leave_nccl(self, cause: str) -> None:
        self.by_nccl, self._supervisor.has_left_nccl = False, True
        self._supervisor.console.warn(f"{cause}\nFrom now on the weights go through the object store, which is slower")

    def _engines(self, method: str, *arguments: object) -> None:
        self._supervisor.call(UPDATING, self._supervisor.serving, "engine", method, *arguments)
