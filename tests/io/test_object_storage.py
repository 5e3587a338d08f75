"""The daily routine on a real S3 server, on loopback."""

import json
from pathlib import Path

import deltalake
import numpy as np
import obstore.store
import polars as pl
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.io import objects
from slaterank.io.atomic import write_bytes
from slaterank.io.output import write_table
from slaterank.io.storage import locate
from slaterank.model import folder as on_disk
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny
from tests.logs.shop_events import event_tables
from tests.services import s3
from tests.serving.test_routes import BODY, until


@pytest.mark.slow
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


def test_join_asks_for_each_small_file_once(bucket, requests, tmp_path):
    log, tables = event_tables()
    for name in ("pages", "pages/empty"):  # as some tools mark a folder
        s3().put_object(Bucket=locate(bucket).name, Key=f"{name}/")
    for at, page in enumerate(tables.pop("pages").partition_by("page_id")):
        write_table([page], locate(f"{bucket}/pages/hour={at:02}%3A00/part [1].csv"))
    requests.clear()
    sr.join(f"{bucket.replace('s3:', 's3a:')}/pages", tables, tmp_path)
    joined = pl.read_parquet(tmp_path / "log.parquet")
    assert joined["order"].to_list() == log["order"].to_list() and joined["hour"][0] == "00:00"
    assert len(requests) < 1.5 * log["page_id"].n_unique()


def test_a_large_file_goes_in_parts_and_a_failed_upload_leaves_none(bucket, requests, monkeypatch):
    frame = pl.DataFrame({"x": np.random.default_rng(0).random(1_300_000)})
    write_table([frame], large := locate(f"{bucket}/large.parquet"))
    assert sum("partNumber" in path for _, path in requests) > 1
    monkeypatch.setattr(objects, "SMALL_BYTES", 1_000)
    with large.open() as file:
        assert pl.from_arrow(pq.read_table(file)).equals(frame)
    with pytest.raises(OSError, match="refused"):
        write_bytes(locate(f"{bucket}/refused"), bytes(9 << 20))
    assert not locate(f"{bucket}/refused").exists()
    assert not s3().list_multipart_uploads(Bucket=locate(bucket).name).get("Uploads")


def test_a_delta_table_and_credentials_from_a_profile(bucket, model, tmp_path, monkeypatch):
    log = tiny.log(20).drop("time")
    for part in (log.head(9), log):
        deltalake.write_deltalake(tmp_path / "table", part.to_arrow(), mode="overwrite", partition_by=["country"])
    for file in filter(Path.is_file, (tmp_path / "table").rglob("*")):
        write_bytes(locate(f"{bucket}/{file.relative_to(tmp_path)}"), file.read_bytes())
    assert len(model.predict(f"{bucket}/table")) == len(log)

    (tmp_path / "credentials").write_text("[default]\naws_access_key_id=test\naws_secret_access_key=test\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    objects._connect.cache_clear()
    assert objects._has_aws_profile() and locate(f"{bucket}/table").is_dir()


@pytest.mark.parametrize("url", ["gs://shop", "az://shop", "abfss://shop@account.dfs.core.windows.net"])
def test_other_stores_go_through_the_library(cli, exported, tmp_path, monkeypatch, url):
    """A store in memory stands in for them."""
    opened = []
    store = obstore.store.MemoryStore()
    monkeypatch.setattr(obstore.store, "from_url", lambda bucket, **_: opened.append(bucket) or store)
    monkeypatch.chdir(tmp_path)
    write_table([tiny.log(5)], locate(f"{url}/logs/day.parquet"))
    assert cli("predict", exported, f"{url}/logs", "--out", f"{url}/p.csv")[0] == 0
    assert locate(f"{url}/p.csv").is_file() and opened == [url] and not list(tmp_path.iterdir())
    assert "hdfs:// is not a place" in cli("predict", exported, f"{url}/logs", "--out", "hdfs://x/p.csv")[2]


def test_each_bucket_has_its_own_region(monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", {"west": "eu-west-1", "south": "ap-south-1"}.get)
    assert [locate(f"s3://{name}/x").options()["region"] for name in ("west", "south")] == ["eu-west-1", "ap-south-1"]
