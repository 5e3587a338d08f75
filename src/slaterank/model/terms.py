"""What decides a page besides the model: its rules and its value, from the model, the policy and the request.

They are resolved here alone, for requests, files and evaluation. So what is evaluated is what is served.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.config.checks import check_comparable, check_rules, check_value
from slaterank.config.policy import Policy
from slaterank.config.rules import Rule
from slaterank.corrections.protocol import ChargeRule
from slaterank.decoding.charge import Charge
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.rules.matching import BoundRule, Condition, Context, RuleIndex, as_number
from slaterank.decoding.scorer import RowFactors
from slaterank.decoding.search import Candidates
from slaterank.errors import ConfigError, shown
from slaterank.features.block import Block
from slaterank.features.catalogue import Catalogue
from slaterank.features.columns import Cells, RuleColumn
from slaterank.features.encoder import Encoded
from slaterank.logs.labels import Targets
from slaterank.logs.roles import rule_value


class Terms(NamedTuple):
    """The rules that apply to one page, and the weights of its value."""

    rules: list[BoundRule]
    value: dict[str, float]


class RuleBook:
    """A model's rules and value, with a policy's. An entry of the policy that the model cannot serve is `skipped`."""

    def __init__(self, config: Config, policy: Policy | None = None) -> None:
        self.config = config
        self.policy = policy
        self.version = policy.version if policy else None
        self.skipped: list[str] = []
        self.rules = [BoundRule(rule, config) for rule in config.rank.rules]
        self.policy_rules: list[BoundRule] = []
        self._values: list[tuple[Condition, dict[str, float]]] = []
        for at, rule in enumerate(policy.rules if policy else []):
            try:
                check_servable(config, [rule], f"rules[{at}]")
                self.policy_rules.append(BoundRule(rule, config))
            except ConfigError as error:
                self.skipped.append(str(error))
        for at, entry in enumerate(policy.values if policy else []):
            try:
                check_value(config, entry.value, f"values[{at}]")
                check_comparable(config, entry.when or {}, f"values[{at}]")
                self._values.append((Condition(entry.when, config), entry.value))
            except ConfigError as error:
                self.skipped.append(str(error))
        self._values.append((Condition(None, config), config.value))
        self.rules += self.policy_rules
        self._index = RuleIndex(self.rules)
        self._request_rules: list[BoundRule] = []
        self.when_columns = self._when_columns()
        names = {*self.when_columns, *(bound.rule.column for bound in self.rules)}
        self._columns = {name: RuleColumn(config, name) for name in names}

    def column(self, name: str) -> RuleColumn:
        return self._columns.get(name) or RuleColumn(self.config, name)

    def columns_of(self, rules: Sequence[BoundRule]) -> list[RuleColumn]:
        return [self.column(name) for name in dict.fromkeys(bound.rule.column for bound in rules)]

    @property
    def value_terms(self) -> set[str]:
        return {term for _, value in self._values for term in value}

    def with_request(self, rules: Sequence[Rule] | None, value: dict[str, float] | None) -> "RuleBook":
        book = copy(self) if rules or value else self
        if value:
            book._values = [(Condition(None, self.config), value)]  # noqa: SLF001
        if rules:
            book._request_rules = [BoundRule(rule, self.config) for rule in rules]  # noqa: SLF001
            book.rules = self.rules + book._request_rules  # noqa: SLF001
            book.when_columns = list({*self.when_columns, *(name for rule in rules for name in rule.when or {})})
        return book

    def terms(self, context: Context) -> Terms:
        rules = self._index.holding(context) + [rule for rule in self._request_rules if rule.condition.holds(context)]
        return Terms(rules, next(value for condition, value in self._values if condition.holds(context)))

    @property
    def conditions(self) -> list[Condition]:
        return [*(rule.condition for rule in self.rules), *(condition for condition, _ in self._values)]

    def _when_columns(self) -> list[str]:
        return list(dict.fromkeys(name for condition in self.conditions for name in condition.selectors))


def check_servable(config: Config, rules: Sequence[Rule], where: str) -> None:
    """As `check_rules`, and that a number is not compared with words. A stored model's own rules are only warned of."""
    check_rules(config, rules, where)
    for rule in rules:
        feature = config.features.get(rule.column)
        values = rule.exclude or rule.values
        is_number = rule.column in config.money.values() or (feature is not None and feature.kind == "number")
        for value in values if is_number and isinstance(values, list) else ():
            text = rule_value(value)
            if text is not None and as_number(text) is None and not text[0].isdigit():  # a date starts with a digit
                raise ConfigError(
                    f"{where}: '{rule.column}' is a number, which never equals {shown(value)}."
                    ' For a range, write {"below": 0.5}, {"above": 2} or both in place of the list.'
                )


@dataclass
class ValuedPages:
    """Encoded pages, with all that their rules and values may ask of them."""

    book: RuleBook
    block: Block  # it holds the rules' columns
    encoded: Encoded
    catalogue: Catalogue | None
    money: dict[str, np.ndarray]  # that an order is expected to bring, with the learned revenue factor
    factors: RowFactors
    charge_rule: ChargeRule

    _known_cells: dict[str, Cells] = field(default_factory=dict)

    def weights(self, targets: Targets, value: dict[str, float]) -> np.ndarray:
        """[rows, targets]: what makes a slot's value of its probabilities, before any boost or charge."""
        of_labels = targets.gains.dot([value.get(label, 0.0) for label in targets.labels])
        weights = of_labels[None].repeat(self.block.rows, axis=0)
        for name, amounts in self.money.items():
            if weight := value.get(name):
                weights[:, targets.last] += weight * amounts
        return weights

    def candidates(
        self,
        targets: Targets,
        terms: Sequence[Terms],
        terms_of_row: np.ndarray | None = None,
        all_rules: Sequence[BoundRule] = (),
    ) -> Candidates:
        """With several `terms`, `terms_of_row` says which each row's page has, and `all_rules` gives their order."""
        applies: dict[BoundRule, np.ndarray | bool] = dict.fromkeys(terms[0].rules, True)
        weights = self.weights(targets, terms[0].value)
        if terms_of_row is not None and len(terms) > 1:
            holds = {rule: np.array([rule in of_page.rules for of_page in terms]) for rule in all_rules}
            applies = {rule: of_terms[terms_of_row] for rule, of_terms in holds.items() if of_terms.any()}
            for at, page_terms in enumerate(terms):
                if page_terms.value is not terms[0].value:
                    weights[terms_of_row == at] = self.weights(targets, page_terms.value)[terms_of_row == at]
        constraints = Constraints.of(applies, self.cells, self.block.rows)

        rule_boosts = constraints.boosts[:, None]
        boosts = self.encoded.boosts[:, None] * np.where(weights < 0, 1 / rule_boosts, rule_boosts)
        is_charged = any(self.charge_rule)
        charge = Charge(self.charge_rule, weights[:, targets.last], boosts[:, targets.last]) if is_charged else None
        return Candidates(self.encoded.inputs, self.block.lengths, weights * boosts, constraints, charge, self.factors)

    def empty_columns(self, rules: Sequence[BoundRule]) -> list[str]:
        """The rules' columns in which no row has a value."""
        return [name for name in dict.fromkeys(bound.rule.column for bound in rules) if not self.cells(name).any_given]

    def cells(self, name: str) -> Cells:
        if name not in self._known_cells:
            column = self.book.column(name)
            self._known_cells[name] = Cells.of(column.cells(self.block, self.catalogue, self.encoded.catalogue_rows))
        return self._known_cells[name]
