"""The daily routine on a real S3 server, on loopback."""

import json

import polars as pl
import pyarrow.fs
import pytest
from fastapi.testclient import TestClient
from moto.server import ThreadedMotoServer

import slaterank as sr
from slaterank.io import storage
from slaterank.io.output import write_table
from slaterank.io.storage import locate
from slaterank.model import folder as on_disk
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny
from tests.serving.test_routes import BODY, until


@pytest.fixture
def bucket(monkeypatch):
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "REGION": "us-east-1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True).create_dir(
        "shop"
    )
    yield "s3://shop"
    storage.s3().delete_dir_contents("shop")
    server.stop()


def test_the_daily_routine(cli, bucket, tmp_path):
    def succeeds(command):
        code, out, err = cli(*command.replace("@", bucket).replace("CONFIG", str(tmp_path / "c.yaml")).split())
        assert code == 0, err
        return out

    write_table([tiny.log(80)], locate(f"{bucket}/logs/day-1.parquet"))
    write_table([tiny.catalogue()], locate(f"{bucket}/items.jsonl"))
    succeeds("init @/logs --items @/items.jsonl --out CONFIG")
    succeeds("train CONFIG --out @/day-1 --set train.epochs=1")
    sr.load(f"{bucket}/day-1").save(f"{bucket}/live")
    with TestClient(create_app(Settings(f"{bucket}/live", log=f"{bucket}/served"))) as client:
        first = client.post("/rank", json=BODY).json()["model"]
        write_table([tiny.log(40, seed=1, first_day=5, days=1)], locate(f"{bucket}/logs/day-2.parquet"))
        succeeds("prepare CONFIG --out @/prepared --from @/day-1 --workers 1")
        succeeds("train CONFIG --prepared @/prepared --from @/day-1 --out @/day-2 --set train.epochs=1")
        assert json.loads(succeeds("evaluate @/day-2 @/logs/*-2.parquet --baseline @/day-1 --json --report @/r.html"))
        succeeds("export @/day-2 --out @/live")
        until(lambda: client.post("/rank", json=BODY).json()["model"] != first)
    succeeds("join @/served --event click=@/logs --out @/joined")
    succeeds("rank @/live @/joined --out @/ranked.csv")
    assert len(pl.read_csv(locate(f"{bucket}/ranked.csv").read_bytes())) >= 10


def test_a_failed_write_never_shows_as_a_finished_one(bucket, model, exported, monkeypatch):
    def breaking():
        yield tiny.log(3)
        raise OSError("The line is down")

    with pytest.raises(OSError, match="down"):
        write_table(breaking(), locate(f"{bucket}/out.parquet"))
    assert not locate(f"{bucket}/out.parquet").exists()

    model.save(f"{bucket}/model")
    version = sr.load(f"{bucket}/model").internal.version
    write = on_disk.write_bytes
    monkeypatch.setattr(
        on_disk, "write_bytes", lambda place, data: list(breaking()) if "step" in place.name else write(place, data)
    )
    with pytest.raises(sr.SlaterankError, match="What was there is whole"):
        sr.load(exported).save(f"{bucket}/model")
    assert sr.load(f"{bucket}/model").internal.version == version
