import itertools

from slaterank.config.rules import Rule
from slaterank.decoding.rules.matching import BoundRule, RuleIndex
from tests import tiny


def test_the_index_finds_just_the_rules_whose_condition_holds_in_their_order():
    choices = [None, ["a"], ["a", "b"], [None, "b"], {"above": 1}]
    conditions = [
        {name: values for name, values in zip("xy", pair, strict=True) if values} or None
        for pair in itertools.product(choices, repeat=2)
    ]
    rules = [BoundRule(Rule(column="brand", exclude=["b1"], when=when), tiny.config()) for when in conditions]
    index = RuleIndex(rules)
    for cells in itertools.product([None, [], ["a"], ["b", "c"], ["2"]], repeat=2):
        context = dict(zip("xy", cells, strict=True))
        assert index.holding(context) == [rule for rule in rules if rule.condition.holds(context)]
