"""Write the samples of a new format version: `python -m tests.formats.make`. Those of a released one never change."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import polars as pl
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.model.folder import FORMAT
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.training.loop import Trainer
from slaterank.training.run import Options, run
from tests import tiny

if __name__ == "__main__":
    shutil.rmtree(folder := Path(__file__).parent / f"v{FORMAT}", ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)  # so that no path of this machine is stored
    rules = [{"column": "brand", "at_most": 1, "within": 2}, {"column": "tags", "exclude": ["u4"]}]
    roles = {role: role for role in ("page", "item", "position", "user", "time", "price")}
    log = tiny.log(60).with_columns(query=pl.format("t{} shoes", pl.col("age") % 3))
    groups = tiny.config().model_dump(exclude_defaults=True)["groups"] | {"query": {"query": "text"}}
    tiny.project(Path(), log, model={"width": 8, "heads": 2}, rank={"rules": rules}, columns=roles, groups=groups)
    config = sr.Config.load("config.yaml")
    config.data.train = Path("log.parquet")
    config.data.items = Path("items.parquet")

    sr.prepare(config, "prepared")
    model = sr.Model(run(config, None, Options(out=Path("trained"))))
    (exported := tiny.exported(model)).save("exported")
    tiny.exported(exported, int8=True).save("int8")
    model.predict(log).write_parquet("predicted.parquet")
    model.rank(log).write_parquet("ranked.parquet")
    with patch.object(Trainer, "validate", side_effect=[None, KeyboardInterrupt]), suppress(KeyboardInterrupt):
        run(config, None, Options(out=Path("unfinished")))
    with TestClient(create_app(Settings("exported", log="served", explore=0.5))) as client:
        for page in log.partition_by("page")[:10]:
            body = tiny.request(page, page_id=page["page"][0])
            body["context"] |= {"user": page["user"][0], "query": page["query"][0]}
            client.post("/rank", json=body).raise_for_status()
