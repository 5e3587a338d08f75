"""Train the trees on the demo's shop, and store the pages of those that earn most. `slaterank demo` grades them."""

import slaterank as sr
from benchmarks.common import Judge, prepared, shop, table
from benchmarks.shop_trees import TreePeers
from slaterank.cli import demo

if __name__ == "__main__":
    folder = shop(demo.PAGES, demo.DAYS, shuffled=demo.SHUFFLED)
    judge = Judge(folder)
    data = prepared(folder / "config.yaml")
    model = sr.train(sr.Config.load(folder / "config.yaml", ["train.epochs=1"]), prepared=data.workspace.place)
    pages = TreePeers(folder, data, model.internal).pages(judge.candidates, "shop", has_context=True)
    gains = {name: judge.gains(own)["gmv"] for name, own in pages.items()}
    table(
        "The demo's shop", ["trees", "true GMV over the live order"], [(n, f"{own:+.1%}") for n, own in gains.items()]
    )
    pages[max(gains, key=gains.get)].write_parquet(demo.TREE_PAGES, compression_level=19)
