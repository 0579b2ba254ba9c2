"""Serves the latest step's metrics to Prometheus. Every label's values come from the config or from a fixed list."""

import errno
import time
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from typing import Self

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from common.config import Config
from common.errors import FingerprintError, GapError, InputError, VerbatimError
from common.hardware import GB
from common.messages import GAP, PROBE_GAP
from verbatim.monitoring.metrics import KL, Metrics

# The name in Prometheus, less its prefix; the name in metrics.jsonl; the help text.
GAUGES = (
    ("step", "step", "The last finished step"),
    ("reward_mean", "reward", "Mean reward of the step's scored completions"),
    ("reward_variance_within_groups", "reward_variance_within_groups", "Mean over groups of the rewards' variance"),
    ("frac_reward_zero_std", "frac_reward_zero_std", "Share of groups whose rewards are all equal"),
    ("unscored_ratio", "frac_unscored", "Share of completions with no reward"),
    ("dead_signal", "dead_signal", "1 if no group's rewards differed for guard.dead_signal_steps, short of the best"),
    ("eval_reward_mean", "eval_reward", "Mean reward of the last held-out evaluation"),
    ("eval_step", "eval_step", "The step after which the last evaluation was made"),
    ("completion_tokens_mean", "completions/mean_length", "Mean length of the step's completions"),
    ("truncated_ratio", "completions/clipped_ratio", "Share of completions that reached the token limit"),
    ("drift_completions_ratio", "drift/completions", "Share of turns that encoding again would change"),
    ("drift_tokens_ratio", "drift/tokens", "Share of tokens that encoding again would change"),
    ("tool_failure_ratio", "tools/failure_frequency", "Share of tool calls that failed"),
    ("spliced_ratio", "episodes/frac_spliced", "Share of an agent's later turns that extended the sampled IDs"),
    ("logprob_gap_mean", f"{GAP}/mean", "Mean absolute gap between sampler and learner"),
    ("logprob_gap_max", f"{GAP}/max", "Largest absolute gap between sampler and learner"),
    ("probe_logprob_gap_mean", f"{PROBE_GAP}/mean", "Mean absolute gap of the worst engine, at the last probe"),
    ("probe_step", f"{PROBE_GAP}/step", "The step after which the last probe was made"),
    ("logprob_gap_limit", "sampling/logp_difference_limit", "The mean gap above which the run stops"),
    ("staleness_steps_mean", "staleness/mean", "Mean lag of the weights that sampled the step's tokens"),
    ("staleness_steps_max", "staleness/max", "Largest lag of the weights that sampled the step's tokens"),
    ("sampled_tokens_per_second", "sampled_tokens_per_second", "Sampled tokens over the whole step's time"),
    ("step_duration_seconds", "step_time", "Time of the last step"),
    ("loss", "loss", "The last step's loss"),
    ("gradient_norm", "grad_norm", "Norm of the last step's gradient, before clipping"),
    ("entropy_mean", "entropy", "Mean entropy where the step's trained tokens were sampled"),
    ("reverse_kl_per_byte", KL, "From the teacher, in nats, on the step's samples"),
    ("eval_reverse_kl_per_byte", f"eval_{KL}", "The same on the last held-out evaluation"),
    ("unaligned_ratio", "distill/frac_masked", "Share of sampled tokens that the teacher could not score"),
)
# The same, with a label whose value stands for the braces.
LABELLED = (
    ("function_reward_mean", "reward", "rewards/{}/mean", "One reward function's mean"),
    ("function_reward_variance_within_groups", "reward", "rewards/{}/variance_within_groups", "And its variance"),
    ("tag_ratio", "tag", "tags/{}/rate", "Share of completions that have the tag"),
    ("tag_probability", "tag", "tags/{}/probability", "In SFT, the tag's mean probability where it belongs"),
    ("phase_duration_seconds", "phase", "time/{}", "Time of one part of the last step"),
)
PHASES = "waiting", "learner", "forward_backward", "optimizer", "weight_update", "generation", "rewards", "teacher"
MOST_TAGS = 100
# The prefixes of what is measured only every so many steps. It is served until the next such measurement, with its
# step, as a scrape would usually miss it otherwise.
PERIODIC = "eval_", f"{PROBE_GAP}/"
CAUSES: dict[type[BaseException], str] = {GapError: "logprob_gap", FingerprintError: "fingerprint"}


class Exporter:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._latest: Metrics = {}
        self._of_step: Metrics = {}
        self._periodic: dict[str, Metrics] = {}
        self._progress_at = time.time()
        self._finished_at: float | None = None
        # From 0, as a rate cannot see the step up from absent.
        self._errors = Counter(dict.fromkeys(config.reward_weights, 0))
        self.restarts = Counter(dict.fromkeys(("run", "rollout", "tokenizer", "reward", "tool"), 0))
        self._failures = dict.fromkeys([*CAUSES.values(), "other"], 0)
        self._tokens = 0
        self._server = None
        self.url: str | None = None
        if (settings := config.metrics).port is None:
            return
        registry = CollectorRegistry()
        registry.register(self)
        # A second run on the machine takes any port, unless the user asked for this one.
        for port in [settings.port] if "port" in settings.model_fields_set else [settings.port, 0]:
            try:
                self._server, _ = start_http_server(port, settings.host, registry)
                self.url = f"http://{settings.host}:{self._server.server_port}/metrics"
                return
            except OSError as error:
                cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise InputError(f"metrics: cannot listen on {settings.host}:{settings.port}: {cause}. Change its port or host")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """It outlasts the actors for a while, so that the last step and the cause of a failure are scraped."""
        if not self._server:
            return
        self._finished_at = None if kind else time.time()
        try:
            if kind and issubclass(kind, VerbatimError):
                self._failures[CAUSES.get(kind, "other")] += 1
            if not kind or issubclass(kind, VerbatimError):
                time.sleep(self._config.metrics.linger_s)
        finally:
            self._server.shutdown()
            self._server.server_close()

    def publish(self, metrics: Metrics) -> None:
        """Takes a step's metrics, or those of an evaluation between two steps."""
        for prefix in PERIODIC:
            if measured := {key: value for key, value in metrics.items() if key.startswith(prefix)}:
                self._periodic[prefix] = measured | {f"{prefix}step": metrics["step"]}
        of_step = {key: value for key, value in metrics.items() if not key.startswith(PERIODIC)}
        self._of_step = self._of_step | of_step if of_step.keys() == {"step"} else of_step
        # Replaced whole, as the server's thread reads it.
        self._latest = dict(ChainMap(self._of_step, *self._periodic.values()))
        self._progress_at = time.time()
        self._tokens += metrics.get("sampled_tokens", 0)
        for name in self._errors:
            self._errors[name] += metrics.get(f"rewards/{name}/errors", 0)

    def collect(self) -> Iterator[Metric]:
        latest, config = self._latest, self._config

        def family(kind: type, name: str, meaning: str, values: Mapping[str, float | None], label: str = "") -> Metric:
            metric = kind(f"verbatim_{name}", meaning, labels=["run", label] if label else ["run"])
            for key, value in values.items():
                if value is not None:  # what was not measured is absent, never 0
                    metric.add_metric([config.run.dir.name, key], value)
            return metric

        for name, key, meaning in GAUGES:
            yield family(GaugeMetricFamily, name, meaning, {"": latest.get(key)})
        tags = [key[5:].rpartition("/")[0] for key in latest if key.startswith("tags/")][:MOST_TAGS]
        choices = {"reward": list(config.reward_weights), "tag": tags, "phase": PHASES}
        for name, label, key, meaning in LABELLED:
            yield family(
                GaugeMetricFamily, name, meaning, {c: latest.get(key.format(c)) for c in choices[label]}, label
            )
        peak = latest.get("memory/learner_peak_gb")
        for name, meaning, value in (
            ("planned_steps", "train.steps", config.train.steps),
            ("last_progress_timestamp_seconds", "When the run began, or last ended a step", self._progress_at),
            ("finished_timestamp_seconds", "When the run ended by itself, with no failure", self._finished_at),
            ("learner_peak_memory_bytes", "Of the largest rank, since it started", peak and peak * GB),
        ):
            yield family(GaugeMetricFamily, name, meaning, {"": value})
        yield family(CounterMetricFamily, "sampled_tokens", "Tokens sampled for training", {"": self._tokens})
        yield family(
            CounterMetricFamily, "reward_errors", "Completions that a reward failed on", self._errors, "reward"
        )
        yield family(CounterMetricFamily, "restarts", "Processes that were replaced", self.restarts, "component")
        yield family(CounterMetricFamily, "failures", "1 for what ended the run", self._failures, "cause")
