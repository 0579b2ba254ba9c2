"""Generates the learner's kernels for the model whose folder is its argument, and compiles them for sm_90.

Inductor, Triton and ptxas do all that they would beside a GPU. Nothing is loaded or launched: each graph is then
interpreted on tensors with no values. It prints each kernel as JSON.
"""

import json
import sys
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from common.config import ModelConfig
from common.model.attention import NAME, using
from common.model.distribution import Distribution
from common.model.lora import use_lean_lora
from common.model.trees import Segment
from learner.model import kernels as fused
from learner.model.trainable import add_lora

kernels = []


def compile_only(autotuner, *args, **kwargs):
    autotuner._precompile_worker()
    for binary in (result.kernel for result in autotuner.compile_results):
        facts = {"arch": binary.metadata.target.arch, "bytes": len(binary.asm["cubin"])}
        kernels.append(facts | {"name": binary.name, "shared": binary.metadata.shared})


def compile_and_interpret(graph, inputs, **options):
    interpreted, first = deepcopy(graph), len(kernels)
    compile_fx_inner(graph, inputs, **options)
    for kernel in kernels[first:]:
        kernel["backward"] = bool(options.get("is_backward"))
    return make_boxed_func(interpreted.forward)


def compiled_model(config):
    with torch.device("cuda"), patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=NAME)
        use_lean_lora(
            add_lora(model, ModelConfig(name="unused"), 0)
        )  # made where it belongs, as a fake tensor cannot move
    for layer in model.model.layers:
        layer.forward = fused.compiled_layer(layer)
    return model


def forward_and_backward(model, segments):
    layout, config = fused.FlexLayout(segments, "cuda"), model.config
    with using(layout), torch.autocast("cuda", torch.bfloat16):
        ids = layout.positions
        hidden = model.model(ids, position_ids=ids, use_cache=False).last_hidden_state[0, :512]
        distribution = Distribution.of(model, config.vocab_size - 267, 0.7)
        logprobs, _ = fused.compiled_score(distribution, model.lm_head(hidden), ids[0, :512].clone())
    logprobs.sum().backward()


def main():
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    backend = partial(compile_fx, inner_compile=compile_and_interpret)
    need_a_gpu = dict.fromkeys(["shape_padding", "use_static_triton_launcher", "joint_graph_constant_folding"], False)
    settings = need_a_gpu | {"compile_threads": 1, "force_disable_caches": True}
    torch._C._set_only_lift_cpu_tensors(True)
    with (
        patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        patch.object(CachingAutotuner, "precompile", compile_only),
        patch.object(FakeTensorMode, "may_turn_const", return_value=False),  # or small tensors are really made
        patch.object(fused, "compiled", partial(fused.compiled, backend=backend)),
        torch._inductor.config.patch(settings),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        model = compiled_model(AutoConfig.from_pretrained(sys.argv[1]))
        forward_and_backward(model, [Segment(1024), *[Segment(255, 0)] * 8])
        with torch.compiler.set_stance("fail_on_recompile"):
            forward_and_backward(model, [Segment(700), Segment(90, 0), Segment(300, 1), Segment(41, 0), Segment(999)])
    print(json.dumps(kernels))


if __name__ == "__main__":
    main()
