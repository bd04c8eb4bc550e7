"""The prompt format that a run saves: its encoder's, with what its flags and its rows add."""

import itertools
import json
from dataclasses import asdict, replace
from pathlib import Path

from sftlib.data.corpus.cache import cached
from sftlib.data.corpus.encoded import EncodedSource
from sftlib.data.corpus.prepare import PreparedData
from sftlib.data.corpus.reply_style import copies_or_labels
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.encoding.preamble import Preamble, in_common
from sftlib.data.example import Example
from sftlib.settings.data import DataSettings

ROWS_COMPARED = 500  # at the top of each source


def training_format(settings: DataSettings, encoder: Encoder, prepared: PreparedData) -> PromptFormat:
    prompted = [source for source in prepared.pool.sources if source.has_prompts]
    shared = in_common(map(_shared_in, prompted))
    variables = shared.variables if encoder.prompt_format.style == "chat" else {}
    # A function cannot be saved.
    format_name = settings.format if isinstance(settings.format, str) else "auto"
    return replace(
        encoder.prompt_format.with_preamble(shared),
        chat_template_kwargs=encoder.prompt_format.chat_template_kwargs | variables,
        kind=prepared.kinds[0],
        greedy=bool(prompted) and copies_or_labels(prepared.train),
        format=format_name,
        prompt_column=settings.prompt_column,
        response_column=settings.response_column,
        max_length=settings.max_length,
        windows=encoder.has_windows,
    )


def _shared_in(encoded: EncodedSource) -> Preamble:
    """The system prompt, the tools and the template's variables that a source's first rows share.

    It is cached, as even the first rows can take a whole pass to reach, such as those of a slice.
    """

    def write(folder: Path) -> None:
        items = itertools.islice(encoded.reader.read(), ROWS_COMPARED)
        shared = in_common(Preamble.of(item.example) for item in items if isinstance(item.example, Example))
        encoded.check_unchanged()
        (folder / "preamble.json").write_text(json.dumps(asdict(shared)))

    entry = cached(encoded.inputs | {"preamble": ROWS_COMPARED}, write)
    saved = json.loads((entry.folder / "preamble.json").read_text())
    return Preamble(**saved | {"tools": tuple(saved["tools"])})
