"""The model card of an export, from the folder of the run that it comes from."""

from dataclasses import replace
from pathlib import Path

from sftlib.checkpoint import layout
from sftlib.checkpoint.manifest import MODEL_CARD, Manifest
from sftlib.checkpoint.metrics import read_metrics
from sftlib.data.encoding import Encoder, PromptFormat, load_tokenizer
from sftlib.evaluation.model_card import Usage, model_card
from sftlib.evaluation.report.description import Description
from sftlib.settings.data import DEFAULT_MAX_LENGTH, DataSettings


def export_extras(source: Path, weights: Path, output: Path, trust_remote_code: bool) -> dict[str, str]:
    """The card by its file's name, unless `weights` have their own or `source` lies in no run that could tell."""
    source, prompt_format = source.resolve(), PromptFormat.load(weights)
    if (weights / MODEL_CARD).exists() or prompt_format is None or not (source / layout.MANIFEST).exists():
        return {}
    step = Manifest.read(source).step or 0
    run = source.parent.parent if layout.is_checkpoint(source) else source.parent
    if source not in (layout.checkpoint_path(run, step), run / layout.FINAL) or not (run / layout.DESCRIPTION).exists():
        return {}
    description = Description.read(run)
    if not description.settings:
        return {}
    if step != (steps := description.chosen["steps"]):
        description = replace(description, chosen=description.chosen | {"steps": f"{step} of {steps}"})
    tokenizer = load_tokenizer(str(weights), trust_remote_code=trust_remote_code)
    encoder = Encoder(tokenizer, DataSettings(prompt_style="plain"), DEFAULT_MAX_LENGTH)
    usage = Usage.of(encoder, prompt_format, folder=str(output), is_adapter=False, trust_remote_code=trust_remote_code)
    return {MODEL_CARD: model_card(description, [row for row in read_metrics(run) if row["step"] <= step], usage)}
