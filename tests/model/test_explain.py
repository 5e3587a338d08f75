import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose

import slaterank as sr
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.simulation.simulate import simulate
from tests import tiny


def test_the_parts_add_up_and_files_and_http_agree(exported):
    page = tiny.log(1, seed=1, size=(9, 10))
    ranked = sr.load(exported).rank(page, explain=True)
    assert_allclose(ranked.select("^why_.*$").sum_horizontal(), ranked["value"], rtol=1e-6)
    assert {"why_base", "why_cross", "why_@above", "why_@slot"} < set(ranked.columns)
    assert ranked["why_@above"][0] == pytest.approx(0, abs=1e-5) and ranked["why_@slot"][0] == 0
    placed = TestClient(create_app(Settings(exported))).post("/rank", json=tiny.request(page, explain=True)).json()
    assert_allclose([list(item["why"].values()) for item in placed["items"]], ranked.select("^why_.*$"), atol=1e-5)


@pytest.mark.slow
def test_in_a_simulated_shop_noise_gets_nearly_nothing_and_a_repeated_category_costs(tmp_path):
    def with_noise(name):
        frame = pl.read_parquet(tmp_path / name)
        return frame.with_columns(noise=np.random.default_rng(len(frame)).normal(size=len(frame)))

    simulate(tmp_path, 6_000, 6)
    overrides = ["groups.useless={noise: number}", "model.width=32", "train.epochs=3"]
    model = sr.train(
        sr.Config.load(tmp_path / "config.yaml", overrides), with_noise("train"), with_noise("valid.parquet")
    )
    shown = with_noise("test.parquet").head(150 * 12)
    ranked = model.rank(shown, explain=True).join(
        pl.read_parquet(tmp_path / "items.parquet"), "item_id", maintain_order="left"
    )
    sizes = {group: ranked[f"why_{group}"].abs().mean() for group in model.config.groups}
    assert sizes["useless"] < 0.05 * ranked["value"].mean() and sizes["useless"] < 0.15 * max(sizes.values())
    below_two = pl.all_horizontal(pl.col("category") == pl.col("category").shift(n).over("page_id") for n in (1, 2))
    assert (ranked.filter(below_two)["why_@above"] < 0).mean() > 0.9
