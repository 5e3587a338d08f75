"""Scoring and ranking whole logs, as streams of frames in the input's order."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from slaterank.decoding.decode import Search
from slaterank.decoding.rules.matching import BoundRule
from slaterank.decoding.search import Candidates, build_pages
from slaterank.errors import ConfigError
from slaterank.features.block import block_of_frame
from slaterank.features.columns import Cell, feature_columns, optional_where_listed
from slaterank.features.encoder import DataIssues
from slaterank.io.columns import Column
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.progress import track
from slaterank.io.reading import Source
from slaterank.logs.pages import CHUNK_ROWS, FIRST, ROW, Log, Pages, page_of_rows, shown_order
from slaterank.logs.positions import first_slots
from slaterank.logs.roles import echo_columns, item_column, rule_column
from slaterank.model.explain import explain
from slaterank.model.ranker import Ranker
from slaterank.model.storing import PortableRanker
from slaterank.model.terms import Terms
from slaterank.workers import Workers

log = logging.getLogger(__name__)

_ISSUE_NOTES = {
    "unlisted": "have an unknown item, with no row in the catalogue",
    "unpriced": "have a missing or negative price, so their gmv is 0",
    "beyond_evidence": "have a price or an amount far above those that the log has seen sell, and are valued lower",
    "repeated": "repeat an item of their page, which is placed once",
    "no amount": "lack an amount that the value uses, which counts as 0",
    "broken": "break a rule that could not be met; see breaks_rule",
    "gave up": "break a rule on a page where the search for a way to meet all rules gave up; see breaks_rule",
    "excluded": "are excluded by a rule",
}
Result = tuple[pl.DataFrame, DataIssues]


@dataclass
class _RankJob:
    model: PortableRanker
    search: Search
    explains: bool


def predict_frames(ranker: Ranker, source: Source, workers: Workers) -> Iterator[pl.DataFrame]:
    config = ranker.config
    encoder = ranker.encoder
    prices = [replace(view.parser.column, optional=True) for view in encoder.value_views.values()]
    columns = [*echo_columns(config), *optional_where_listed(feature_columns(encoder.features), encoder.catalogue)]
    columns += prices
    pages = Log(source, config, columns, shown_order(config, encoder.statistics.order_leaks))
    return _in_input_order(workers.map(_predict_pages, PortableRanker(ranker), pages), pages)


def rank_frames(
    ranker: Ranker, source: Source, search: Search, explains: bool, workers: Workers
) -> Iterator[pl.DataFrame]:
    pages = Log(source, ranker.config, [*echo_columns(ranker.config), *ranking_columns(ranker)], within=[])
    watch = ranker.rule_watch()
    for chunk in pages if watch.columns else ():
        watch.see_frame(chunk.frame)
    for sentence in watch.sentences(of_unseen_columns=False):
        log.warning(sentence)
    return _in_input_order(workers.map(_rank_pages, _RankJob(PortableRanker(ranker), search, explains), pages), pages)


def ranking_columns(ranker: Ranker) -> list[Column]:
    """What building a page reads: the features, the money, the boost and the rules' columns."""
    encoder = ranker.encoder
    book = ranker.rule_book
    needed = {ranker.config.columns.boost, *(ranker.config.money.get(term) for term in book.value_terms)}
    columns = feature_columns(encoder.features)
    columns += [replace(view.parser.column, optional=name not in needed) for name, view in encoder.value_views.items()]
    for bound in book.rules:  # a policy serves many files, and a rule with a `when` may be about none of these pages
        is_optional = bound in book.policy_rules or bool(bound.rule.when)
        columns.append(replace(rule_column(ranker.config, bound.rule.column), optional=is_optional))
    columns += [replace(rule_column(ranker.config, name), optional=True) for name in book.when_columns]
    return optional_where_listed(columns, encoder.catalogue)


class FilePages:
    """A chunk of a file's pages, with the terms of each. A `when` looks at the page's first row in the file."""

    def __init__(self, ranker: Ranker, pages: Pages) -> None:
        book = ranker.rule_book
        when_parsers = [book.column(name) for name in book.when_columns]
        parsers = [*ranker.encoder.parsers, *book.columns_of(book.rules), *when_parsers]
        self.valued = ranker.valued_pages(block_of_frame(pages.frame, pages.lengths, parsers))
        self.encoded = self.valued.encoded
        self._targets = ranker.encoder.layout.targets
        self._all_rules = book.rules

        first_rows = np.lexsort((pages.frame[ROW].to_numpy(), page_of_rows(pages.lengths)))[pages.starts].tolist()
        columns = [parser.cells(self.valued.block, None, self.encoded.catalogue_rows) for parser in when_parsers]
        contexts = [tuple(tuple(cells[row] or ()) for cells in columns) for row in first_rows]
        numbers = {context: at for at, context in enumerate(dict.fromkeys(contexts))}
        self.terms = [book.terms(dict(zip(book.when_columns, map(list, context), strict=True))) for context in numbers]
        self._terms_of_row = pages.spread(np.array([numbers[context] for context in contexts]))
        self._count_idle_rules(ranker, columns)

    def candidates(self, without: BoundRule | None = None, value: dict[str, float] | None = None) -> Candidates:
        terms = [Terms([rule for rule in of.rules if rule is not without], value or of.value) for of in self.terms]
        return self.valued.candidates(self._targets, terms, self._terms_of_row, self._all_rules)

    def _count_idle_rules(self, ranker: Ranker, when_cells: list[list[Cell]]) -> None:
        book = ranker.rule_book
        rows = self.valued.block.rows
        empty = self.valued.empty_columns(book.rules)
        empty += [name for name, cells in zip(book.when_columns, when_cells, strict=True) if not any(cells)]
        self.encoded.issues.update({("no rule values", name): rows for name in empty})


def shown_slots(ranker: Ranker, pages: Pages) -> np.ndarray:
    """Each row's slot as the model counts it, from 0."""
    return pages.slots + pages.spread(first_slots(pages, ranker.config, ranker.encoder.statistics.position_base))


def order_by_id(pages: Pages, item_key: str) -> np.ndarray:
    """The rows, with each page's in the order of their ids: whole numbers by size, then text."""
    ids = pages.frame[item_key]
    digits = pl.select(pl.when(ids.str.contains("^[0-9]+$")).then(ids.str.len_bytes())).to_series()
    keys = pl.DataFrame({"page": pages.spread(pages.starts), "digits": digits, "id": ids, "row": pages.frame[ROW]})
    return keys.select(pl.arg_sort_by(keys.columns, nulls_last=True)).to_series().to_numpy()


def report_issues(issues: DataIssues, origin: str, rows: int) -> None:
    if unknown := [f"{name} {count:,}" for (what, name), count in issues.items() if what == "unknown" and count]:
        log.warning(f"{origin}: of {rows:,} rows, these hold an id unknown to training: {', '.join(unknown)}.")
    if empty := [name for (what, name), count in issues.items() if what == "missing" and count == rows]:
        log.warning(f"{origin}: these features are missing in every row: {', '.join(empty)}.")
    if empty := [name for (what, name), count in issues.items() if what == "no rule values" and count == rows]:
        log.warning(f"{origin}: no candidate has a value in these rules' columns: {', '.join(empty)}.")
    for (what, _), count in issues.items():
        if count and what in _ISSUE_NOTES:
            log.warning(f"{origin}: {count:,} rows {_ISSUE_NOTES[what]}.")


def _predict_pages(model: PortableRanker, pages: Pages) -> Result:
    ranker = model.ranker
    encoded = ranker.encoder.encode_pages(pages)
    logits = ranker.scorer.shown_logits(encoded.inputs, pages.lengths)
    probabilities = ranker.scorer.probabilities(logits, shown_slots(ranker, pages), ranker.row_factors(encoded))
    issues = DataIssues({key: rows for key, rows in encoded.issues.items() if key[0] not in ("unpriced", "no amount")})
    return _result(ranker, pages.frame, pages.frame[ROW].to_numpy(), ranker.label_columns(probabilities)), issues


def _rank_pages(job: _RankJob, pages: Pages) -> Result:
    ranker = job.model.ranker
    item_key = item_column(job.model.ranker.config).key
    frame = pages.frame[order_by_id(pages, item_key)].with_columns(pages.frame[FIRST])
    distinct = Pages(frame.filter(frame[FIRST] | frame[item_key].ne_missing(frame[item_key].shift(1))))
    file_pages = FilePages(ranker, distinct)
    candidates = file_pages.candidates()
    placed = build_pages(ranker.scorer, candidates, job.search)

    columns: dict[str, Any] = {"rank": placed.slot + 1, "value": placed.value}
    columns |= ranker.label_columns(placed.probabilities)
    if ranker.rule_book.rules:
        columns["breaks_rule"] = placed.breaks_rule
        columns["rule"] = pl.Series(placed.rule.tolist(), dtype=pl.String)
    if job.explains:
        columns |= {f"why_{part}": values for part, values in explain(ranker, candidates, placed).items()}
    counts = {
        "repeated": len(frame) - len(distinct.frame),
        "broken": (placed.breaks_rule & ~placed.gave_up).sum(),
        "gave up": (placed.breaks_rule & placed.gave_up).sum(),
        "excluded": candidates.constraints.excluded.sum(),
    }
    issues = file_pages.encoded.issues
    issues.update({(what, ""): int(count) for what, count in counts.items()})
    page_order = distinct.spread(pages.per_page(ROW))[placed.row]
    return _result(ranker, distinct.frame[placed.row], page_order, columns), issues


def _result(ranker: Ranker, rows: pl.DataFrame, order: np.ndarray, columns: dict[str, Any]) -> pl.DataFrame:
    ids = {column.name: rows[column.key] for column in echo_columns(ranker.config)}
    if clash := ids.keys() & columns.keys():
        raise ConfigError(f"The id column '{clash.pop()}' has the name of a result column. Rename it.")
    return pl.DataFrame({**ids, **columns, KEY: order})


def _in_input_order(results: Iterable[Result], pages: Log) -> Iterator[pl.DataFrame]:
    ordered = ExternalSort()
    issues = DataIssues()
    empty = pl.DataFrame()
    for frame, chunk_issues in track(results, "scoring", -(-pages.rows // CHUNK_ROWS)):
        ordered.add(frame)
        issues.update(chunk_issues)
        empty = frame.clear()
    is_empty = True
    for frame in ordered:
        is_empty = False
        yield frame.drop(KEY)
    if is_empty:  # the rules excluded everything
        yield empty.drop(KEY)
    report_issues(issues, pages.origin, pages.rows)
