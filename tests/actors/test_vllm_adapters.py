"""Where an adapter's layers land in vLLM's own model of Qwen3.5, whose cache does not start without a GPU."""

import multiprocessing
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from actors.engines import EngineSettings
from common.hardware import Hardware
from common.model.adapters import lora_tensors
from tests import tiny

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def elsewhere():
    """A worker changes torch for its whole process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def write_model(folder, architecture, is_wrapped):
    config = AutoConfig.from_pretrained(tiny.make_model(folder, architecture)).get_text_config()
    if is_wrapped:
        config = AutoConfig.for_model(architecture, text_config=config.to_dict(), vision_config=tiny.QWEN_VISION)
    model = (AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM).from_config(config)
    model.save_pretrained(folder)
    return type(model).__name__


@contextmanager
def worker_for(settings, class_name, scratch):
    """With the arguments that our engine gives vLLM, and the model loaded."""
    from vllm import ModelRegistry
    from vllm.config import set_current_vllm_config
    from vllm.distributed import destroy_model_parallel
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.models import qwen3_5
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from actors.engines.vllm_engine import _arguments

    # As on a GPU. Our platform has no kernel for experts that LoRA could wrap, and this one is built but never run.
    method.select_unquantized_moe_backend = lambda **_: (method.UnquantizedMoeBackend.TRITON, TritonExperts)
    ModelRegistry.register_model(class_name, getattr(qwen3_5, class_name))  # or it is imported in a further process
    config, worker = _arguments(settings, []).create_engine_config(), WorkerWrapperBase(rpc_rank=0)
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": f"file://{scratch}/store"}
    worker.init_worker([{"vllm_config": config, "is_driver_worker": True, "shared_worker_lock": None, **place}])
    try:
        with set_current_vllm_config(config):
            worker.init_device()
            worker.load_model()
        yield worker
    finally:
        destroy_model_parallel()


def by_block(tensors):
    """The values of each factor in each layer's mixer, attention or feed-forward block, however those are packed."""
    values = defaultdict(set)
    for name, tensor in tensors:
        if own := set(tensor[tensor != 0].tolist()):
            values[re.search(r"(layers\.\d+\.\w+).*lora_([ab])", name.lower()).groups()] |= own
    return values


def written_and_landed(scratch, architecture, is_wrapped, experts):
    from vllm.lora.request import LoRARequest

    class_name = write_model(folder := scratch / "model", architecture, is_wrapped)
    trainer = tiny.start_stage(folder, model={"lora": {"rank": 8, "alpha": 8, "experts": experts}})
    written = {name: tensor.data.normal_() for name, tensor in lora_tensors(trainer.policy.model).items()}
    adapter = tiny.write_files(trainer.export(), scratch / "adapter")
    rollout = tiny.make_config(folder, rollout={"max_sequences": 2}).rollout
    settings = EngineSettings(trainer.settings.source.base, rollout, Hardware(), trainer.tokenizer.id_count, (), 64, 0)
    with worker_for(settings, class_name, scratch) as worker:
        assert worker.add_lora(LoRARequest("policy", 1, str(adapter), is_3d_lora_weight=experts))
        assert worker.unused_adapter_layers(1) == []
        buffers = [
            (f"{name}.{key}", tensor)
            for name, layer in worker.get_model().named_modules()
            for key, parts in vars(layer).items()
            if re.search(r"lora_[ab]_stacked", key)
            for tensor in parts
        ]
    return by_block(written.items()), by_block(buffers)


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["text", "wrapped"])
@pytest.mark.parametrize(
    ("architecture", "experts"), [("qwen3_5", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True)]
)
def test_all_of_a_qwen3_5_adapter_lands_in_vllms_model(elsewhere, tmp_path, architecture, experts, is_wrapped):
    written, landed = elsewhere.submit(written_and_landed, tmp_path, architecture, is_wrapped, experts).result()
    assert len(written) == 2 * 2 * 2
    assert landed.keys() == written.keys()
    assert [block for block in written if landed[block] != written[block]] == []
