"""Which checks the doctor makes, and in what order."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import metadata
from importlib.util import find_spec

from verbatim.commands.doctor.findings import DoctorResult, Finding, Verdict
from verbatim.commands.doctor.trials import Setup, Trial

INSTALL = "Install Verbatim with its dependencies, as `pip install .` does in its checkout."
OTHER_ENGINE = (
    "Install the versions in the constraints files. If the engine is vLLM, try `verbatim doctor --engine torch`, and "
    "if that passes, set rollout.engine: torch."
)
# The doctor itself works without these.
NEEDED_FOR = {
    "ray": "every run",
    "prometheus_client": "every run",
    "datasets": "data sets from the hub",
    "math_verify": "the math_equivalence reward",
}

DEVICES = Trial(
    "verbatim.commands.doctor.devices:try_devices",
    {
        "torch": "Install a build of torch that this machine's driver supports; nvidia-smi shows its CUDA version.",
        "gpus": "Install a build of torch that supports this GPU, or hide the GPU with CUDA_VISIBLE_DEVICES.",
        "bf16": "Set model.dtype: float32.",
        "nccl": "Run again with NCCL_DEBUG=INFO, and read the log. In a container, give /dev/shm at least 1 GB. Until "
        "then, keep train.ranks and rollout.tensor_parallel at 1, and set rollout.weight_transfer: object_store.",
    },
)
RAY = Trial(
    "verbatim.commands.doctor.local_ray:try_ray",
    {"ray": "Ray needs a loopback interface and room in /tmp and /dev/shm. Its own logs are in /tmp/ray."},
)
KERNELS = Trial("verbatim.commands.doctor.training:try_kernels", {"kernels": "Set train.fused_kernels: false."})
ADAPTER = Trial(
    "verbatim.commands.doctor.training:try_adapter",
    {
        "engine": OTHER_ENGINE,
        "vllm": OTHER_ENGINE,
        "logprob_gap": f"The engine and the learner do not compute the same model. {OTHER_ENGINE}",
        "guard": f"The engine could not sample, or the learner could not take a step. {OTHER_ENGINE}",
        "adapter": f"An adapter or its tag rows do not reach the engine, so LoRA cannot train. {OTHER_ENGINE}",
    },
)
WHOLE_WEIGHTS = Trial(
    "verbatim.commands.doctor.training:try_whole_weights",
    {"whole_weights": f"Whole weights do not reach the engine, so model.lora: null cannot train. {OTHER_ENGINE}"},
)


def examine(engine: str, timeout_s: float, on_finding: Callable[[Finding], object] | None) -> DoctorResult:
    started = time.monotonic()
    found: dict[str, Finding] = {}

    def note(findings: Iterable[Finding]) -> None:
        for finding in findings:
            found[finding.check] = finding
            if on_finding:
                on_finding(finding)

    note([_libraries()])
    note(DEVICES.run(Setup(), timeout_s))
    device = "cpu" if found["gpus"].verdict == "not tried" else "cuda"
    setup = Setup(engine, device, "bfloat16" if found["bf16"].verdict == "pass" else "float32")
    with ExitStack() as stack:
        # Compiling the kernels takes as long as the rest. The engines take turns, each in a process that then ends.
        kernels = stack.enter_context(KERNELS.started(setup, timeout_s)) if device == "cuda" else _without_kernels
        note(RAY.run(setup, timeout_s) if find_spec("ray") else [Finding("ray", "not tried", "it is missing", INSTALL)])
        note(ADAPTER.run(setup, timeout_s))
        note(WHOLE_WEIGHTS.run(setup, timeout_s))
        note(kernels())
    verdicts = {finding.verdict for finding in found.values()}
    verdict: Verdict = "fail" if "fail" in verdicts else "warn" if "warn" in verdicts else "pass"
    return DoctorResult(verdict, setup.device, setup.dtype, time.monotonic() - started, list(found.values()))


def _without_kernels() -> list[Finding]:
    return [Finding("kernels", "not tried", "the fused kernels need a GPU", "Run this again where you will train.")]


def _libraries() -> Finding:
    versions = []
    for name in ("transformers", "peft", "triton", "vllm", "ray"):
        versions += [f"{name} {found.version}" for found in metadata.distributions(name=name)][:1]
    if missing := [f"{name} (for {use})" for name, use in NEEDED_FOR.items() if not find_spec(name)]:
        return Finding("libraries", "warn", f"{', '.join(versions)}; missing: {', '.join(missing)}", INSTALL)
    return Finding("libraries", "pass", ", ".join(versions))
