"""A real Prometheus on real runs, the alerts and the dashboard."""

import json
import re
import runpy
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import verbatim
from common.config.loading import load_config
from common.errors import GapError
from common.messages import PROBE_GAP
from tests.nodes import ROOT, free_port, wait_until
from tests.programs import call, prometheus
from verbatim.monitoring.prometheus import Exporter

MONITORING = ROOT / "k8s/monitoring"
RULES = yaml.safe_load((MONITORING / "rules.yaml").read_text())["spec"]
ALERTS = RULES["groups"][0]["rules"]
CASES = yaml.safe_load((ROOT / "tests/alert_cases.yaml").read_text())
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]


def scraped(exporter):
    with urllib.request.urlopen(exporter.url) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name.removeprefix("verbatim_"): sample.value for family in families for sample in family.samples}


def test_a_gauge_has_the_last_steps_value_or_none(project):
    with Exporter(load_config(project, ["metrics.port=0"])) as exporter:
        exporter.publish({"step": 1, "reward": 0.5, "entropy": 2.0, "tags/<a>/rate": 1.0, "time/optimizer": 3.0})
        assert {"entropy_mean", "tag_ratio", "phase_duration_seconds"} <= scraped(exporter).keys()
        exporter.publish({"step": 2, "reward": 0.25})
        assert not {"entropy_mean", "tag_ratio", "phase_duration_seconds"} & scraped(exporter).keys()
        exporter.publish({"step": 2, "eval_reward": 0.75})  # as when a callback asks for an evaluation
        assert {"step": 2, "reward_mean": 0.25, "eval_reward_mean": 0.75}.items() <= scraped(exporter).items()


def test_an_evaluation_and_a_probe_are_served_with_their_step_until_the_next(project):
    with Exporter(load_config(project, ["metrics.port=0"])) as exporter:
        exporter.publish({"step": 0, "eval_reward": 0.75})
        exporter.publish({"step": 1, "reward": 0.5, f"{PROBE_GAP}/mean": 0.01})
        exporter.publish({"step": 2, "reward": 0.5})
        held = {"step": 2, "eval_reward_mean": 0.75, "eval_step": 0, "probe_logprob_gap_mean": 0.01, "probe_step": 1}
        assert held.items() <= scraped(exporter).items()
        exporter.publish({"step": 3, "reward": 0.5, "eval_frac_unscored": 1.0})
        assert (scraped(exporter)["eval_step"], scraped(exporter).get("eval_reward_mean")) == (3, None)


@pytest.mark.parametrize("fails", [False, True])
def test_only_a_run_that_ends_well_says_that_it_finished(project, monkeypatch, fails):
    lingering = {}
    with suppress(GapError), Exporter(load_config(project, ["metrics.port=0"])) as exporter:
        assert "finished_timestamp_seconds" not in scraped(exporter)
        clock = SimpleNamespace(time=time.time, sleep=lambda _: lingering.update(scraped(exporter)))
        monkeypatch.setattr("verbatim.monitoring.prometheus.time", clock)
        if fails:
            raise GapError("too wide")
    assert (lingering.get("finished_timestamp_seconds", 0) >= lingering["last_progress_timestamp_seconds"]) != fails


def test_the_dashboard_is_what_grafanas_sdk_builds():
    built = runpy.run_path(str(MONITORING / "make_dashboard.py"))["build"]()
    assert json.loads(built) == json.loads((MONITORING / "dashboard.json").read_text())


def test_every_alert_has_its_runbook_entry():
    headings = re.findall(r"^### (.*)", (ROOT / "docs/kubernetes.md").read_text(), re.MULTILINE)
    entries = {f"docs/kubernetes.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook"] for rule in ALERTS} == entries
    assert all(rule["annotations"]["runbook_url"].endswith(rule["annotations"]["runbook"]) for rule in ALERTS)


def test_every_alert_has_a_case_that_fires_it():
    assert {*re.findall(r"Verbatim\w+", json.dumps(CASES))} == {rule["alert"] for rule in ALERTS}


@pytest.mark.tools
def test_promtool_passes_the_rules_and_their_cases(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    (cases := tmp_path / "cases.yaml").write_text(yaml.safe_dump(CASES))
    for result in (
        call("promtool", "check", "rules", tmp_path / "rules.yaml"),
        call("promtool", "test", "rules", cases),
    ):
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.tools
def test_the_dashboard_joins_a_jobs_tries_and_keeps_other_jobs_apart(tmp_path):
    pods = [("ours", "a", "first-try"), ("ours", "a", "second-try"), ("ours", "b", "only"), ("theirs", "a", "only")]
    series = [
        {"series": f'{name}{{run="same",namespace="{namespace}",instance="{job}",pod="{pod}"}}', "values": "1"}
        for name in {*re.findall(r"verbatim_\w+", " ".join(QUERIES))}
        for namespace, job, pod in pods
    ]
    lines = [
        {"expr": f"count({query.replace('$run', 'same')})", "exp_samples": [{"labels": "{}", "value": 3}]}
        for query in QUERIES
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": lines}
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    result = call("promtool", "test", "rules", tmp_path / "cases.yaml")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.tools
@pytest.mark.usefixtures("ray_cluster")
def test_prometheus_scrapes_three_runs_that_share_a_cluster(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.parent)
    runs = {
        "learning": ["model.tags=['<mod>']"],
        "dead": ["rewards=[{function: 'rewards.py:zero', max: 1}]", "data.eval=null"],
        "solved": ["rewards=[{function: 'rewards.py:constant', max: 0.1}]", "data.eval=null"],
    }
    ports = {name: free_port() for name in runs}
    scraping = [{"job_name": "verbatim", "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports.values()]}]}]

    def train(name):
        shared = ["train.steps=6", "guard.dead_signal=warn", "guard.dead_signal_steps=3", "metrics.linger_s=1"]
        shared += ["resources={learner: {cpus: 0.1}, rollout: {cpus: 0.1}}"]
        own = [*runs[name], f"metrics.port={ports[name]}", f"run.dir={tmp_path / name}"]

        def until_scraped(metrics):
            """A busy machine can miss every scrape of a run as short as this."""
            wanted = [f'verbatim_step{{run="{name}"}} == 6', *(['ALERTS{run="dead"}'] if name == "dead" else [])]
            if metrics["step"] == 6:
                wait_until(lambda: all(map(query, wanted)), server)

        return verbatim.train(yaml.safe_load(project.read_text()) | {"callbacks": [until_scraped]}, shared + own)

    def has_ended():
        with (
            suppress(OSError, HTTPException),
            urllib.request.urlopen(f"http://127.0.0.1:{ports['learning']}/metrics") as page,
        ):
            pages.append(page.read().decode())
        return all(run.done() for run in going)

    with prometheus(tmp_path, scraping, RULES) as (server, query), ThreadPoolExecutor() as pool:
        pages, going = [], [pool.submit(train, name) for name in runs]
        wait_until(has_ended, server, timeout=500)
        learning, *_ = (run.result() for run in going)
        queries = [expression.replace("$run", "learning") for expression in QUERIES]
        assert len(queries) > 20
        assert [expression for expression in queries if not query(expression)] == []
        [variance] = query('verbatim_reward_variance_within_groups{run="learning"}')
        assert float(variance["values"][-1][1]) == learning.metrics[-1]["reward_variance_within_groups"]
        fired = {(series["metric"]["alertname"], series["metric"]["run"]) for series in query("ALERTS")}
        assert fired == {("VerbatimDeadSignal", "dead")}
        assert query('verbatim_step{run="solved"} == 6')
    linted = call("promtool", "check", "metrics", input=pages[-1])
    assert linted.returncode == 0, linted.stdout + linted.stderr
    served = {*re.findall(r"^verbatim_\w+", "".join(pages), re.MULTILINE)}
    # That one is served too briefly here to be sure of, and has its own test.
    assert {*re.findall(r"verbatim_\w+", json.dumps(RULES))} - served <= {"verbatim_finished_timestamp_seconds"}
