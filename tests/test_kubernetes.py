"""The manifests on a real API server, and their commands on a real Ray. No operator runs, so no pod does."""

import gzip
import os
import re
import shlex
import shutil
import subprocess
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from ray.job_submission import JobSubmissionClient

from common.config.loading import load_config
from common.store import RunStore
from tests.nodes import RAY, ROOT, STORE, Nodes, free_port, wait_until
from tests.programs import call, prometheus, serving
from verbatim.runtime.placement import bundles

pytestmark = pytest.mark.tools

BASE = yaml.safe_load((ROOT / "k8s/base/rayjob.yaml").read_text())
[CONTAINER] = BASE["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
OVERLAYS = "cpu", "one-gpu", "multi-node"
RELEASES = {
    "on-a-volume": {
        "image": "verbatim:gpu",
        "overrides": ["train.ranks=2", "resources={learner: {gpus: 1}, rollout: {gpus: 1}}"],
        "head": {"gpus": 1},
        "workers": {"replicas": 2, "gpus": 1},
        "graceSeconds": 3000,
    },
    "in-a-bucket": {
        "image": "verbatim:gpu",
        "storage": {"url": "s3://bucket/runs/first"},
        "secret": "keys",
        "env": {"AWS_REGION": "eu-west-1"},
        "workers": {
            "replicas": 4,
            "minReplicas": 2,
            "nodeSelector": {"pool": "spot"},
            "tolerations": [{"key": "spot", "operator": "Exists"}],
        },
    },
}
STRICTLY = "apply", "--server-side", "--dry-run=server", "--validate=strict", "--filename=-"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, store, peer, port = tmp_path_factory.mktemp("kubernetes"), free_port(), free_port(), free_port()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem", "2048"], check=True)
    (folder / "tokens.csv").write_text("secret,admin,1,system:masters\n")
    store, peer = (f"http://127.0.0.1:{number}" for number in (store, peer))
    etcd = [f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    server = [f"--etcd-servers={store}", f"--cert-dir={folder}", f"--secure-port={port}", "--bind-address=127.0.0.1"]
    server += [
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={folder}/tokens.csv",
    ]
    server += [f"--service-account-{kind}-file={folder}/key.pem" for kind in ("key", "signing-key")]
    server += ["--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"]

    def run(*arguments, text=None):
        access = f"--server=https://127.0.0.1:{port}", "--token=secret", "--insecure-skip-tls-verify"
        return call("kubectl", *access, f"--cache-dir={folder}/cache", "--kubeconfig=/dev/null", *arguments, input=text)

    with serving("etcd", *etcd, f"--listen-peer-urls={peer}"), serving("kube-apiserver", *server) as process:
        wait_until(lambda: run("get", "namespace", "default").returncode == 0, process)
        for path in (ROOT / "tests/crds").glob("*.gz"):
            run(
                "apply", "--server-side", "--filename=-", text=gzip.decompress(path.read_bytes()).decode()
            ).check_returncode()
        wait_until(lambda: run("wait", "--for=condition=established", "crd", "--all").returncode == 0, process)
        run("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted").check_returncode()
        run("create", "serviceaccount", "default").check_returncode()
        yield run


def helm(values, name="verbatim"):
    return call("helm", "template", name, ROOT / "k8s/chart", "--values=-", input=yaml.safe_dump(values))


def rendered(name):
    """An overlay, or the chart with one of `RELEASES`, and the monitoring beside it."""
    job = helm(RELEASES[name], name) if name in RELEASES else call("kubectl", "kustomize", ROOT / "k8s/overlays" / name)
    results = [job, call("kubectl", "kustomize", ROOT / "k8s/monitoring")]
    assert [result.stderr for result in results] == ["", ""]
    return {document["kind"]: document for result in results for document in yaml.safe_load_all(result.stdout)}


def groups(job):
    cluster = job["spec"]["rayClusterSpec"]
    return [cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", [])]


def words(job):
    """What bash makes of the entrypoint, which the operator puts into the submitter's command as it is."""
    script = f"printf '%s\\0' {job['spec']['entrypoint']}".replace("/app/", f"{ROOT}/")
    return subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]


@pytest.mark.parametrize("name", [*OVERLAYS, *RELEASES])
def test_a_job_passes_strict_validation_and_its_pods_the_restricted_policy(kubectl, name):
    documents = rendered(name)
    assert documents.keys() == {"RayJob", "PodMonitor", "PrometheusRule", "ConfigMap"}
    job, volume = documents["RayJob"], yaml.safe_load((ROOT / "k8s/volume.yaml").read_text())
    templates = [job["spec"]["submitterPodTemplate"], *(group["template"] for group in groups(job))]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{index}"}, "spec": template["spec"]}
        for index, template in enumerate(templates)
    ]
    result = kubectl(*STRICTLY, text=yaml.safe_dump_all([*documents.values(), *pods, volume]))
    assert (result.returncode, result.stderr) == (0, "")
    images = {pod["spec"]["containers"][0]["image"] for pod in pods}
    assert images == {"verbatim:cpu" if name == "cpu" else "verbatim:gpu"}


def test_the_job_that_gives_the_volume_away_is_valid(kubectl):
    result = kubectl(*STRICTLY, text=(ROOT / "k8s/volume-owner.yaml").read_text())
    assert result.returncode == 0, result.stderr


def test_a_misspelt_key_would_be_refused(kubectl):
    result = kubectl(*STRICTLY, text=yaml.safe_dump(rendered("cpu")["RayJob"]).replace("backoffLimit", "backofLimit"))
    assert result.returncode
    assert "backofLimit" in result.stderr


@pytest.mark.parametrize("name", [*OVERLAYS, "on-a-volume"])
def test_the_entrypoint_is_valid_fits_its_pods_and_is_scraped(name):
    documents = rendered(name)
    job, monitor = documents["RayJob"], documents["PodMonitor"]["spec"]
    path, *overrides = words(job)[4:]
    config = load_config(path, overrides)
    assert f"ray=={job['spec']['rayClusterSpec']['rayVersion']}" in (ROOT / "constraints.txt").read_text()
    gpus, ports = 0, {}
    for group in groups(job):
        pod, labels = group["template"]["spec"], group["template"]["metadata"]["labels"]
        [container] = pod["containers"]
        limits = container["resources"]["limits"]
        gpus += group.get("replicas", 1) * int(limits.get("nvidia.com/gpu", 0))
        assert (
            int(group["rayStartParams"]["object-store-memory"]) < int(limits["memory"].removesuffix("Gi")) * 2**30 / 3
        )
        assert config.run.dir.is_relative_to(container["volumeMounts"][0]["mountPath"])
        assert config.run.lock_timeout_s > pod["terminationGracePeriodSeconds"]
        assert container["lifecycle"] == CONTAINER["lifecycle"]
        assert monitor["selector"]["matchLabels"].items() <= labels.items()
        assert labels["app.kubernetes.io/instance"] == job["metadata"]["name"]
        ports |= {port["name"]: port["containerPort"] for port in container["ports"]}
    assert sum(bundle.get("GPU", 0) for side in bundles(config, "train", 4, gpus) for bundle in side) == gpus
    assert {ports[endpoint["port"]] for endpoint in monitor["podMetricsEndpoints"]} == {8080, config.metrics.port}


def test_the_charts_defaults_are_the_base_manifest():
    assert yaml.safe_load(helm({}).stdout.replace("/runs/verbatim", "/runs/quickstart")) == BASE


def test_the_charts_overrides_reach_the_command_as_they_were_written():
    overrides = ["model.tags=['<a>', \"<b c>\"]", "data.system=It's $HOME; `id` \\ *"]
    assert words(yaml.safe_load(helm({"overrides": overrides}).stdout))[-2:] == overrides


def test_a_run_in_object_storage_has_credentials_on_every_pod_and_no_volume():
    job = rendered("in-a-bucket")["RayJob"]
    assert "run.dir=s3://bucket/runs/first" in words(job)
    assert not re.search("volume|fsGroup|HF_HOME", yaml.safe_dump(job))
    head, workers = groups(job)
    for group in (head, workers):
        [container] = group["template"]["spec"]["containers"]
        assert container["envFrom"][0]["secretRef"]["name"] == "keys"
        assert {"name": "AWS_REGION", "value": "eu-west-1"} in container["env"]
    assert [workers[key] for key in ("replicas", "minReplicas", "maxReplicas")] == [2, 2, 4]
    assert job["spec"]["rayClusterSpec"]["enableInTreeAutoscaling"]
    assert workers["template"]["spec"]["nodeSelector"] == {"pool": "spot"}
    assert "nodeSelector" not in head["template"]["spec"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"head": {"gpu": 1}}, "gpu"),
        ({"storage": {"url": "bucket/runs"}}, "url"),
        ({"storage": {"url": "gs://bucket/runs"}}, "url"),
        ({"head": {"memory": "48GB"}}, "memory"),
        ({"head": {"replicas": 2}}, "replicas"),
        ({"storage": {"claim": ""}}, "storage.claim"),
        ({"workers": {"replicas": 1, "minReplicas": 2}}, "minReplicas"),
    ],
)
def test_the_chart_names_a_wrong_value(values, named):
    result = helm(values)
    assert result.returncode
    assert named in result.stderr


def test_one_annotation_points_every_alert_at_your_copy_of_the_runbook(tmp_path):
    rules = Path(shutil.copytree(ROOT / "k8s/monitoring", tmp_path / "monitoring")) / "rules.yaml"
    rules.write_text(re.sub("verbatim/runbook: .*", "verbatim/runbook: https://wiki.test/k8s", rules.read_text()))
    documents = yaml.safe_load_all(call("kubectl", "kustomize", rules.parent).stdout)
    [[group]] = [document["spec"]["groups"] for document in documents if document["kind"] == "PrometheusRule"]
    for notes in (rule["annotations"] for rule in group["rules"]):
        assert notes["runbook_url"] == notes["runbook"].replace("docs/kubernetes.md", "https://wiki.test/k8s")


class Pods(Nodes):
    """Nodes with the manifest's variables. Each has mounts of its own, by which the hook knows its pod's processes."""

    def __init__(self, head_cpus):
        super().__init__()
        self.ports, self.folder = {"metrics": free_port(), "verbatim": free_port()}, self.shared / "quickstart"
        self.environment |= {item["name"]: self._here(item["value"]) for item in CONTAINER["env"]}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_DASHBOARD_ADDRESS": f"127.0.0.1:{self.dashboard_port}"}
        options = [f"--port={self.port}", f"--dashboard-port={self.dashboard_port}", f"--num-cpus={head_cpus}"]
        options += [f"--dashboard-agent-listen-port={free_port()}", f"--metrics-export-port={self.ports['metrics']}"]
        apart = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), *self._with_server]
        self.head = self._start(*apart, RAY, "start", "--head", "--block", f"--object-store-memory={STORE}", *options)

    def submit(self, model, *overrides):
        """The manifest's entrypoint, with a model that needs no download. It saves only if it is stopped."""
        self.jobs = JobSubmissionClient(
            f"http://127.0.0.1:{self.dashboard_port}",
            headers={"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"},
        )
        small = [f"model.name={model}", "train.steps=100000", "run.checkpoint_every=100000", "guard.dead_signal=warn"]
        small += ["metrics.host=127.0.0.1", f"metrics.port={self.ports['verbatim']}", "rollout.engine=torch"]
        entrypoint = f"{self._here(BASE['spec']['entrypoint'])} {shlex.join([*small, 'data.eval=null', *overrides])}"
        self.job = self.environment["RAY_JOB_SUBMISSION_ID"] = self.jobs.submit_job(entrypoint=entrypoint)
        self.train_on()

    def train_on(self):
        def has_moved():
            assert not self.jobs.get_job_status(self.job).is_terminal(), self.jobs.get_job_logs(self.job)
            return self.steps() > before

        before = self.steps()
        wait_until(has_moved, self.head)

    def steps(self):
        return path.read_text().count("\n") if (path := self.folder / "metrics.jsonl").exists() else 0

    def evict(self, node):
        """Starts the hook in the node, as the kubelet would."""
        [hook] = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
        as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        inside = ["nsenter", f"--target={node.pid}", "--mount", *as_user]
        return subprocess.Popen([*inside, self._here(hook)], env=self.environment)

    def passes_the_submitters_probe(self):
        command = BASE["spec"]["submitterPodTemplate"]["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]
        environment = {name: value for name, value in self.environment.items() if name != "RAY_ADDRESS"}
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    def assert_saved(self):
        assert RunStore(self.folder).checkpoint_steps() == [self.steps()], self.jobs.get_job_logs(self.job)

    def assert_to_be_retried(self):
        wait_until(lambda: self.jobs.get_job_status(self.job).is_terminal(), self.head)
        outcome = self.jobs.get_job_info(self.job)
        assert (outcome.status, outcome.driver_exit_code) == ("FAILED", 143)

    def _here(self, text):
        return text.replace("/app/", f"{ROOT}/").replace("/runs/", f"{self.shared}/")


@pytest.mark.cluster
def test_the_job_is_scraped_on_both_ports_and_saves_when_its_head_is_evicted(model_folder, tmp_path):
    with closing(Pods(head_cpus=4)) as pods:
        scraping, monitor = [], yaml.safe_load((ROOT / "k8s/monitoring/podmonitor.yaml").read_text())
        for endpoint in monitor["spec"]["podMetricsEndpoints"]:
            # What the Prometheus Operator makes of it, with a fixed target in place of the discovery of pods.
            labels = {"endpoint": endpoint["port"], "__meta_kubernetes_pod_label_app_kubernetes_io_instance": "mine"}
            relabel = [
                {"source_labels": rule["sourceLabels"], "regex": rule["regex"], "target_label": rule["targetLabel"]}
                for rule in endpoint.get("relabelings", [])
            ]
            targets = [{"targets": [f"127.0.0.1:{pods.ports[endpoint['port']]}"], "labels": labels}]
            scraping.append({"job_name": endpoint["port"], "static_configs": targets, "relabel_configs": relabel})
        with prometheus(tmp_path, scraping, {"groups": []}) as (server, query):
            pods.submit(model_folder())
            wanted = 'verbatim_step{instance="mine"}', 'ray_node_cpu_count{endpoint="metrics"}'
            wait_until(lambda: all(map(query, wanted)), server)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"http://127.0.0.1:{pods.dashboard_port}/api/jobs/")
        assert pods.evict(pods.head).wait(120) == 0
        pods.assert_saved()
        pods.assert_to_be_retried()


@pytest.mark.slow
@pytest.mark.cluster
def test_a_worker_stops_the_run_only_if_it_has_a_learner_rank(model_folder):
    with closing(Pods(head_cpus=0)) as pods:
        learner, rollouts = pods.add(cpus=3), pods.add(cpus=2)
        pods.submit(model_folder(), "resources={learner: {cpus: 3}, rollout: {cpus: 2}}")
        assert pods.evict(rollouts).wait(60) == 0
        pods.train_on()
        pods.train_on()
        assert [hook.wait(120) for hook in [pods.evict(learner), pods.evict(learner)]] == [0, 0]
        pods.assert_saved()
        pods.assert_to_be_retried()


@pytest.mark.slow
@pytest.mark.cluster
def test_a_deleted_job_saves_although_the_operator_has_signalled_it_already(model_folder, tmp_path):
    """A callback holds the run until the hook has had its turn, as a long step would."""
    code = "import pathlib, time\ndef hold(metrics, **_):\n    while not pathlib.Path({!r}).exists(): time.sleep(0.1)\n"
    (tmp_path / "hold.py").write_text(code.format(str(tmp_path / "go")))
    with closing(Pods(head_cpus=4)) as pods:
        pods.submit(model_folder(), f"callbacks=['{tmp_path}/hold.py:hold']")
        pods.jobs.stop_job(pods.job)
        wait_until(lambda: "stopping:" in pods.jobs.get_job_logs(pods.job), pods.head)
        hook = pods.evict(pods.head)
        with pytest.raises(subprocess.TimeoutExpired):
            hook.wait(5)
        (tmp_path / "go").touch()
        assert hook.wait(120) == 0
        pods.assert_saved()
        assert pods.passes_the_submitters_probe()
        pods.kill(pods.head)
        assert not pods.passes_the_submitters_probe()
