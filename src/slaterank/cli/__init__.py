"""The `slaterank` command: parse, call the library, format."""

import logging
import os
import sys

from slaterank.cli.commands import app
from slaterank.errors import Interrupted, SlaterankError, printable


class _Plain(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def main() -> None:
    for library in ("ORT", "HF_HUB"):
        os.environ.setdefault(f"{library}_DISABLE_TELEMETRY", "1")
    logger = logging.getLogger("slaterank")
    logger.handlers = [_Plain()]
    logger.propagate = False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)  # one voice under torchrun
    try:
        app(prog_name="slaterank")
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(130)
    except SlaterankError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"Error: {error.filename or 'A file (perhaps in TMPDIR)'}: {error.strerror or error}.", file=sys.stderr)
        sys.exit(2)
