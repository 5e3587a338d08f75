"""The examples' Kubernetes and Prometheus files, with real processes and an S3 server on loopback."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import httpx
import polars as pl
import pytest
import yaml

import slaterank as sr
from slaterank.deployment import lease
from slaterank.deployment.layout import Deployment
from slaterank.io.storage import locate
from tests.deployment.shop import joined, log_of
from tests.deployment.test_serving import visit
from tests.serving.test_process import serving
from tests.serving.test_routes import until

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def test_the_manifests_loop_runs_on_s3_with_two_servers_and_no_shared_disk(
    cli, first_model, bucket, redis_server, tmp_path, set_clock, monkeypatch
):
    pods, job, *_ = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text().replace("s3://shop", bucket))
    (container,) = pods["spec"]["template"]["spec"]["containers"]
    (nightly,) = job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    shop = container["args"][0]
    monkeypatch.setenv("SLATERANK_STORE", redis_server.url)
    set_clock(5.99)
    assert cli("deploy", first_model, shop)[0] == 0
    assert b"s3cret" not in Deployment.open(shop).state_file.read_bytes()
    first = sr.status(shop)["live"]["version"]
    log = log_of(5).with_columns(pl.col("time").dt.truncate("1d") + timedelta(hours=1))

    def all_serve(version):
        return all(client.get("/health").json()["model"] == version for _, client in servers)

    with ExitStack() as stack:
        flags = [*container["args"], "--workers=1", "--drain=1"]
        servers = [stack.enter_context(serving(*flags, f"--journal={tmp_path / name}")) for name in "ab"]
        is_odd = pl.col("page").str.contains("[13579]$")
        for (_, client), pages in zip(servers, (log.filter(is_odd), log.filter(~is_odd)), strict=True):
            visit(client, pages)
        until(lambda: not list(tmp_path.glob("[ab]/*/*.jsonl")))
        set_clock(7.1)
        assert cli(*nightly["args"])[0] == 0
        day = joined(shop, 5)
        assert (len(day), day["click"].sum(), day["order"].sum()) == (len(log), log["click"].sum(), log["order"].sum())
        new = sr.status(shop)["live"]["version"]
        until(lambda: new != first and all_serve(new))
        sr.rollback(shop)
        until(lambda: all_serve(first))
        assert sr.daily(shop)["live"] == first

        process, client = servers[0]
        process.terminate()
        until(lambda: client.get(container["readinessProbe"]["httpGet"]["path"]).status_code == 503)


def test_on_s3_a_second_run_is_refused_and_a_dead_ones_lease_is_taken_over(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    place = locate(f"{bucket}/ranking")
    with lease.only_run(place), pytest.raises(sr.SlaterankError, match="Another `daily`"), lease.only_run(place):
        pass
    (place / ".lease.json").write_if(b"killed 7", None)
    with lease.only_run(place):
        assert b"killed" not in (place / ".lease.json").read_bytes()


def test_prometheus_scrapes_with_the_key_and_alerts_when_the_server_stops(exported, tmp_path, monkeypatch):
    if not (program := shutil.which("prometheus") or shutil.which(ROOT / ".tools/bin/prometheus")):
        pytest.skip("There is no Prometheus here.")
    monkeypatch.setenv("SLATERANK_API_KEY", "open-sesame")
    (tmp_path / "slaterank-key").write_text("open-sesame\n")
    (tmp_path / "alerts.yaml").write_text((ROOT / "examples/alerts.yaml").read_text().replace("for: 1m", "for: 1s"))
    config = yaml.safe_load((ROOT / "examples/prometheus.yaml").read_text().replace("15s", "1s"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def values(query):
        with suppress(httpx.HTTPError, ValueError):
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
            return [own["value"][1] for own in answer.json()["data"]["result"]]

    is_firing = 'ALERTS{alertname="ServerIsDown", alertstate="firing", instance!=""}'
    with serving(exported) as (server, client):
        config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{client.base_url.port}"]}]
        (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = ["--config.file=prometheus.yaml", f"--web.listen-address={address}", "--storage.tsdb.path=data"]
        with subprocess.Popen([program, *flags], cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
            try:
                until(lambda: values("slaterank_model_info") == ["1"])
                assert values(is_firing) == []
                server.terminate()
                until(lambda: values(is_firing))
            finally:
                prometheus.terminate()
