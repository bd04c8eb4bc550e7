"""The prompt format that a run saves: its encoder's, with what its flags and its rows add."""

from dataclasses import replace

from sftlib.data.corpus.prepare import PreparedData
from sftlib.data.corpus.reply_style import copies_or_labels
from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.encoding.preamble import NO_PREAMBLE, in_common
from sftlib.settings.data import DataSettings


def training_format(settings: DataSettings, encoder: Encoder, prepared: PreparedData) -> PromptFormat:
    prompted = [source.reading.preamble for source in prepared.pool.sources if source.reading.preamble]
    shared = in_common(prompted) or NO_PREAMBLE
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
        ignore_field=settings.ignore_field,
        max_length=settings.max_length,
        longest=prepared.train.longest,
        windows=encoder.has_windows,
    )
