"""What is the same for all requests to one model under one policy. It is compiled when either is loaded."""

from collections.abc import Sequence

import numpy as np

from slaterank.decoding.rules.matching import BoundRule
from slaterank.features.block import Block, Fields, Ids, RequestReader, parse_field
from slaterank.features.columns import Cell
from slaterank.features.encoder import Encoder
from slaterank.features.kinds.number import Number
from slaterank.io.notation import Notation
from slaterank.model.request import RankRequest, RequestItems
from slaterank.model.terms import RuleBook


class RequestPlan:
    def __init__(self, encoder: Encoder, book: RuleBook, notation: Notation) -> None:
        self._roles = roles = encoder.config.columns
        self._item_key = encoder.features.item.column.key
        self._reader = RequestReader(encoder.parsers, notation)
        of_catalogue = (roles.item, *encoder.statistics.catalogue_features)
        listed_parsers = [parser for parser in encoder.parsers if parser.column.name in of_catalogue]
        self._past_items_reader = RequestReader(listed_parsers, notation)

        self._known_names = {parser.column.name for parser in encoder.parsers}
        self._known_names |= {*book.when_columns, *(bound.rule.column for bound in book.rules)}
        self._known_names |= {roles.page, roles.user or "user_id", roles.time or "time"}
        self._known_names.add(roles.upstream_rank or roles.item)
        rank = encoder.features.declared.get(roles.upstream_rank or "")
        self._first_rank = 0 if isinstance(rank, Number) and len(rank.knots) > 0 and rank.knots[0] == 0 else 1

    def when_cells(self, request: RankRequest, book: RuleBook) -> dict[str, Cell]:
        """A caller that sends its shared values with every item, as a file has them, is understood too."""
        holders = (request.context or {}, *request.items[:1])
        cells = {}
        for name in book.when_columns:
            given = next((fields[name] for fields in holders if fields.get(name) is not None), None)
            cells[name] = parse_field(given, f"context.{name}", book.column(name).parse)
        return cells

    def block(
        self, context: Fields, items: RequestItems, book: RuleBook, rules: Sequence[BoundRule], past: dict[str, Fields]
    ) -> Block:
        """`past` has the current fields of the histories' items, where they differ from the catalogue's."""
        codes = np.arange(1, len(items.ids) + 1, dtype=np.int32)
        ids = Ids(items.ids, codes[:, None], codes > 0)
        block = self._reader.block(context, items.fields, items.where, book.columns_of(rules), {self._item_key: ids})
        if past:
            names = list(past)
            rows = [fields | {self._roles.item: name} for name, fields in past.items()]
            padding: Fields = {}
            padded = [*rows, padding]
            block.past_items = self._past_items_reader.block({}, padded, lambda row: f"the stored item {names[row]}")
        return block

    def ignored(self, request: RankRequest, book: RuleBook, item_fields: set[str]) -> list[str]:
        """The request's fields that nothing uses."""
        unused = item_fields.union(request.context or ()) - self._known_names
        if request.rules:
            unused -= {*book.when_columns, *(rule.column for rule in request.rules)}
        return sorted(unused.union(request.model_extra or ()))

    def fill_upstream_ranks(self, items: RequestItems) -> None:
        """Where the config has that role, and no item that was sent has a rank, the caller's order is the rank.

        An earlier page's item that comes as a bare id stood above all that are left.
        """
        name = self._roles.upstream_rank
        if name is None:
            return
        earlier = items.described_in_shown
        pairs = zip(items.ids, items.fields, strict=True)
        are_ranked = any(fields.get(name) is not None for text, fields in pairs if text not in earlier)
        if are_ranked and not earlier:
            return
        for text, fields, place in zip(items.ids, items.fields, items.places.tolist(), strict=True):
            if fields.get(name) is None and (text in earlier or not are_ranked):
                fields[name] = self._first_rank + place
