"""What a log must not hold, or training would silently learn something wrong; and what is worth a line."""

import logging
from itertools import islice

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.features.catalogue import Catalogue
from slaterank.io.cast import id_column, number_column, raw_column
from slaterank.io.columns import Column
from slaterank.io.formats.raw import find_name
from slaterank.io.reading import Source, describe, whole_files
from slaterank.io.typed import TypedReader
from slaterank.logs import roles
from slaterank.logs.currencies import currency_column, currency_warning
from slaterank.preparation.parse import Parsed
from slaterank.preparation.regroup import FINGERPRINT, Regrouped, read_index
from slaterank.preparation.workspace import Workspace

log = logging.getLogger(__name__)

_SAMPLED_FILES = 20
_SAMPLED_BATCHES = 4  # of each
_REUSED_SHARE = 0.05  # of the page ids. Fewer may be pages that were left open overnight


def check_page_times(shards: list[Regrouped], config: Config, origin: str) -> None:
    if long_pages := sum(shard.long_pages for shard in shards):
        finding = f"{origin}, column '{config.columns.page}': {long_pages:,} page ids have rows a day or more apart"
        if long_pages > max(1, _REUSED_SHARE * sum(shard.pages for shard in shards)):
            raise DataError(
                f"{finding}, so they seem to start again each day. Make them unique, such as by adding the date."
                " If rows of one id do belong together, leave out columns.time."
            )
        log.warning(f"{finding}. Rows with one id are read as one page.")
    if misdated := sum(shard.misdated_pages for shard in shards):
        log.warning(
            f"{origin}: {misdated:,} pages are dated far from all the others in '{config.columns.time}'."
            " They count for the nearest usual day. Check the clock that wrote them."
        )


def report_absent_features(parts: list[Parsed], columns: list[Column]) -> None:
    for name in dict.fromkeys(column.name for column in columns if not column.optional):
        if lacking := sorted({part.origin for part in parts if part.names and not find_name(name, part.names)}):
            log.warning(f"'{name}' counts as missing in the {len(lacking):,} files that lack it, such as {lacking[0]}.")


def warn_of_absent_columns(config: Config, names: list[str], catalogue: Catalogue | None, origin: str) -> None:
    for column in dict.fromkeys(rule.column for rule in config.rank.rules):
        if not find_name(column, names) and not (catalogue and catalogue.key_of(column)):
            log.warning(f"The rules' column '{column}' is not in the log or the catalogue. Candidates must bring it.")
    for role in ("shuffled", "upstream_rank", "revenue"):
        if (name := getattr(config.columns, role)) and not find_name(name, names):
            lack = f"{origin} has no column '{name}', which columns.{role} names."
            if name == roles.SHUFFLED:
                log.info(f"{lack} That is fine before a launch, since the server's log will have it.")
            else:
                log.warning(lack)


def refuse_unnamed_shuffling(config: Config, source: Source, names: list[str]) -> None:
    """Shuffled rows would count as the live ranker's order."""
    name = find_name(roles.SHUFFLED, names)
    if name and not config.columns.shuffled and name not in config.features:
        (flags,) = _sample(config, source, [raw_column(name, optional=True)])
        if flags.cast(pl.String).str.to_lowercase().is_in(["true", "1", "1.0", "yes", "t"]).any():
            raise DataError(
                f"{describe(source)} has rows that are marked in '{name}', and the config does not name that column. If"
                f" they were shown in a random order, set columns.shuffled: {name}. Otherwise rename the column."
            )


def refuse_several_currencies(config: Config, source: Source, names: list[str]) -> None:
    price = config.columns.price
    name = currency_column(names)
    if source is not None and price and name and find_name(price, names):
        columns = [id_column(name, optional=True), number_column(price, optional=True)]
        currencies, prices = _sample(config, source, columns)
        if finding := currency_warning(name, currencies, price, prices):
            raise DataError(f"{describe(source)}: {finding} If they are converted already, rename '{name}'.")


def shared_pages(
    workspace: Workspace, train: list[Regrouped], valid: list[Regrouped], origin: str
) -> dict[str, list[int]]:
    """Per validation shard, the fingerprints of its pages that are in the training log too, and so cannot judge it."""
    of_valid = {shard.key: read_index(workspace, shard.key)[FINGERPRINT].to_numpy() for shard in valid}
    shared: dict[str, list[int]] = {key: [] for key in of_valid}
    for shard in train if valid else ():
        trained = read_index(workspace, shard.key)[FINGERPRINT].to_numpy()
        for key, valid_hashes in of_valid.items():
            shared[key] += valid_hashes[np.isin(valid_hashes, trained)].tolist()
    if count := sum(map(len, shared.values())):
        log.warning(f"{origin}: {count:,} validation pages are also in training, and are left out of the validation.")
    return shared


def _sample(config: Config, source: Source, columns: list[Column]) -> list[pl.Series]:
    """The first rows of some files, from the first to the last."""
    reader = TypedReader(source, [raw_column(config.columns.item), *columns], config.data.csv)
    splits = whole_files(source)
    chosen = splits[:: -(1 + len(splits) // _SAMPLED_FILES)]
    frames = [frame for split in chosen for frame in islice(reader.read(split), _SAMPLED_BATCHES)]
    sample = pl.concat([frame[[column.key for column in columns]] for frame in frames], how="vertical_relaxed")
    return sample.get_columns()
