"""All that can be checked of the deployment without a Docker engine or Grafana."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from support.processes import fetch, try_fetch
from support.rig import Rig, until
from tallybayes import Client
from tallybayes_worker.runtime.local_redis import free_port

pytestmark = pytest.mark.deploy

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DASHBOARD = DEPLOY / "grafana/dashboards/tallybayes.json"
PANELS = [panel for panel in json.loads(DASHBOARD.read_text())["panels"] if panel["type"] != "row"]
PROMETHEUS = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
DOCKERFILE = re.sub(r"\\\n", " ", (ROOT / "Dockerfile").read_text()).splitlines()
SECRETS = {
    "REDIS_PASSWORD": "s3cret",
    "GRAFANA_PASSWORD": "other",
    "HTTP_TOKEN": "user",
    "HTTP_REVIEW_TOKEN": "review",
    "HTTP_ADMIN_TOKEN": "admin",
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compose(**variables):
    command = ["docker-compose", "--env-file", os.devnull, "--profile", "demo", "config"]
    env = {"PATH": os.environ["PATH"], **variables}
    return yaml.safe_load(run(*command, cwd=DEPLOY, env=env))["services"]


def instructions(word):
    return [line.split(maxsplit=1)[1] for line in DOCKERFILE if line.startswith(word + " ")]


@pytest.fixture(scope="module")
def services():
    return compose(**SECRETS)


def test_compose_has_no_default_password():
    with pytest.raises(AssertionError, match=r"make deploy/\.env"):
        compose()


def test_compose_mounts_what_exists_and_publishes_on_loopback(services):
    assert services.keys() == {
        "redis",
        "trainer",
        "predictor",
        "http",
        "feed",
        "prometheus",
        "grafana",
    }
    for name, service in services.items():
        if "build" in service:
            assert (Path(service["build"]["context"]) / "Dockerfile").is_file()
            assert name == "http" or not {"ports", "container_name"} & service.keys()  # to scale
        else:
            assert re.search(r":v?\d+\.\d+\.\d+", service["image"])
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
    (discovery,) = PROMETHEUS["scrape_configs"][0]["dns_sd_configs"]
    assert (discovery["names"], [str(discovery["port"])]) == (
        ["trainer", "predictor"],
        instructions("EXPOSE"),
    )


def test_grafana_keeps_its_own_provisioning_folders_and_calls_nobody(services):
    grafana = services["grafana"]
    mounts = {v["target"] for v in grafana["volumes"] if "provisioning" in v["target"]}
    folders = (DEPLOY / "grafana/provisioning").iterdir()
    assert mounts == {f"/etc/grafana/provisioning/{folder.name}" for folder in folders}
    for switch in ("REPORTING_ENABLED", "CHECK_FOR_UPDATES", "CHECK_FOR_PLUGIN_UPDATES"):
        assert grafana["environment"][f"GF_ANALYTICS_{switch}"] == "false"


@pytest.fixture
def start_service(start_redis, spawn, services):
    """Runs a service's command as a plain process on loopback. Gives it, and its port."""
    redis = start_redis(*services["redis"]["command"][1:])

    def start(service, *more):
        (mount, _), port = service["volumes"], str(free_port())
        words = [word.replace(mount["target"], mount["source"]) for word in service["command"]]
        env = {
            name: value.replace("redis:6379", f"127.0.0.1:{redis.port}")
            for name, value in service["environment"].items()
        }
        env |= {"TALLYBAYES_METRICS_PORT": port, "TALLYBAYES_HTTP_HOST": "127.0.0.1"}
        return spawn(*(port if word == "8000" else word for word in words), *more, **env), port

    start.url = f"redis://:s3cret@127.0.0.1:{redis.port}"
    return start


def check_health(port):
    check = json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])
    run(sys.executable, *check[1:], env={"TALLYBAYES_METRICS_PORT": port})


def test_compose_serves_all_models_over_http(start_service):
    services = compose(**SECRETS, SERVE="--all")
    assert services["trainer"]["command"] == ["trainer", "--all"]
    assert services["http"]["environment"]["TALLYBAYES_METRICS_PORT"] == "8000"
    *_, (_, port) = [start_service(services[name]) for name in ("trainer", "predictor", "http")]
    until(lambda: try_fetch(f"http://127.0.0.1:{port}/healthz"))
    check_health(port)

    def curl(method, path, token, body):
        request = "-X", method, "-H", f"Authorization: Bearer {token}", "-d", json.dumps(body)
        url = f"http://127.0.0.1:{port}/v1/models/new{path}"
        return json.loads(run("curl", "--noproxy", "*", "--fail-with-body", *request, url))

    curl("PUT", "", "admin", {"label": "y", "features": {"x": "categorical"}})
    assert curl("POST", "/events?wait=1", "user", [["a", "A"], ["b", "B"]])["rejected"] == []
    assert curl("POST", "/predict", "user", {"x": "b"})["label"] == "B"


def test_promtool_passes_the_config_and_every_alert_is_tested():
    tests = Path(__file__).with_name("alerts_test.yml")
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", tests)
    for rule in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0][
        "rules"
    ]:
        assert rule["annotations"]["action"]
        assert rule["alert"] in tests.read_text()
        assert rule["alert"] in (ROOT / "docs/operations.md").read_text()


def test_the_dashboard_is_what_the_sdk_builds_and_its_source_is_provisioned():
    assert run(sys.executable, DEPLOY / "grafana/build_dashboard.py") == DASHBOARD.read_text()
    provisioned = (DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text()
    (source,) = yaml.safe_load(provisioned)["datasources"]
    squares = []
    for panel in PANELS:
        assert panel["datasource"]["uid"] == source["uid"]
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        x, y, w, h = map(panel["gridPos"].get, "xywh")
        squares += [(x + right, y + down) for right in range(w) for down in range(h)]
    assert len(squares) == len(set(squares)) == 24 * len({y for _, y in squares})


def test_the_stack_feeds_every_panel(services, start_service, spawn, tmp_path):
    every = compose(**SECRETS, SERVE="--all")
    workers = [each[role] for each in (services, every) for role in ("trainer", "predictor")]
    ports = [start_service(worker)[1] for worker in workers]
    feed, _ = start_service(services["feed"], "--seconds", "120")
    (job,) = PROMETHEUS["scrape_configs"]
    job = {
        "job_name": job["job_name"],
        "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports]}],
    }
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"
    spawn(*flags, f"--web.listen-address={address}", program=["prometheus"])

    # The sample model has one label and is adaptive, so it has no F1 and no feature weights.
    for name, label in (("tagged", ["A"]), ("plain", "A")):
        with Client(start_service.url, name) as client:
            client.create({"label": "y", "multilabel": name == "tagged", "features": {"x": "text"}})
            client.learn_many([{"x": "hello", "y": label}] * 20)

    def query(expr):
        models = {"_f1": "tagged", "feature_weight": "plain", "prior_weight": "plain"}
        model = next((name for metric, name in models.items() if metric in expr), "tickets")
        expr = expr.replace("$model", model).replace("$__rate_interval", "20s")
        reply = try_fetch(f"http://{address}/api/v1/query?{urlencode({'query': expr})}")
        values = (
            [float(r["value"][1]) for r in json.loads(reply)["data"]["result"]] if reply else []
        )
        return [value for value in values if math.isfinite(value)]

    until(lambda: query("sum(up)") == [4], 60)
    for panel in PANELS:
        for target in panel["targets"]:
            print(panel["title"], target["expr"])
            until(lambda target=target: query(target["expr"]))

    rules = (DEPLOY / "prometheus/alerts.yml").read_text()
    assert all(query(name) for name in set(re.findall(r"tallybayes_\w+", rules)))
    pages = [fetch(f"http://127.0.0.1:{port}/metrics") for port in ports]
    for page in pages:
        run("promtool", "check", "metrics", input=page)
    check_health(ports[0])

    assert feed.end() == 0
    rig = Rig(start_service.url, "tickets")
    until(lambda: not rig.status["unread"] + rig.status["pending"])
    figures = {panel["title"]: panel["targets"][0]["expr"] for panel in PANELS}
    until(lambda: query(figures["Accuracy"]) == [rig.status["rolling_accuracy"]])
    until(lambda: query('sum(tallybayes_scored_total{model="$model"})') == [rig.status["scored"]])
    assert query(figures["Trainers"]) == query(figures["Predictors"]) == [2]


def test_the_dockerfile_replayed_gives_a_working_command(tmp_path):
    (context := tmp_path / "src").mkdir()
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for *sources, target in (c.split() for c in instructions("COPY") if "--from" not in c):
        for source in sources:
            assert source in allowed
            copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
            copy(ROOT / source, context / target)
    prefix = tmp_path / "opt"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= dict(argument.split("=") for argument in instructions("ARG"))
    for step in instructions("RUN"):
        run("sh", "-c", step.replace("/opt/tallybayes", str(prefix)), cwd=context, env=env)
    shutil.rmtree(context)
    (command,) = json.loads(instructions("ENTRYPOINT")[0])
    assert "Next" in run(prefix / "bin" / command, "demo", "--seconds", "0", cwd=tmp_path)
    run(prefix / "bin/python", "-c", "import tallybayes_worker.http.server", cwd=tmp_path)
    page = {file.name for file in ROOT.glob("worker/*/http/static/*")}
    assert {file.name for file in prefix.glob("lib/*/*/*/http/static/*")} == page != set()
    assert instructions("USER") == ["10001:10001"]
