"""Methods that vLLM mixes into its worker process."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import psutil  # vLLM depends on it
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.worker_base import WorkerBase

from common.model.adapters import rows_for_engine
from common.model.vocabulary_files import PER_LAYER_TABLE


class WorkerExtension:
    def end_with(self, pid: int) -> None:
        """If its actor is killed, this process would otherwise keep the GPU from the replacement."""
        actor = psutil.Process(pid)

        def watch() -> None:
            with suppress(psutil.NoSuchProcess):
                while actor.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(1)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def omit_sets_above(self, size: int) -> None:
        """vLLM returns the kept sets of all requests or of none, and an evaluation's can be the whole vocabulary."""
        to_lists = SamplingMaskTensors.tolists

        def bounded(sets: SamplingMaskTensors, *arguments: Any) -> Any:
            return to_lists(sets._replace(counts=sets.counts.where(sets.counts <= size, 0)), *arguments)

        cast(Any, SamplingMaskTensors).tolists = bounded

    def unused_adapter_layers(self, adapter_id: int) -> list[str]:
        """vLLM accepts an adapter whose layer names match nothing in its model, and ignores those layers."""
        manager = cast(Any, self).model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(adapter_id)
        used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        return sorted(name for name, weights in adapter.loras.items() if id(weights) not in used)

    def write_rows(self, folder: str) -> None:
        """vLLM's adapters cannot carry token rows, so they go into the base weights. A tied head shares them."""
        worker, rows = cast(WorkerBase, self), rows_for_engine(Path(folder))
        for name, module in worker.get_model().named_modules():
            if (
                isinstance(module, VocabParallelEmbedding)
                and module.org_vocab_size == worker.model_config.get_vocab_size()
                and PER_LAYER_TABLE not in name
            ):
                shard = module.shard_indices
                for token, row in rows["output" if isinstance(module, ParallelLMHead) else "input"].items():
                    if shard.org_vocab_start_index <= token < shard.org_vocab_end_index:
                        module.get_parameter("weight").data[token - shard.org_vocab_start_index] = row

    def zero_matrices(self) -> None:
        """Vectors stay, as some of them are scales that no checkpoint has."""
        for parameter in cast(WorkerBase, self).get_model().parameters():
            if parameter.ndim > 1:
                parameter.data.zero_()
