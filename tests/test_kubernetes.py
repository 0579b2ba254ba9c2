"""The manifests, on a real API server. No operator runs, so no pod does."""

import gzip
import shlex
import subprocess

import pytest
import yaml

from common.config.loading import load_config
from tests.nodes import ROOT, free_port, wait_until
from tests.programs import call, serving
from verbatim.runtime.placement import bundles

pytestmark = pytest.mark.tools

OVERLAYS = pytest.mark.parametrize("overlay", ["cpu", "one-gpu", "multi-node"])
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


def rendered(overlay):
    results = [call("kubectl", "kustomize", ROOT / "k8s" / path) for path in (f"overlays/{overlay}", "monitoring")]
    assert [result.stderr for result in results] == ["", ""]
    return {document["kind"]: document for result in results for document in yaml.safe_load_all(result.stdout)}


def groups(job):
    cluster = job["spec"]["rayClusterSpec"]
    return [cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", [])]


@OVERLAYS
def test_an_overlay_passes_strict_validation_and_its_pods_the_restricted_policy(kubectl, overlay):
    documents = rendered(overlay)
    assert documents.keys() == {"RayJob", "PodMonitor", "PrometheusRule", "ConfigMap"}
    volume = yaml.safe_load((ROOT / "k8s/volume.yaml").read_text())
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{index}"}, "spec": group["template"]["spec"]}
        for index, group in enumerate(groups(documents["RayJob"]))
    ]
    result = kubectl(*STRICTLY, text=yaml.safe_dump_all([*documents.values(), *pods, volume]))
    assert (result.returncode, result.stderr) == (0, "")


def test_a_misspelt_key_would_be_refused(kubectl):
    result = kubectl(*STRICTLY, text=yaml.safe_dump(rendered("cpu")["RayJob"]).replace("backoffLimit", "backofLimit"))
    assert result.returncode
    assert "backofLimit" in result.stderr


@OVERLAYS
def test_the_entrypoint_is_valid_fits_its_pods_and_is_scraped(overlay):
    documents = rendered(overlay)
    job, monitor = documents["RayJob"], documents["PodMonitor"]["spec"]
    path, *overrides = shlex.split(job["spec"]["entrypoint"].replace("/app/", f"{ROOT}/"))[4:]
    config = load_config(path, overrides)
    assert f"ray=={job['spec']['rayClusterSpec']['rayVersion']}" in (ROOT / "constraints.txt").read_text()
    gpus, ports = 0, {}
    for group in groups(job):
        [container] = group["template"]["spec"]["containers"]
        assert container["image"] == ("verbatim:cpu" if overlay == "cpu" else "verbatim:gpu")
        limits = container["resources"]["limits"]
        gpus += group.get("replicas", 1) * int(limits.get("nvidia.com/gpu", 0))
        assert (
            int(group["rayStartParams"]["object-store-memory"]) < int(limits["memory"].removesuffix("Gi")) * 2**30 / 3
        )
        assert config.run.dir.is_relative_to(container["volumeMounts"][0]["mountPath"])
        assert monitor["selector"]["matchLabels"].items() <= group["template"]["metadata"]["labels"].items()
        ports |= {port["name"]: port["containerPort"] for port in container["ports"]}
    assert sum(bundle.get("GPU", 0) for side in bundles(config, "train", 4, gpus) for bundle in side) == gpus
    assert {ports[endpoint["port"]] for endpoint in monitor["podMetricsEndpoints"]} == {8080, config.metrics.port}
