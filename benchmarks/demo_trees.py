"""Train the trees on the demo's shop, and store their pages. `slaterank demo` grades them."""

import polars as pl

import slaterank as sr
from benchmarks.common import Judge, prepared, shop
from benchmarks.results import table
from benchmarks.shop_trees import LARGE_GRID, TreePeers
from slaterank.cli import demo

if __name__ == "__main__":
    folder = shop(demo.PAGES, demo.DAYS, demo.PRESET, demo.SHUFFLED)
    judge = Judge(folder)
    data = prepared(folder / "config.yaml")
    ranker = sr.train(
        sr.Config.load(folder / "config.yaml", ["train.epochs=1"]), prepared=data.workspace.place
    ).internal
    trees = TreePeers(folder, data, ranker.encoder, ranker.corrections.position_bias.examination)
    requests = trees.requests(judge.candidates)
    variants = trees.variants(requests, demo.PRESET, True, ranker.charge_rule, LARGE_GRID)
    pages = {name: variant.pages for name, variant in variants.items()}
    gains = {name: judge.gains(of_trees)["gmv"] for name, of_trees in pages.items()}
    print(table(["trees", "true GMV over the live order"], [(name, f"{gain:+.1%}") for name, gain in gains.items()]))
    stored = {"LambdaMART": trees.lambdamart(requests), "best trees": pages[max(gains, key=gains.get)]}
    frames = [of_trees.with_columns(ranker=pl.lit(name)) for name, of_trees in stored.items()]
    pl.concat(frames).write_parquet(demo.TREE_PAGES, compression_level=19)
