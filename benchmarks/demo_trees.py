"""Train the trees on the demo's shop, and store the pages of those that earn most. `slaterank demo` grades them."""

import polars as pl

from benchmarks.common import prepared, shop, table
from benchmarks.quality_shops import tree_peers
from slaterank.cli import demo
from slaterank.simulation.truth import Truth

if __name__ == "__main__":
    folder = shop(demo.PAGES, demo.DAYS, shuffled=demo.SHUFFLED)
    candidates = pl.read_parquet(folder / "candidates.parquet")
    pages = tree_peers(folder, prepared(folder / "config.yaml"), candidates, True)
    truth = Truth(folder, candidates)
    earned = {name: truth.expected(page)["gmv"].mean() for name, page in pages.items()}
    table("The demo's shop", ["trees", "true GMV a page"], [(name, f"{gmv:.2f}") for name, gmv in earned.items()])
    pages[max(earned, key=earned.get)].write_parquet(demo.TREE_PAGES, compression_level=19)
