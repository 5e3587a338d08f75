"""Train the trees on the demo's shop, and store the pages of those that earn most. `slaterank demo` grades them."""

import slaterank as sr
from benchmarks.common import Judge, prepared, shop
from benchmarks.results import table
from benchmarks.shop_trees import TreePeers
from slaterank.cli import demo

if __name__ == "__main__":
    folder = shop(demo.PAGES, demo.DAYS, shuffled=demo.SHUFFLED)
    judge = Judge(folder)
    data = prepared(folder / "config.yaml")
    model = sr.train(sr.Config.load(folder / "config.yaml", ["train.epochs=1"]), prepared=data.workspace.place)
    trees = TreePeers(folder, data, model.internal.encoder, model.internal.corrections.position_bias.examination)
    pages = trees.pages(trees.requests(judge.candidates), "shop", True, model.internal.charge_rule)
    gains = {name: judge.gains(of_trees)["gmv"] for name, of_trees in pages.items()}
    print(table(["trees", "true GMV over the live order"], [(name, f"{gain:+.1%}") for name, gain in gains.items()]))
    pages[max(gains, key=gains.get)].write_parquet(demo.TREE_PAGES, compression_level=19)
