"""Other layouts to a log and a catalogue, ready for `init`. Each layout's module yields `Record`s."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator

from slaterank.errors import ConfigError, DataError, nearest
from slaterank.io.atomic import check_writable, locked_folder
from slaterank.io.discovery import find_files, names_within
from slaterank.io.reading import reading
from slaterank.io.storage import Place
from slaterank.logs.convert import metarank, nested, svmlight, ubi
from slaterank.logs.convert.tables import ITEMS_FILE, Collector, Record
from slaterank.logs.join import LOG_FILE

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Place], Iterator[Record]]] = {
    "svmlight": svmlight.read,
    "nested": nested.read,
    "metarank": metarank.read,
    "ubi": ubi.read,
}


def convert_log(source: str | Place, layout: str, out: Place) -> dict[str, int]:
    if layout not in READERS:
        raise ConfigError(f"--format {layout} is not known. {nearest(layout, READERS)}")
    found = find_files(source, any_text=layout == "svmlight")
    found = [file for file in found if file.place.suffix not in svmlight.SIDE_FILES] or found
    files = [file.place for file in found]
    if {(out / name).resolve() for name in (LOG_FILE, ITEMS_FILE)} & {file.resolve() for file in files}:
        raise ConfigError(f"{out} holds the input, which would be lost. Write to another place.")
    check_writable(out, is_folder=True)
    with locked_folder(out):
        collector = Collector(absent_is_zero=layout == "svmlight")
        numbers_own_pages = layout == "svmlight" and len(files) > 1  # each file from 1
        for file, name in zip(files, names_within(found), strict=True):
            with reading(str(file)):
                collector.add_file(name, READERS[layout](file), numbers_own_pages)
        if collector.is_empty:
            raise DataError(f"{source} holds no shown items in the {layout} layout. Check --format.")
        with reading(str(source)):
            counts = Counter(collector.write(out))
    log.info("; ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items() if count) + ".")
    for warning in collector.warnings(counts):
        log.warning(warning)
    return dict(counts)
