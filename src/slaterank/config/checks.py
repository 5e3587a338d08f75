"""Whether a config's sections fit together, and whether a rule or a value fits a config."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from slaterank import limits
from slaterank.config.rules import Rule
from slaterank.errors import ConfigError, nearest, shown

if TYPE_CHECKING:
    from slaterank.config import Config, Feature

DERIVED_GROUPS = ("@matches", "@rates", "@relative", "@crosses")


def check_config(config: Config) -> None:
    for check in (_check_roles, _check_groups, _check_gains, _check_money, _check_gate, _check_events):
        check(config)
    check_value(config, config.rank.value, "rank.value")
    check_rules(config, config.rank.rules, "rank.rules")


def check_value(config: Config, value: Iterable[str], where: str) -> None:
    terms = [*config.labels, *config.money]
    for term in value:
        if term not in terms:
            fix = "Set columns.price." if term == "gmv" else nearest(term, terms)
            raise ConfigError(f"{where}: {shown(term)} is not available. {fix}")


def check_rules(config: Config, rules: Iterable[Rule], where: str) -> None:
    for rule in rules:
        check_comparable(config, [rule.column, *(rule.when or {})], where)


def check_comparable(config: Config, columns: Iterable[str], where: str) -> None:
    for column in columns:
        feature = config.features.get(column)
        if feature and feature.kind in ("history", "vector"):
            raise ConfigError(f"{where}: '{column}' is a {feature.kind}. Name a category, a number or tags")


def _check_roles(config: Config) -> None:
    roles = config.columns
    if len(set(config.labels)) < len(config.labels):
        raise ValueError("labels: a label is listed twice")
    if "gmv" in config.labels and roles.price:
        raise ValueError("labels: 'gmv' is reserved for price × the last label. Rename that column")
    if roles.page == roles.item:
        raise ValueError("columns: page and item must be different columns")
    if config.data.skip_unshown and not roles.position:
        raise ValueError("data.skip_unshown needs columns.position, which is empty in the rows that were not shown")
    if config.train.order == "time" and not roles.time:
        raise ValueError("train.order: time needs columns.time")
    if roles.shuffled and roles.upstream_rank and roles.upstream_rank == roles.position:
        raise ValueError(
            f"columns: '{roles.position}' cannot be both the position and the upstream rank in a log with shuffled"
            " rows, since shuffling moves an item away from its rank. Give that rank a column of its own, such as"
            " a served log's `upstream_rank`, and name it in columns.upstream_rank and in its group"
        )


def _check_groups(config: Config) -> None:
    seen: set[str] = set()
    for group, features in config.groups.items():
        if group.startswith("@"):
            raise ValueError(f"groups: '{group}' starts with @, which marks derived groups. Rename it")
        if not features:
            raise ValueError(f"groups.{group} is empty. Give it a feature or remove it")
        for name, feature in features.items():
            if name in seen:
                raise ValueError(f"groups.{group}: '{name}' is in two groups. Keep it in one")
            _check_feature(config, group, name, feature)
            seen.add(name)
    names = [*config.groups, *DERIVED_GROUPS]
    for group in config.model.tokens:
        if group not in names:
            raise ValueError(f"model.tokens: there is no group '{group}'. {nearest(group, names)}")


def _check_feature(config: Config, group: str, name: str, feature: Feature) -> None:
    roles = config.columns
    if name in (*config.labels, roles.position, roles.shuffled, roles.revenue) and name != roles.upstream_rank:
        raise ValueError(f"groups.{group}: '{name}' is not known before a page is shown. Remove it")
    if name == roles.item and feature.kind != "category":
        raise ValueError(f"groups.{group}: the item column '{name}' must be a category")


def _check_gains(config: Config) -> None:
    for label, gains in config.gains.items():
        if label not in config.labels:
            raise ValueError(f"gains: '{label}' is not a label. {nearest(label, config.labels)}")
        by_grade = [gains[grade] for grade in sorted(gains)]
        if not any(by_grade) or by_grade != sorted(by_grade):
            raise ValueError(f"gains.{label}: gains must not fall as the grade rises, and one must be above 0")
        if len(gains) > limits.GRADES:
            raise ValueError(f"gains.{label}: is over the limit of {limits.GRADES} grades. List fewer thresholds")


def _check_money(config: Config) -> None:
    roles = config.columns
    if roles.revenue and not roles.price:
        raise ValueError("columns.revenue needs columns.price: a page is built from what is known before the order")
    if roles.revenue and roles.revenue in (*config.money.values(), *config.labels, roles.boost):
        raise ValueError(f"columns.revenue: '{roles.revenue}' is an outcome, and cannot have another role as well")
    for name in config.amounts:
        if name in ("gmv", *config.labels):
            raise ValueError(f"amounts: '{name}' is already the name of a label or of gmv. Choose another")


def _check_gate(config: Config) -> None:
    for check in config.gate:
        check_value(config, [check.label], "gate")
        if check.label in config.money and check.metric not in ("lift", "ndcg@10"):
            raise ValueError(f"gate: '{check.label}' is money, which has a lift and an ndcg@10, but no {check.metric}")


def _check_events(config: Config) -> None:
    for label, event in config.events.items():
        if label not in config.labels and not event.history:
            raise ValueError(f"events: '{label}' is no label, and fills no history. {nearest(label, config.labels)}")
        feature = config.features.get(event.history or "")
        if feature and feature.kind != "history":
            raise ValueError(f"events.{label}.history: '{event.history}' is a {feature.kind}. Name a history")
        if event.amount and label != config.labels[-1]:
            raise ValueError(f"events.{label}.amount: only the last label, '{config.labels[-1]}', brings money")
