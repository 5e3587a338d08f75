"""Write the samples of a new format version: `python -m tests.formats.make`. Those of a released one never change."""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import slaterank as sr
from slaterank.model.export import export
from slaterank.model.folder import FORMAT
from slaterank.training.loop import Trainer
from slaterank.training.run import Sources, run
from tests import tiny

if __name__ == "__main__":
    (folder := Path(__file__).parent / f"v{FORMAT}").mkdir()
    rank = {"rules": [{"column": "brand", "at_most": 1, "within": 2}]}
    roles = {role: role for role in ("page", "item", "position", "user", "time", "price")}
    config = sr.Config.load(
        tiny.project(folder, tiny.log(60), model={"width": 8, "heads": 2}, rank=rank, columns=roles)
    )
    sources = Sources.of(config)
    config.data.train = config.data.items = None  # no path of this machine is stored
    model = run(config, sources, out=folder / "trained")
    export(model).save(folder / "exported")
    model.predict(folder / "log.parquet").write_parquet(folder / "predicted.parquet")
    model.rank(folder / "log.parquet").write_parquet(folder / "ranked.parquet")
    with patch.object(Trainer, "_validate", side_effect=[None, KeyboardInterrupt]), suppress(KeyboardInterrupt):
        run(config, sources, out=folder / "unfinished")
