"""The files in deploy/. observability/test_telemetry.py checks that the metrics which they name are served."""

import json
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.faults.support import installed
from tests.helpers import ok
from threadgate.cli.serving import CLOSING_SECONDS
from threadgate.settings import PREFIX, Settings

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yml").read_text())
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"] if "alert" in rule}
RESOURCES = {one["kind"]: one for one in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
POD = RESOURCES["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]

DISK = 'node_filesystem_avail_bytes{mountpoint="/var/lib/postgresql"}'
CLAIM = 'kubelet_volume_stats_available_bytes{persistentvolumeclaim="data-postgres-0"}'
STEADY = {
    'threadgate_requests_total{route="/threads", status="200"}': "0+600x40",
    'threadgate_requests_total{route="/ready", status="503"}': "0+600x40",
    'threadgate_runs_total{graph="chat", status="success"}': "0+600x40",
    DISK.replace("avail", "size"): "1000x600",
    CLAIM.replace("available", "capacity"): "1000x40",
}
# An alert, the minute to look at, a series, its values each minute when well and when not, and the alert's own labels.
CASES = [
    ("Down", 10, "threadgate_database_up", "1x10", "1 stale", None),
    ("DatabaseUnreachable", 4, "threadgate_database_up", "1 1 1 1 0", "0x4", {}),
    ("RequestsFailing", 20, 'threadgate_requests_total{route="/threads", status="500"}', "0+20x20", "0+40x20", {}),
    ("InternalErrors", 30, 'threadgate_internal_errors_total{event="e"}', "0x9 1x21", "0+1x30", {"event": "e"}),
    ("ManyDenials", 20, 'threadgate_denials_total{code="invalid_token"}', "0+200x20", "0+400x20", {}),
    ("WebhooksAbandoned", 5, 'threadgate_webhooks_total{outcome="abandoned"}', "3x5", "3 3 4x3", {}),
    ("RunsFailing", 30, 'threadgate_runs_total{graph="chat", status="error"}', "0+50x30", "0+90x30", {"graph": "chat"}),
    ("RunsWaiting", 8, "threadgate_longest_wait_seconds", "30x8", "0+60x8", {}),
    ("Takeovers", 5, "threadgate_takeovers_total", "4 4 0x3", "0 0 2x3", {}),
    ("ApprovalsWaiting", 1, "threadgate_oldest_approval_seconds", "250000x1", "260000x1", {}),
    ("DiskNotWatched", 40, DISK, "500x40", "_", None),
    ("DiskAlmostFull", 10, DISK, "110x10", "90x10", {"mountpoint": "/var/lib/postgresql"}),
    ("DiskAlmostFull", 10, CLAIM, "110x10", "90x10", {"persistentvolumeclaim": "data-postgres-0"}),
    ("DiskFillingUp", 120, DISK, "300-0.01x120", "300-0.1x120", {"mountpoint": "/var/lib/postgresql"}),
    ("StorageGrowing", 1530, "threadgate_database_bytes", "2e9+3e5x1530", "2e9+4e5x1530", {}),
    ("SweepFailing", 40, "threadgate_sweep_failing", "0x30 1x9", "1x40", {}),
    ("SweepOverdue", 1530, "threadgate_sweep_last_success_timestamp_seconds", "0x1469 88200x90", "0x1530", {}),
]


def promtool(folder, *arguments, content):
    file = folder / "input.yml"
    file.write_text(json.dumps(content))
    done = subprocess.run([installed("promtool"), *arguments, file], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def scenario(name, minute, series, values, labels):
    """With `labels`, the alert must fire, and have them. With None it must not."""
    rule = ALERTS[f"Threadgate{name}"]
    inputs = [
        {"series": one.replace("{", '{job="a", ') if "{" in one else one + '{job="a"}', "values": its_values}
        for one, its_values in (STEADY | {series: values}).items()
    ]
    firing = [] if labels is None else [{"exp_labels": rule["labels"] | labels, "exp_annotations": rule["annotations"]}]
    check = {"alertname": rule["alert"], "eval_time": f"{minute}m", "exp_alerts": firing}
    return {"interval": "1m", "input_series": inputs, "alert_rule_test": [check]}


def test_each_alert_fires_on_trouble_and_not_before(tmp_path):
    assert {f"Threadgate{case[0]}" for case in CASES} == ALERTS.keys()
    promtool(tmp_path, "check", "rules", "--lint-fatal", content=RULES)
    tests = {"1m": [], "30m": []}
    for name, minute, series, well, unwell, labels in CASES:
        group = tests["30m" if minute > 1000 else "1m"]  # a day of every minute takes seconds
        group.append(scenario(name, minute, series, well, None))
        group.append(scenario(name, minute, series, unwell, {} if labels is None else labels | {"job": "a"}))
    for step, group in tests.items():
        content = {"rule_files": [str(DEPLOY / "alerts.yml")], "evaluation_interval": step, "tests": group}
        promtool(tmp_path, "test", "rules", content=content)


def test_the_queries_of_the_dashboard_are_promql(tmp_path):
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]
    assert queries
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    promtool(tmp_path, "check", "rules", content={"groups": [{"name": "dashboard", "rules": rules}]})


@pytest.mark.parametrize("kind", ["Deployment", "Service", "PodDisruptionBudget"])
def test_the_manifests_fit_the_kubernetes_schemas_and_select_the_pods(kind):
    resource = RESOURCES[kind]
    kubernetes_validate.validate(resource, "1.37", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"misspelt": 1}}, "1.37", strict=True)
    selector = resource["spec"]["selector"]
    assert selector.get("matchLabels", selector) == POD["metadata"]["labels"]


def test_kubernetes_waits_for_the_slowest_shutdown():
    settings = {variable["name"].removeprefix(PREFIX).lower(): variable["value"] for variable in CONTAINER["env"]}
    assert settings.keys() <= Settings.model_fields.keys()
    grace = float(settings["shutdown_grace_seconds"])
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert grace == Settings.model_fields["shutdown_grace_seconds"].default
    assert POD["spec"]["terminationGracePeriodSeconds"] > pause + grace + CLOSING_SECONDS


def test_the_pod_matches_the_image_and_its_probes_need_no_token(gateway):
    dockerfile = (DEPLOY.parent / "Dockerfile").read_text()
    (port,) = CONTAINER["ports"]
    assert f'"--port", "{port["containerPort"]}"' in dockerfile
    assert re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE) == [str(POD["spec"]["securityContext"]["runAsUser"])]
    anonymous = gateway.client()
    del anonymous.headers["authorization"]
    for probe, path in {"startup": "/ok", "liveness": "/ok", "readiness": "/ready"}.items():
        assert CONTAINER[f"{probe}Probe"]["httpGet"] == {"path": path, "port": port["name"]}
        assert ok(anonymous.get(path)) == {"ok": True}
