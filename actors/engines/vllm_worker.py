"""Methods that vLLM mixes into its worker process."""

from typing import cast

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.worker_base import WorkerBase


class WorkerExtension:
    def repack_head(self) -> None:
        """On a CPU the head computes with a packed copy of its weights, which a reload leaves stale if it is tied."""
        worker = cast(WorkerBase, self)
        if worker.device_config.device_type != "cpu":
            return
        for module in worker.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)
