"""The deployment files repeat names from the server. No Docker engine is needed to compare them."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import typer
import yaml

from isotoken.server.bridge.metrics import Metrics
from isotoken.server.cli import app

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
DASHBOARD = (DEPLOY / "grafana/dashboard.json").read_text()


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def instruction(word):
    (arguments,) = re.findall(rf"^{word} (.*)$", DOCKERFILE, re.MULTILINE)
    return arguments


def health_check(port):
    program, *arguments = json.loads(instruction("HEALTHCHECK").partition("CMD ")[2])
    assert program == "python"
    # A proxy that is set for downloads must not catch the check.
    environment = os.environ | {"ISOTOKEN_PORT": str(port), "http_proxy": "unusable://"}
    environment |= {"no_proxy": "", "NO_PROXY": ""}
    run = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    return run.returncode


def test_the_dashboard_asks_only_for_metrics_and_labels_that_the_server_has():
    samples = [sample for family in Metrics("m").registry.collect() for sample in family.samples]
    names = set(re.findall(r"isotoken_\w+", DASHBOARD))
    assert names and names <= {sample.name for sample in samples}
    labels = {*re.findall(r"(\w+)=~", DASHBOARD), *re.findall(r"by \((\w+)\)", DASHBOARD)}
    assert labels and labels <= {label for sample in samples for label in sample.labels}


def test_the_dashboard_uses_the_provisioned_datasource():
    (source,) = read_yaml("grafana/datasource.yaml")["datasources"]
    graphs = [panel for panel in json.loads(DASHBOARD)["panels"] if panel["type"] != "row"]
    assert {panel["datasource"]["uid"] for panel in graphs} == {source["uid"]}


@pytest.mark.parametrize(
    "file", ["Dockerfile", "deploy/compose.yaml", "deploy/ray-serve.yaml", "docs/deployment.md"]
)
def test_every_variable_named_is_an_option(file):
    options = {option.envvar for option in typer.main.get_command(app).commands["serve"].params}
    named = set(re.findall(r"ISOTOKEN_[A-Z_]+", (ROOT / file).read_text()))
    assert named and named <= options | {"ISOTOKEN_CACHE_DIR"}


def test_the_build_context_holds_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["setuptools"]["packages"]
    needed = {package.split(".")[1] for package in packages if "." in package}
    needed |= {file.name for file in ROOT.glob("__*__.py")} | {project["project"]["readme"]}
    assert needed <= set(re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))


def test_the_image_has_the_torch_that_ci_tests():
    (version,) = re.findall(
        r"^TORCH \?= torch==(.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE
    )
    assert f"ARG TORCH_VERSION={version}\n" in DOCKERFILE


def test_models_and_kernels_are_kept_on_volumes():
    environment = dict(pair.split("=") for pair in shlex.split(instruction("ENV")))
    volumes = json.loads(instruction("VOLUME"))
    for name in "HF_HOME", "ISOTOKEN_CACHE_DIR", "TRITON_CACHE_DIR":
        assert any(Path(environment[name]).is_relative_to(volume) for volume in volumes)
    mounts = read_yaml("compose.yaml")["services"]["isotoken"]["volumes"]
    assert {mount.split(":")[1] for mount in mounts} >= set(volumes)


def test_compose_publishes_on_loopback_only_and_mounts_files_that_exist():
    for service in read_yaml("compose.yaml")["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        sources = [mount.split(":")[0] for mount in service["volumes"]]
        assert all((DEPLOY / source).is_file() for source in sources if source.startswith("."))


def test_prometheus_scrapes_the_port_that_compose_sets():
    port = read_yaml("compose.yaml")["services"]["isotoken"]["environment"]["ISOTOKEN_PORT"]
    (job,) = read_yaml("prometheus.yaml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"isotoken:{port}"]}]


@pytest.mark.parametrize(("status", "verdict"), [(200, 0), (503, 1)])
def test_the_health_check_follows_the_port_and_the_status(status, verdict):
    class Health(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Health) as server:
        server.timeout = 10
        answering = threading.Thread(target=server.handle_request)
        answering.start()
        assert health_check(server.server_port) == verdict
        answering.join()


def test_the_health_check_fails_while_the_model_loads():
    with socket.socket() as bound:  # and not yet listening, like the server's
        bound.bind(("127.0.0.1", 0))
        assert health_check(bound.getsockname()[1]) == 1


def test_the_image_finds_the_driver_where_gke_mounts_it():
    environment = dict(pair.split("=") for pair in shlex.split(instruction("ENV")))
    assert "/usr/local/nvidia/lib64" in environment["LD_LIBRARY_PATH"].split(":")
