"""One module per feature kind, named as in `config.Kind`. Each has `create`, which returns `FeatureKind`s."""

from collections.abc import Callable
from copy import copy
from importlib import import_module
from typing import get_args

from slaterank.config import Config, Feature, Kind
from slaterank.features.kinds.category import Category
from slaterank.features.kinds.number import UpstreamRank
from slaterank.features.kinds.protocol import FeatureKind
from slaterank.features.text.terms import FOLDING
from slaterank.logs.roles import upstream_rank_column

Create = Callable[[str, Feature, Category], list[FeatureKind]]  # from the column's name, its options and the item id
KINDS: dict[str, Create] = {kind: import_module(f"{__name__}.{kind}").create for kind in get_args(Kind)}


class FeatureSet:
    """A config's features by name. The item id is always there, since histories and rates need it."""

    def __init__(self, config: Config, folding: int = FOLDING) -> None:
        self.folding = folding
        histories = [spec for spec in config.features.values() if spec.kind == "history"]
        item_spec = config.features.get(config.columns.item) or (histories or [Feature(kind="category")])[0]
        self.item = Category(config.columns.item, item_spec)
        self.declared: dict[str, FeatureKind] = {}
        self.group_of: dict[str, str] = {}
        for group, members in config.groups.items():
            for name, spec in members.items():
                is_rank = name == config.columns.upstream_rank and spec.kind == "number"
                for feature in [_upstream_rank(config, name)] if is_rank else KINDS[spec.kind](name, spec, self.item):
                    if isinstance(feature, Category):
                        feature.folding = folding
                    self.declared[feature.name] = feature
                    self.group_of[feature.name] = group
        self.all: dict[str, FeatureKind] = {self.item.name: self.item} | self.declared

    def subset(self, config: Config) -> "FeatureSet":
        kept = copy(self)
        kept.declared = {name: each for name, each in self.declared.items() if each.column.name in config.features}
        kept.all = {self.item.name: self.item} | kept.declared
        return kept

    def that_are(self, *natures: str) -> list[FeatureKind]:
        return [feature for feature in self.declared.values() if feature.nature in natures]


def _upstream_rank(config: Config, name: str) -> FeatureKind:
    feature = UpstreamRank(name, config.features[name])
    feature.column = upstream_rank_column(config, feature.column)
    return feature
