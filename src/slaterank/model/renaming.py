"""The same model with another name for its upstream rank."""

import re
from dataclasses import replace
from typing import TypeVar

from slaterank.config import Config
from slaterank.corrections.revenue import RevenueFactors
from slaterank.features.encoder import Encoder
from slaterank.features.kinds import FeatureSet
from slaterank.features.statistics import Statistics
from slaterank.model.ranker import Ranker

T = TypeVar("T")


def with_feature_renamed(ranker: Ranker, old: str, new: str) -> Ranker:
    """Weights go by their place, so they stay. Only what is kept by name changes."""

    def renamed(entries: dict[str, T]) -> dict[str, T]:
        return {re.sub(rf"(^|/){re.escape(old)}$", rf"\g<1>{new}", key): value for key, value in entries.items()}

    raw = ranker.config.model_dump(mode="json")
    raw["columns"]["upstream_rank"] = new
    raw["groups"] = {group: renamed(members) for group, members in raw["groups"].items()}
    config = Config(**raw)
    earlier = ranker.encoder
    features = FeatureSet(config, earlier.features.folding)
    for name, feature in renamed(earlier.features.all).items():
        features.all[name].load(feature.save())
    stored = earlier.statistics.model_dump()
    lists = ("varying_features", "catalogue_features", "searched_features", "decided_features")
    stored |= {key: [new if name == old else name for name in stored[key]] for key in lists}
    if stored["slot_regression"]:
        stored["slot_regression"]["weights"] = renamed(stored["slot_regression"]["weights"])
    rates = {key: renamed(getattr(ranker.record, key)) for key in ("missing_rates", "unknown_rates")}
    return replace(
        ranker,
        encoder=Encoder(config, Statistics(**stored), features, earlier.counts, earlier.catalogue),
        record=ranker.record.model_copy(update=rates),
        corrections=replace(ranker.corrections, revenue=RevenueFactors(renamed(ranker.corrections.revenue.tables))),
        training=ranker.training and replace(ranker.training, running_sums=renamed(ranker.training.running_sums)),
    )
