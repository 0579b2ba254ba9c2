"""The learner's generated kernels, compiled for an H100 on a machine that has none."""

import pytest

from tests import fake_cuda

SHARED_BYTES = 227 * 1024  # the most that one block may have on sm_90


@pytest.mark.cuda_build
def test_layers_attention_and_the_head_compile_for_sm_90_forward_and_backward(tmp_path):
    kernels = fake_cuda.run("kernels", fake_cuda.write_config("4B", tmp_path, num_hidden_layers=1), tmp_path)
    assert {kernel["arch"] for kernel in kernels} == {90}
    assert all(kernel["bytes"] > 1000 and kernel["shared"] <= SHARED_BYTES for kernel in kernels)
    for is_backward in (False, True):
        names = " ".join(kernel["name"] for kernel in kernels if kernel["backward"] == is_backward)
        assert all(part in names for part in ("tem_fused", "flex_attention", "log_softmax", "silu", "pow")), names
