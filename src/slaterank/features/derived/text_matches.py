"""How an item's texts, tags and named categories match the page's query."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from slaterank.features.block import Ids, Values
from slaterank.features.catalogue import View
from slaterank.features.derived.counts import CountTable, CountTables
from slaterank.features.derived.family import Context, DerivedField
from slaterank.features.hashing import distinct_runs
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import FeatureKind
from slaterank.features.kinds.text import VECTOR_SUFFIX
from slaterank.features.statistics import Statistics
from slaterank.features.text.terms import ngrams_of, terms_of
from slaterank.logs.pages import page_starts

_FIELD_INPUTS = (
    "BM25",
    "query covered, by IDF",
    "query covered",
    "field covered",
    "phrase",
    "n-gram cosine",
    "n-grams covered",
)
_ITEM_INPUTS = ("query covered, by IDF", "query covered", "rarest term lacking", "covered, by IDF among candidates")
_QUERY_INPUTS = ("terms", "mean IDF")
# How much of a text is read, which bounds a catalogue's memory.
_QUERY_TERMS = 24
_FIELD_TERMS = 96
_FIELD_NGRAMS = 192
_K1, _B = 1.2, 0.75  # BM25's usual constants
# Keys of a frequency table that no term has.
_DOCUMENTS = -1
_TOTAL_LENGTH = -2


def terms_view(feature: FeatureKind, folding: int) -> View:
    split = partial(terms_of, folding=folding)
    return View(f"terms:{feature.name}", feature, partial(_hashed_pieces, split, _FIELD_TERMS, np.int32))


def ngrams_view(feature: FeatureKind, folding: int) -> View:
    split = partial(ngrams_of, folding=folding)
    return View(f"ngrams:{feature.name}", feature, partial(_hashed_pieces, split, _FIELD_NGRAMS, np.uint16))


def frequency_table_name(feature: str) -> str:
    return f"documents:{feature}"


def document_frequencies(terms: np.ndarray) -> CountTable:
    """In how many of the documents [documents, length] each term is."""
    ordered = np.sort(terms, axis=1)
    distinct = ordered[(ordered != 0) & (np.diff(ordered, axis=1, prepend=0) != 0)]
    keys = np.append(distinct, [_DOCUMENTS, _TOTAL_LENGTH]).astype(np.int64)
    counts = np.append(np.ones(len(distinct)), [terms.any(axis=1).sum(), np.count_nonzero(terms)])
    return CountTable.summed(keys, counts[:, None])


class TextMatches:
    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        declared = features.declared
        self._searched = [declared[name] for name in statistics.searched_features if name in declared]
        self._queries = [declared[name] for name in statistics.query_features if name in declared and self._searched]
        used = [*self._queries, *self._searched] if self._queries else []
        self._terms = {feature.name: terms_view(feature, features.folding) for feature in used}
        self._ngrams = {feature.name: ngrams_view(feature, features.folding) for feature in used}
        self._vectors = {query.name: _vector_pairs(query, self._searched, declared) for query in self._queries}
        self.views = [*self._terms.values(), *self._ngrams.values()]
        self.fields: list[DerivedField] = []
        self.scores: list[DerivedField] = []  # the fields that differ between a page's items
        for query in self._queries:
            sizes = {feature.name: len(_FIELD_INPUTS) for feature in self._searched} | {"@item": len(_ITEM_INPUTS)}
            sizes |= {view.name: 1 for _, view in self._vectors[query.name]}
            scores = [DerivedField("@matches", f"{query.name} ~ {name}", size) for name, size in sizes.items()]
            self.scores += scores
            self.fields += [*scores, DerivedField("@matches", f"{query.name} ~", len(_QUERY_INPUTS))]

    def compute(self, context: Context) -> list[np.ndarray]:
        rows = context.rows
        columns = []
        for feature in self._queries:
            query = self._query(feature, context)
            scores = []
            found_anywhere = np.zeros(query.idf.shape, bool)
            for searched in self._searched:
                table = context.counts[frequency_table_name(searched.name)]
                found, term_scores = query.match_terms(rows[self._terms[searched.name]], table)
                found_anywhere |= found
                scores += term_scores + query.match_ngrams(rows[self._ngrams[searched.name]])
            scores += query.match_item(found_anywhere, rows.lengths)
            context.query_coverage = scores[-1]
            for view, other in self._vectors[feature.name]:
                vectors = rows[other][:, :-1]
                scores.append(np.einsum("ij,ij->i", rows[view][:, :-1], vectors) / vectors.shape[1])
            context.text_scores += scores
            columns += [*scores, np.log(query.length), query.idf.sum(axis=1) / query.length]
        return columns

    def _query(self, feature: FeatureKind, context: Context) -> "_Query":
        terms, of_row = distinct_runs(context.rows[self._terms[feature.name]][:, :_QUERY_TERMS])
        tables = [context.counts[frequency_table_name(searched.name)] for searched in self._searched]
        by_field = [_idf(table, terms) for table in tables if len(table.keys)]
        idf = np.min(by_field or [terms != 0], axis=0)  # a word that is common in any field says little
        ngrams, ngrams_of_row = distinct_runs(context.rows[self._ngrams[feature.name]])
        length = np.maximum(np.count_nonzero(terms, axis=1), 1)
        used = np.unique(np.append(0, ngrams))
        index = np.zeros(2**16, np.int32)
        index[used] = np.arange(len(used))
        has_ngram = np.zeros((len(ngrams), len(used)), bool)
        has_ngram[np.arange(len(ngrams))[:, None], index[ngrams]] = ngrams != 0
        offsets = ngrams_of_row[:, None] * len(used)
        counts = np.maximum(has_ngram.sum(axis=1), 1)[ngrams_of_row]
        return _Query(terms, of_row, idf[of_row], length[of_row], index, has_ngram, offsets, counts)


class TextGaps:
    """How far each text score lies below the best on its page."""

    def __init__(self, matches: TextMatches) -> None:
        self.fields = [DerivedField("@relative", field.name, field.size) for field in matches.scores]
        self.views: list[View] = []

    def compute(self, context: Context) -> list[np.ndarray]:
        scores = np.column_stack(context.text_scores)
        lengths = context.rows.lengths
        return [scores - np.maximum.reduceat(scores, page_starts(lengths)).repeat(lengths, axis=0)]


@dataclass
class _Query:
    terms: np.ndarray  # [distinct, terms]
    of_row: np.ndarray
    idf: np.ndarray  # [rows, terms]; 0 for padding
    length: np.ndarray  # [rows]
    ngram_index: np.ndarray  # from a 16-bit hash to its column of `has_ngram`; 0 if no query has it
    has_ngram: np.ndarray  # [distinct, n-grams of all the queries]
    ngram_offsets: np.ndarray  # [rows, 1]: where the row's query starts in `has_ngram`
    ngram_count: np.ndarray  # [rows]

    def match_terms(self, field: np.ndarray, table: CountTable) -> tuple[np.ndarray, list[np.ndarray]]:
        """Which query terms [rows, terms] the field holds, and the first five of `_FIELD_INPUTS`."""
        padded = np.where(self.terms == 0, -1, self.terms)[self.of_row]
        equal = padded[:, :, None] == field[:, None, :]
        frequency = equal.sum(axis=2, dtype=np.float32)
        found = frequency > 0
        field_length = np.count_nonzero(field, axis=1)
        documents, total_length = np.maximum(table[np.array([_DOCUMENTS, _TOTAL_LENGTH])][:, 0], 1)
        saturation = _K1 * (1 - _B + _B * field_length * documents / total_length)[:, None]
        bm25 = (_idf(table, self.terms)[self.of_row] * frequency * (_K1 + 1) / (frequency + saturation)).sum(axis=1)
        field_covered = equal.any(axis=1).sum(axis=1) / np.maximum(field_length, 1)
        phrases = (equal[:, :-1, :-1] & equal[:, 1:, 1:]).any(axis=2).sum(axis=1) / np.maximum(self.length - 1, 1)
        return found, [np.log1p(bm25), *self._coverage(found), np.sqrt(field_covered), phrases]

    def match_ngrams(self, field: np.ndarray) -> list[np.ndarray]:
        """The last two of `_FIELD_INPUTS`."""
        shared = self.has_ngram.ravel().take(self.ngram_index.take(field) + self.ngram_offsets).sum(axis=1)
        field_count = np.maximum(np.count_nonzero(field, axis=1), 1)
        return [shared / np.sqrt(self.ngram_count * field_count), shared / self.ngram_count]

    def match_item(self, found: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        """`_ITEM_INPUTS`, from the query terms that any field holds."""
        candidates = np.add.reduceat(found, page_starts(lengths), dtype=np.float32).repeat(lengths, axis=0)
        telling = self.idf * (candidates > 0) * (1 - (candidates - 1) / lengths.repeat(lengths)[:, None])
        rarest_lacking = (self.idf * ~found * (candidates > 0)).max(axis=1)
        return [*self._coverage(found), -rarest_lacking, (telling * found).sum(axis=1) / (telling.sum(axis=1) + 1e-6)]

    def _coverage(self, found: np.ndarray) -> list[np.ndarray]:
        return [(self.idf * found).sum(axis=1) / (self.idf.sum(axis=1) + 1e-6), found.sum(axis=1) / self.length]


def _idf(table: CountTable, terms: np.ndarray) -> np.ndarray:
    documents = max(table[np.array([_DOCUMENTS])][0, 0], 1)
    frequency = table[terms][..., 0]
    return np.log1p((documents - frequency + 0.5) / (frequency + 0.5)) * (terms != 0)


def _vector_pairs(
    query: FeatureKind, searched: list[FeatureKind], declared: dict[str, FeatureKind]
) -> list[tuple[View, View]]:
    """Cosines mean something only between texts that one model embedded."""
    alike = [feature for feature in searched if feature.spec.model and feature.spec.model == query.spec.model]
    return [(View.of(declared[query.name + VECTOR_SUFFIX]), View.of(declared[f.name + VECTOR_SUFFIX])) for f in alike]


def _hashed_pieces(split: Callable[[str], Sequence[str]], longest: int, dtype: Any, values: Values) -> np.ndarray:
    """[rows, length] of hashes, which are never 0. A row's tags count as one text."""
    if not isinstance(values, Ids):  # a year
        values = Ids.of_strings([f"{year:.0f}" if abs(year) < 1e4 else None for year in values.tolist()])
    distinct, of_row = distinct_runs(values.codes)
    texts = map(" ".join, Ids(values.values, distinct, values.given).lists())
    pieces = [list(map(crc32, map(str.encode, split(text)[:longest]))) for text in texts]
    table = np.full((len(pieces), max(1, *map(len, pieces))), -1)
    for at, row in enumerate(pieces):
        table[at, : len(row)] = row
    return np.where(table < 0, 0, table % np.iinfo(dtype).max + 1).astype(dtype)[of_row]


def catalogue_frequencies(family: TextMatches, coded: Callable[[View], np.ndarray], listed: list[str]) -> CountTables:
    """For the searched features that the catalogue holds. The others are counted in the log."""
    views = [view for view in family.views if view.name.startswith("terms:") and view.parser.column.name in listed]
    return {frequency_table_name(view.parser.column.name): document_frequencies(coded(view)) for view in views}
