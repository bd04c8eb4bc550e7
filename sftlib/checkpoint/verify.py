"""Check saved weights by loading them: that they are whole, are the trained ones, and what rounding has lost."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from sftlib.checkpoint import layout, shards
from sftlib.checkpoint.conversion import Conversion
from sftlib.checkpoint.locate import find_model
from sftlib.checkpoint.portable import PROBES
from sftlib.checkpoint.restore import read_loop_state
from sftlib.checkpoint.store import Damaged, Draft, Manifest, read_verified
from sftlib.checkpoint.writer import as_published
from sftlib.console import counted, note, say
from sftlib.data.corpus.dataset import TokenizedDataset
from sftlib.data.encoding import load_tokenizer
from sftlib.distributed.checksums import differences, tensor_checksums
from sftlib.distributed.parallel_layout import ParallelLayout, local, whole
from sftlib.distributed.ranks import Ranks
from sftlib.errors import SftlibError, first_line
from sftlib.model.adapter_files import is_adapter
from sftlib.model.assembly import for_inference
from sftlib.model.loading import load_like, quietly, require_exact_keys
from sftlib.model.patches import hub_kernels
from sftlib.model.quantization import rounded
from sftlib.model.source import explaining_failures
from sftlib.model.wrapper import ModelWrapper
from sftlib.settings.model import ModelSettings

Sample = list[tuple[list[int], list[int]]]  # each sequence's ids, and the places of its targets

EXAMPLES = 16
LONGEST = 512  # tokens of one sequence, from its end
MOST_WORK = 3e11  # weights times tokens, after which no further sequence is run; a few seconds on a CPU
ALLOWED_SHARE, ALLOWED_NATS = 0.02, 0.01  # the loss may rise by the larger of these, beyond chance


def verify(folder: Path, settings: ModelSettings) -> Manifest:
    """Give the folder's manifest, once its files match it, the model loads, and a checkpoint's tensors match theirs.

    `settings` say only how to load: whether to trust the model's code, and where an adapter's base is.
    """
    manifest, source = read_verified(folder), layout.model_folder(folder)
    if is_adapter(source):
        found, cpu = find_model(replace(settings, model=str(source))), ParallelLayout(torch.device("cpu"))
        weights = for_inference(found, len(found.tokenizer()), cpu, "bf16", None, Ranks()).weights()
    else:
        weights = load_plain(source, settings.trust_remote_code).state_dict()
    if manifest.kind == "export":
        return manifest
    read_loop_state(folder)
    loaded = {
        # A state dict also has the second name of a tied weight, which is not saved.
        "weights": {name: tensor for name, tensor in weights.items() if name in manifest.tensors["weights"]},
        "optimizer": dict(shards.read_tensors(folder / layout.OPTIMIZER)),
    }
    for part, tensors in loaded.items():
        if wrong := differences(tensor_checksums(tensors, Ranks()), manifest.tensors[part]):
            raise Damaged(f"{folder} does not load as it was saved: {wrong[0]}")
    return manifest


def load_plain(folder: Path, trust_remote_code: bool, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
    """Load the tokenizer and the model as any user of transformers would. The weights stay memory-mapped."""
    load_tokenizer(str(folder), trust_remote_code=trust_remote_code, offline=True)
    with quietly(), explaining_failures(ModelSettings(str(folder))), hub_kernels(allowed=trust_remote_code):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    model, report = loaded
    require_exact_keys(folder, report)
    return model


def require_same_weights(live: ModelWrapper, draft: Draft, conversion: Conversion, is_stock: bool) -> None:
    if live.adapter:
        trained, saved = live.adapter.as_saved(live.weights()), dict(shards.read_tensors(draft.folder))
    elif is_stock:
        trained = live.weights()
        saved = load_like(live, draft.folder, conversion.dtype or torch.float32, own_config=True).weights()
    else:
        trained = as_published(live.model, {name: whole(tensor) for name, tensor in live.weights().items()})
        saved = dict(shards.read_tensors(draft.folder))

    def compare() -> None:
        for name, tensor in trained.items():
            if not _is_rounding_of(local(saved[name]), local(tensor), conversion):
                raise SftlibError(f"the exported {name} differs from the trained one; the last checkpoint is whole")

    # `rounded` works in place, so meanwhile `trained` holds the fake-quantized values too.
    with rounded(live.model, conversion.grid) if conversion.grid and conversion.rounded else nullcontext():
        draft.ranks.run_on_all(compare)


def _is_rounding_of(loaded: Tensor, trained: Tensor, conversion: Conversion) -> bool:
    """transformers loads some tensors in fp32 whatever the file has, so either cast may be the one that was made."""
    if any(torch.equal(loaded, trained.to(cast).to(loaded)) for cast in (loaded.dtype, conversion.dtype)):
        return True
    if conversion.dtype is None or not (conversion.rounds or conversion.own_dtypes):
        return False
    # Stochastic rounding gives one of a value's two neighbours, which is under one step away.
    dtypes = [conversion.dtype, *(getattr(torch, name) for name in conversion.own_dtypes.values())]
    step = max(map(torch.finfo, dtypes), key=lambda limits: limits.eps)
    return torch.allclose(loaded.float(), trained.to(loaded.device).float(), step.eps, step.eps * step.smallest_normal)


def sample_of(dataset: TokenizedDataset) -> Sample:
    """Take the examples on which an export's rounding is measured."""
    sample = []
    for index in dataset.spread(EXAMPLES):
        ids, mask = dataset.sequences(index)[0]
        end = np.flatnonzero(mask)[-1] + 1
        start = max(0, end - LONGEST)
        sample.append((ids[start:end].tolist(), (np.flatnonzero(mask[start + 1 : end]) + 1).tolist()))
    return sample


def saved_sample(source: Path) -> Sample:
    """Read the sample of the run that `source` lies in. It is empty if there is none."""
    run = layout.run_of(source)
    try:
        return json.loads((run / layout.SAMPLE).read_bytes()) if run else []
    except (OSError, ValueError):
        return []


def loses_too_much(trained: Path, exported: Path, sample: Sample, trust_remote_code: bool) -> bool:
    """Run both model folders in fp32 on the CPU, and say what their losses are, or why they are not known."""
    weights = sum(path.stat().st_size for path in layout.weight_files(exported)) // 2
    if 5 * weights > psutil.virtual_memory().available:
        say("What the rounding has lost is not measured, as the host's memory does not hold the model in fp32.")
        return False
    what = "the run's own rows" if sample else "test texts"
    if not sample:
        tokenizer = load_tokenizer(str(exported), trust_remote_code=trust_remote_code, offline=True)
        sample = [(ids, list(range(1, len(ids)))) for ids in tokenizer(list(PROBES))["input_ids"]]
    try:
        before = _losses(load_plain(trained, trust_remote_code, torch.float32), sample, MOST_WORK / weights)
        after = _losses(load_plain(exported, trust_remote_code, torch.float32), sample, MOST_WORK / weights)
    except Exception as error:  # a model's own code may need a GPU, and that must not cost the export
        say(f"What the rounding has lost is not measured, as the model does not run on the CPU ({first_line(error)}).")
        return False
    note(
        f"Rounded to 16 bits, the model has a loss of {after.mean():.4f}, against {before.mean():.4f} as trained, "
        f"on {counted(len(before), 'token')} of {what}."
    )
    chance = 3 * (after - before).std(correction=0) / len(before) ** 0.5  # three standard errors
    allowed = max(ALLOWED_SHARE * before.mean().item(), ALLOWED_NATS) + chance
    return not after.mean() - before.mean() <= allowed  # so that a loss which is no number is too much


@torch.no_grad()
def _losses(model: PreTrainedModel, sample: Sample, tokens_left: float) -> Tensor:
    """Give the loss of each target."""
    losses = []
    for ids, places in sample:
        tokens, targets = torch.tensor(ids), torch.tensor(places)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, targets - 1]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), tokens[targets], reduction="none"))
        tokens_left -= len(ids)
        if tokens_left <= 0:
            break
    return torch.cat(losses)
