"""Writing a simulated shop's files."""

import json

import numpy as np
import yaml

from slaterank.errors import ConfigError
from slaterank.io.atomic import write_bytes
from slaterank.io.output import write_table
from slaterank.io.storage import Place, remove_tree
from slaterank.simulation import tables
from slaterank.simulation.truth import MARKER
from slaterank.simulation.world import Preset, World

_PAGES_AT_ONCE = 5_000
_CANDIDATE_ROWS = 400_000


def simulate(
    out: Place, pages: int = 50_000, days: int = 30, preset: Preset = "shop", seed: int = 0, shuffled: float = 0
) -> None:
    """Write `pages` over `days` to train/, then a day each to valid, test and candidates, and a config for them."""
    if out.exists() and any(out.iterdir()) and not (out / MARKER).is_file():
        raise ConfigError(f"{out} is not empty and holds no simulated shop. Choose another --out.")
    if pages < days:
        raise ConfigError(f"--pages {pages} cannot fill --days {days}. Ask for more pages or fewer days.")
    world = World(preset, seed)
    shuffled = 1 if preset == "forced-choice" else shuffled
    write_bytes(out / MARKER, json.dumps({"preset": preset, "seed": seed}).encode() + b"\n")
    remove_tree(out / "train")

    def write(name: str, stream: int, day: int, count: int, logged: bool = True) -> None:
        rng = np.random.default_rng([seed, 2, stream, day])
        sizes = np.diff([*range(0, count, _PAGES_AT_ONCE), count])
        prefix = f"{'p' if logged else 'r'}{day}"
        parts = (
            tables.traffic(world, rng, day, size, f"{prefix}-{at}", logged, shuffled) for at, size in enumerate(sizes)
        )
        write_table(parts, out / name)

    for day in range(days):
        write(f"train/day-{day:03}.parquet", 0, day, pages // days + (day < pages % days))
    held_out = int(np.clip(pages // 10, 50, 5_000))
    write("valid.parquet", 0, days, held_out)
    write("test.parquet", 0, days + 1, held_out)
    requests = min(held_out, 2_000, _CANDIDATE_ROWS // world.size.candidates)
    write("candidates.parquet", 1, days + 1, requests, logged=False)
    write_table([tables.catalogue(world)], out / "items.parquet")
    roles = {"page": "page_id", "item": "item_id", "position": "position", "user": "user_id"}
    roles |= {"time": "time", "price": "price"}
    roles |= {"upstream_rank": "upstream_rank"} if tables.logs_its_rank(preset) or shuffled else {}
    roles |= {"shuffled": "shuffled"} if shuffled else {}
    config = {
        "data": {"train": "train", "valid": "valid.parquet", "items": "items.parquet"},
        "columns": roles,
        "labels": ["order"] if preset == "forced-choice" else ["click", "order"],
        "groups": tables.groups(world),
        "model": {"width": 256 if preset == "reference" else 64},
    }
    if preset == "marketplace":
        roles |= {"product": "product_id", "visitor": "visitor_id"}
    if preset == "returns":
        roles["revenue"] = "revenue"
        config["amounts"] = {"margin": "margin"}
    write_bytes(out / "config.yaml", yaml.safe_dump(config, sort_keys=False, default_flow_style=None).encode())
