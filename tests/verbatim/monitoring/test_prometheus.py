"""A real Prometheus on real runs, the alerts and the dashboard."""

import json
import re
import runpy
import shutil
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException

import pytest
import yaml

import verbatim
from tests.nodes import ROOT, free_port, wait_until
from tests.programs import call, serving

MONITORING = ROOT / "k8s/monitoring"
RULES = yaml.safe_load((MONITORING / "rules.yaml").read_text())["spec"]


def test_the_dashboard_is_what_grafanas_sdk_builds():
    built = runpy.run_path(str(MONITORING / "make_dashboard.py"))["build"]()
    assert json.loads(built) == json.loads((MONITORING / "dashboard.json").read_text())


def test_every_alert_has_its_runbook_entry():
    headings = re.findall(r"^### (.*)", (ROOT / "docs/kubernetes.md").read_text(), re.MULTILINE)
    entries = {f"docs/kubernetes.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook"] for rule in RULES["groups"][0]["rules"]} == entries


@pytest.mark.tools
def test_promtool_passes_the_rules_and_their_cases(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    cases = shutil.copy(ROOT / "tests/alert_cases.yaml", tmp_path)
    for result in (
        call("promtool", "check", "rules", tmp_path / "rules.yaml"),
        call("promtool", "test", "rules", cases),
    ):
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
    ports, own_port = {name: free_port() for name in runs}, free_port()
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports.values()]}]
    settings = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": ["rules.yaml"]}
    settings["scrape_configs"] = [{"job_name": "verbatim", "static_configs": targets}]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(settings))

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

    def query(expression):
        """Over the whole test, as a panel asks."""
        span = {"query": expression, "start": began, "end": time.time(), "step": 0.5}
        with urllib.request.urlopen(
            f"http://127.0.0.1:{own_port}/api/v1/query_range?{urllib.parse.urlencode(span)}"
        ) as page:
            return json.load(page)["data"]["result"]

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{own_port}/-/ready"):
            return True

    def has_ended():
        with (
            suppress(OSError, HTTPException),
            urllib.request.urlopen(f"http://127.0.0.1:{ports['learning']}/metrics") as page,
        ):
            pages.append(page.read().decode())
        return all(run.done() for run in going)

    options = f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"
    with (
        serving("prometheus", *options, f"--web.listen-address=127.0.0.1:{own_port}") as server,
        ThreadPoolExecutor() as pool,
    ):
        wait_until(is_ready, server)
        began, pages, going = time.time(), [], [pool.submit(train, name) for name in runs]
        wait_until(has_ended, server, timeout=500)
        learning, *_ = (run.result() for run in going)
        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        queries = [
            target["expr"].replace("$run", "learning") for panel in panels for target in panel.get("targets", [])
        ]
        assert len(queries) > 20
        assert [expression for expression in queries if not query(expression)] == []
        [variance] = query('verbatim_reward_variance_within_groups{run="learning"}')
        assert float(variance["values"][-1][1]) == learning.metrics[-1]["reward_variance_within_groups"]
        fired = {(series["metric"]["alertname"], series["metric"]["run"]) for series in query("ALERTS")}
        assert fired == {("VerbatimDeadSignal", "dead")}
        assert query('verbatim_step{run="solved"} == 6')
    linted = call("promtool", "check", "metrics", input=pages[-1])
    assert linted.returncode == 0, linted.stdout + linted.stderr
    assert {*re.findall(r"verbatim_\w+", json.dumps(RULES))} <= {*re.findall(r"^verbatim_\w+", pages[-1], re.MULTILINE)}
