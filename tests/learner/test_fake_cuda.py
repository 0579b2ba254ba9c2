"""The learner's real step at the sizes of real models, against the estimate of its memory."""

import pytest
from transformers import AutoConfig

from learner.model.memory import Size, estimate
from tests import fake_cuda
from tests.tiny import make_config

pytestmark = pytest.mark.cuda_build

CASES = {
    "4b-lora": ("4B", {}, {"lora": {"rank": 16}}, {}),
    "32b-all-weights-8-ranks": ("32B", {}, {"lora": None}, {"ranks": 8}),
    "32b-offloaded-2-layers": (
        "32B",
        {"num_hidden_layers": 2},
        {"lora": None},
        {"ranks": 8, "offload_optimizer": True},
    ),
    "32b-nf4-shared-2-layers": ("32B", {"num_hidden_layers": 2}, {"lora": {"rank": 16}, "quantization": "nf4"}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_within_15_percent_of_the_peak(tmp_path, case):
    size, changes, model, train = CASES[case]
    folder = fake_cuda.write_config(size, tmp_path / "model", **changes)
    train = train | {"micro_batch_tokens": 8192, "fused_kernels": False}  # compiled code cannot take fake tensors
    config = make_config(folder, model=model, train=train, guard={"max_logprob_gap": 100})
    seen = fake_cuda.measure(config, tmp_path)
    [tokens] = seen["micro_batches"]
    size = Size.of(AutoConfig.from_pretrained(folder), config.model, "cuda")
    expected = estimate(size, config.train, tokens, "cuda", shares_gpu=True)
    assert tokens > 8100
    assert expected.state == pytest.approx(seen["at_rest"], rel=0.01)
    assert expected.peak == pytest.approx(seen["peak"], rel=0.15)
    assert expected.activations == pytest.approx(seen["peak"] - seen["at_rest"], rel=0.15)
    if config.train.offload_optimizer:  # a checkpoint takes the moments a file at a time, and NCCL needs the device
        assert (seen["added_by_listing_moments"], seen["moments_gathered_on"]) == (0, ["cuda"])
