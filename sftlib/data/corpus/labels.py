"""The closed set of replies that some data has: named by the user, or found where a few short replies repeat."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from sftlib.console import counted, shortened
from sftlib.data.corpus.dataset import Pool
from sftlib.data.readers.files import read_passage
from sftlib.errors import InputError

Labels = tuple[str, ...]

MOST_FOUND = 1000
FEWEST_ROWS = 3  # for each label, on average
# The share of rows whose reply no other row has is also the chance that a new row's reply is none of the labels.
MOST_UNIQUE = 0.05


def named_labels(setting: str | Labels) -> Labels | None:
    """Return those of a list, or of a file with one to a line or a JSON list. For `auto` and `none` it is None."""
    if setting in ("auto", "none"):
        return None
    listed: list[object] = list(setting)
    if isinstance(setting, str):
        path = Path(setting).expanduser()
        if not path.is_file():
            raise InputError(f"--labels {setting} is no file; give auto, none, or a file with a label on each line")
        text = read_passage(path)
        listed = list(text.splitlines())
        with suppress(ValueError):
            listed = list(json.loads(text)) if text.lstrip().startswith("[") else listed
    labels = tuple(dict.fromkeys(filter(None, (str(label).strip() for label in listed))))
    if len(labels) < 2:
        raise InputError(f"--labels names {counted(len(labels), 'label')}; give at least two, each on its own line")
    return labels


def found_labels(pool: Pool) -> Labels:
    """Return them in alphabetical order, or none. A row that is there several times counts once."""
    keys = pool.column("reply_key")
    if pool.has_old_rules or not keys.all() or pool.encoder.has_windows:
        return ()
    rows = pool.everything[pool.fits]
    rows = rows[np.unique(pool.column("digest")[rows], return_index=True)[1]]
    _, firsts, counts = np.unique(keys[rows], return_index=True, return_counts=True)
    is_few = 1 < len(counts) <= min(MOST_FOUND, len(rows) / FEWEST_ROWS)
    if not is_few or (counts == 1).sum() > MOST_UNIQUE * len(rows):
        return ()
    return tuple(sorted({_reply(pool, index) for index in rows[firsts]} - {""}))


def training_labels(setting: str | Labels, pool: Pool) -> Labels:
    """Return the labels to save with a model. Named ones must cover the replies that it trains on."""
    labels = named_labels(setting)
    if labels is None:
        return found_labels(pool) if setting == "auto" else ()
    rows = pool.everything[pool.fits]
    keys = pool.column("reply_key")[rows]
    # One row stands for all that have its reply, unless that is too long to have a key.
    for index in sorted({*rows[np.unique(keys, return_index=True)[1]], *rows[keys == 0]}):
        if (reply := _reply(pool, index)) not in labels:
            cause = f"{pool.place(index)}: the reply {shortened(reply, 80)!r} is none of the --labels"
            raise InputError(f"{cause}; add it there, or correct the row")
    return labels


def _reply(pool: Pool, index: int) -> str:
    source, within = pool.locate(index)
    if reply := source.table.texts(within).short_reply:
        return pool.encoder.as_reference(reply)
    ids, mask = source.table.sequences(within)[-1]
    return pool.encoder.reply_text(ids[mask])
