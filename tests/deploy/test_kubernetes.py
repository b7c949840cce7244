"""The manifests fit Kubernetes' schemas, one another, the image and the server."""

import re
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from isotoken.engine.config import EngineConfig
from isotoken.server.bridge.metrics import Metrics
from isotoken.server.cli import app
from isotoken.server.http import status
from isotoken.server.http.guards import OPEN_PATHS

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/kubernetes"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
MANUAL = (ROOT / "docs/deployment.md").read_text()
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
MANIFESTS = [yaml.safe_load((FOLDER / name).read_text()) for name in KUSTOMIZATION["resources"]]
NAMES = {each["kind"]: each["metadata"]["name"] for each in MANIFESTS}
SPECS = {each["kind"]: each["spec"] for each in MANIFESTS}
TEMPLATE = SPECS["Deployment"]["template"]
POD = TEMPLATE["spec"]
[CONTAINER] = POD["containers"]
VARIABLES = {each["name"]: each for each in CONTAINER["env"]}


@pytest.mark.parametrize("version", ["1.31", "1.37"])
@pytest.mark.parametrize("manifest", MANIFESTS, ids=list(NAMES))
def test_each_manifest_fits_its_schema(manifest, version):
    assert kubernetes_validate.validate(manifest, version, strict=True) == version


def test_the_schemas_catch_a_misspelt_field():
    [deployment] = [each for each in MANIFESTS if each["kind"] == "Deployment"]
    misspelt = yaml.safe_load(yaml.safe_dump(deployment).replace("startupProbe", "startProbe"))
    with pytest.raises(kubernetes_validate.ValidationError, match="startProbe"):
        kubernetes_validate.validate(misspelt, "1.37", strict=True)


def test_the_kustomization_has_every_file_and_this_version_of_the_image():
    assert {*KUSTOMIZATION["resources"], "kustomization.yaml"} == {p.name for p in FOLDER.iterdir()}
    [image] = KUSTOMIZATION["images"]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (image["name"], image["newTag"]) == (CONTAINER["image"], version)


def test_everything_selects_the_deployments_pods():
    labels = TEMPLATE["metadata"]["labels"]
    assert SPECS["Service"]["selector"] == labels
    for kind in "Deployment", "PodDisruptionBudget":
        assert SPECS[kind]["selector"] == {"matchLabels": labels}
    autoscaler = SPECS["HorizontalPodAutoscaler"]
    assert autoscaler["scaleTargetRef"]["name"] == NAMES["Deployment"]
    assert autoscaler["minReplicas"] > SPECS["PodDisruptionBudget"]["maxUnavailable"]


def test_the_command_line_takes_every_variable(monkeypatch):
    command = typer.main.get_command(app).commands["serve"]
    options = {option.envvar: option for option in command.params}
    for name in VARIABLES.keys() - {"HF_TOKEN"}:
        monkeypatch.setenv(name, value := VARIABLES[name].get("value", "secret"))
        parsed = command.make_context("serve", []).params[options[name].name]
        assert parsed == type(parsed)(value)
    assert POD["enableServiceLinks"] is False


def test_the_key_must_come_from_the_secret_that_the_manual_makes():
    source = VARIABLES["ISOTOKEN_API_KEY"]["valueFrom"]["secretKeyRef"]
    assert not source.get("optional")
    assert f"create secret generic {source['name']} --from-literal={source['key']}=" in MANUAL


def test_probes_scrapes_and_the_service_reach_the_images_port_without_a_key():
    [port] = CONTAINER["ports"]
    [published] = SPECS["Service"]["ports"]
    notes = TEMPLATE["metadata"]["annotations"]
    assert re.findall(r"ISOTOKEN_PORT=(\d+)", DOCKERFILE) == [str(port["containerPort"])]
    assert notes["prometheus.io/port"] == str(port["containerPort"])
    probes = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert {probe["port"] for probe in probes} == {published["targetPort"]} == {port["name"]}
    paths = {notes["prometheus.io/path"], *(probe["path"] for probe in probes)}
    assert paths <= OPEN_PATHS & {route.path for route in status.router.routes}


def test_a_pod_has_time_to_start_and_to_drain():
    probe = CONTAINER["startupProbe"]
    start = probe["periodSeconds"] * probe["failureThreshold"]
    assert start < SPECS["Deployment"]["progressDeadlineSeconds"]
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    drain = VARIABLES["ISOTOKEN_DRAIN_SECONDS"]["value"]
    assert int(pause) + int(drain) < POD["terminationGracePeriodSeconds"]


def test_the_images_user_finds_its_volumes():
    security = POD["securityContext"]
    assert f"USER {security['runAsUser']}:{security['fsGroup']}\n" in DOCKERFILE
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    mounts = {each["mountPath"]: volumes[each["name"]] for each in CONTAINER["volumeMounts"]}
    [models], [paths] = (re.findall(p, DOCKERFILE) for p in (r"HF_HOME=(\S+)", r"VOLUME (.*)"))
    assert mounts.keys() >= set(yaml.safe_load(paths))
    assert mounts[models]["persistentVolumeClaim"]["claimName"] == NAMES["PersistentVolumeClaim"]


def test_the_autoscaler_reads_gauges_that_the_server_has_and_the_manuals_rule_passes_on():
    gauges = {each.name for each in Metrics("m").registry.collect() if each.type == "gauge"}
    targets = {
        each["pods"]["metric"]["name"]: int(each["pods"]["target"]["averageValue"])
        for each in SPECS["HorizontalPodAutoscaler"]["metrics"]
    }
    assert "isotoken_num_requests_waiting" in targets and targets.keys() <= gauges
    assert targets["isotoken_num_requests_running"] < EngineConfig().max_num_seqs
    [series] = re.findall(r'__name__=~"(.*?)"', MANUAL)
    assert all(re.fullmatch(series, name) for name in targets)
