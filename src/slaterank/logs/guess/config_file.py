"""Writing what `init` has guessed as a config, with comments."""

import json
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from slaterank.config import Columns, Config
from slaterank.config.events import events_for
from slaterank.io.atomic import replacing
from slaterank.io.output import output
from slaterank.io.storage import Place
from slaterank.logs.guess.draft import Draft
from slaterank.logs.guess.sample import Guess, sampled_cells

_WIDTHS = ((20_000, 32), (3_000_000, 64), (30_000_000, 128))  # below so many rows, this width; above, 256
_SHORT_LIST = 16
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")


def write_draft(draft: Draft, out: Path) -> None:
    """A different config that is already there is kept under another name."""
    output(out, *map(str, draft.files.values()))
    text = to_yaml(draft, out.parent).encode()
    with replacing(out) as partial:
        partial.write_bytes(text)
        if out.is_file() and out.read_bytes() != text:
            backups = (out.with_name(f"{out.name}.{at}.bak") for at in count(1))
            backup = out.rename(next(path for path in backups if not path.exists()))
            draft.warnings.append(f"The earlier config is now {backup}.")


def to_yaml(draft: Draft, folder: Path) -> str:
    sections = [_data(draft, folder), _columns(draft), _labels(draft), _network(draft), _events(draft), _gate(draft)]
    lines = ["# Written by `slaterank init`. It trains as it is; do check the roles and the groups."]
    lines += [line for section in sections for line in section]
    lines += [f"# Left out {name!r}: {' '.join(reason.split())}." for name, reason in draft.left_out.items()]
    return "\n".join(lines) + "\n"


def _data(draft: Draft, folder: Path) -> Iterator[str]:
    if draft.files or draft.unshown_rows:
        yield "data:"
    for key, place in draft.files.items():
        yield f"  {key}: {_quoted(_relative(place, folder))}"
    if draft.unshown_rows:
        yield "  skip_unshown: true  # rows without a position were retrieved, but not shown"
    if "valid" not in draft.sources:
        yield "  # Without `valid`, a tenth of the pages is held out."


def _columns(draft: Draft) -> Iterator[str]:
    yield "columns:"
    for role, name in draft.roles.items():
        yield f"  {role}: {_quoted(name)}"
    if "position" not in draft.roles:
        yield "  # Without `position`, the row order counts as the order of the page."
    for advice in filter(None, (draft.upstream_advice, draft.revenue_advice)):
        yield f"  # {' '.join(advice.split())}"


def _labels(draft: Draft) -> Iterator[str]:
    yield f"labels: [{', '.join(map(_quoted, draft.labels))}]  # a funnel: each implies those before it"
    if draft.gains:
        yield "gains:  # a grade gains as the highest one listed at or below it, and else 0"
    for label, gains in draft.gains.items():
        listed = ", ".join(f"{_plain(grade)}: {_plain(gain)}" for grade, gain in gains.items())
        yield f"  {_quoted(label)}: {{{listed}}}"


def _network(draft: Draft) -> Iterator[str]:
    yield "groups:  # one token each. Kinds: number, category, tags, history, vector, text"
    for group, members in draft.groups.items():
        yield f"  {_quoted(group)}:"
        yield from (f"    {_quoted(guess.name)}: {_spec(guess)}" for guess in members)
    width = next((width for rows, width in _WIDTHS if draft.rows < rows), 256)
    yield "model:"
    yield f"  width: {width}  # for about {draft.rows:,} rows"


def _events(draft: Draft) -> Iterator[str]:
    histories = [guess.name for members in draft.groups.values() for guess in members if guess.kind == "history"]
    if "time" not in draft.roles:
        return
    yield "events:  # for `join`, `push`, `serve` and `daily`: how late each may come, and what it fills"
    for label, event in events_for(draft.labels, histories).items():
        keys = event.model_dump(exclude_none=True, exclude=set() if "price" in draft.roles else {"amount"})
        yield f"  {_quoted(label)}: {{{', '.join(f'{key}: {_quoted(value)}' for key, value in keys.items())}}}"


def _gate(draft: Draft) -> Iterator[str]:
    columns = Columns(**draft.roles)
    yield "gate:  # for `daily` and `evaluate --fail-if-worse`. A tolerance is the loss that is allowed"
    for check in Config.model_construct(columns=columns, labels=draft.labels, groups={}).checks:
        yield f"  - {{label: {_quoted(check.label)}, metric: {check.metric}, tolerance: {check.tolerance}}}"


def _spec(guess: Guess) -> str:
    """Short lists get a `max_length` with room to spare, since padding costs time."""
    lengths = list(map(len, guess.lists))
    if guess.kind == "text":
        lengths = [len(text.split()) if text.isascii() else len(text) for text in sampled_cells(guess.values)]
        lengths = [int(np.quantile(lengths, 0.99))]
    if guess.kind in ("tags", "text") and (longest := max(lengths, default=0)) <= _SHORT_LIST:
        return f"{{kind: {guess.kind}, max_length: {max(4, 2 * longest)}}}"
    return str(guess.kind)


def _plain(number: float) -> str:
    return repr(number).removesuffix(".0")


def _relative(place: Place, folder: Path) -> str:
    is_relative = isinstance(place, Path) and not place.is_absolute()
    return os.path.relpath(str(place), folder.resolve()) if is_relative else str(place)


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./-]*", text) and text.lower() not in _YAML_WORDS
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())
