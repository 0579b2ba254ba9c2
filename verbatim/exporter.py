"""Serves the latest step's metrics to Prometheus."""

import errno
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from common.config import MetricsConfig
from common.errors import InputError
from verbatim.metrics import Metrics

# The name in Prometheus, less its prefix; the name in metrics.jsonl; the help text.
GAUGES = (
    ("step", "step", "The last finished step"),
    ("reward_mean", "reward", "Mean reward of the step's scored completions"),
    ("reward_variance_within_groups", "reward_variance_within_groups", "Mean over groups of the rewards' variance"),
    ("frac_reward_zero_std", "frac_reward_zero_std", "Share of groups whose rewards are all equal"),
    ("logprob_gap_mean", "sampling/sampling_logp_difference/mean", "Mean absolute gap between sampler and learner"),
    ("logprob_gap_max", "sampling/sampling_logp_difference/max", "Largest absolute gap between sampler and learner"),
    ("sampled_tokens_per_second", "sampled_tokens_per_second", "Sampled tokens over the whole step's time"),
    ("step_duration_seconds", "step_time", "Time of the last step"),
    ("loss", "loss", "The last step's loss"),
    ("eval_reward_mean", "eval_reward", "Mean reward of the last held-out evaluation"),
)


class Exporter:
    def __init__(self, config: MetricsConfig) -> None:
        self._latest: Metrics = {}
        self._errors: Counter[str] = Counter()
        self._tokens = 0
        self._server = None
        self.url: str | None = None
        if config.port is None:
            return
        registry = CollectorRegistry()
        registry.register(self)
        # A second run on the machine takes any port, unless the user asked for this one.
        for port in [config.port] if "port" in config.model_fields_set else [config.port, 0]:
            try:
                self._server, _ = start_http_server(port, config.host, registry)
                self.url = f"http://{config.host}:{self._server.server_port}/metrics"
                return
            except OSError as error:
                cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise InputError(f"metrics: cannot listen on {config.host}:{config.port}: {cause}. Change metrics.port or host")

    def publish(self, metrics: Metrics) -> None:
        self._latest = self._latest | metrics  # replaced whole, as the server's thread reads it
        self._tokens += metrics.get("sampled_tokens", 0)
        for key, count in metrics.items():
            if key.startswith("rewards/") and key.endswith("/errors"):
                self._errors[key.removeprefix("rewards/").removesuffix("/errors")] += count

    def collect(self) -> Iterator[Metric]:
        latest = self._latest
        for name, key, meaning in GAUGES:
            if latest.get(key) is not None:  # what was not measured is absent, never 0
                yield GaugeMetricFamily(f"verbatim_{name}", meaning, value=latest[key])
        yield CounterMetricFamily("verbatim_sampled_tokens", "Tokens sampled for training", value=self._tokens)
        errors = CounterMetricFamily("verbatim_reward_errors", "Completions that a reward failed on", labels=["reward"])
        for name, count in list(self._errors.items()):
            errors.add_metric([name], count)
        yield errors

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()
