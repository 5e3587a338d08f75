"""slaterank beside LightGBM and XGBoost, on RankLens and on the simulated shop."""

import argparse
from pathlib import Path

from benchmarks import quality_ranklens, quality_shop

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranklens", type=Path, help="the folder that benchmarks.ranklens_tables wrote")
    parser.add_argument("--pages", type=int, default=50_000, help="simulated pages; 0 leaves the shop out")
    arguments = parser.parse_args()
    if arguments.ranklens:
        quality_ranklens.run(arguments.ranklens)
    if arguments.pages:
        quality_shop.run(arguments.pages)
