"""The one way out for weights: a plain Hugging Face folder, made a file at a time and checked before it appears.

The conversion works on saved files and builds no model, so it holds one file's tensors at a time on each rank. A model
that is only in memory, such as a merged adapter, is first saved as a checkpoint with no optimizer.
"""

import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase

from sftlib.checkpoint import atomic, layout, portable, shards
from sftlib.checkpoint.conversion import Conversion, read_model_settings
from sftlib.checkpoint.locate import base_of, find_model, remember_base, require_whole_weights
from sftlib.checkpoint.portable import GENERATION_CONFIG, Json
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.store import Damaged, Draft, Manifest, read_verified
from sftlib.checkpoint.verify import Sample, load_plain, loses_too_much, require_same_weights
from sftlib.checkpoint.writer import CheckpointWriter, LiveState, Untrained
from sftlib.console import listed, note, say, warn
from sftlib.data.encoding import PromptFormat, load_tokenizer
from sftlib.data.encoding.prompt_format import FILE_NAME
from sftlib.distributed.ranks import Ranks
from sftlib.errors import InputError
from sftlib.model import adapter_files, base_files
from sftlib.model.adapter_files import is_adapter
from sftlib.model.assembly import for_merging
from sftlib.model.base_files import CODE, CONFIG, LICENCES, PROCESSOR, UNTRAINED_STEM, BaseFiles, write_files
from sftlib.model.blocks import has_other_layers
from sftlib.model.wrapper import ModelWrapper
from sftlib.paths import can_copy
from sftlib.settings.model import ModelSettings

STOCK_CONFIG = "stock_config.json"  # in place of config.json, for a model that it would not build
_SETTINGS = (GENERATION_CONFIG, FILE_NAME, adapter_files.CONFIG, adapter_files.BASE_NOTE)
_NAMES_A_PATH = re.compile(r"_?name_or_path|\w+_file")  # keys under which transformers notes where it read from
_NAMED = 8  # of the files that are left out


def export(
    source: Path,
    output: Path,
    model: ModelWrapper | ModelSettings,
    ranks: Ranks = Ranks(),
    make_room: Callable[[], None] = lambda: None,
    *,
    card: str | None,
    sample: Sample,
    dtype: torch.dtype | None = None,
    last_step: int | None = None,
) -> None:
    """Write the checkpoint or model folder `source` as `output`, with all ranks. An adapter stays an adapter.

    `model` is the live one with the same weights, to compare the result with, or else says how to load the result.
    That appears only after this check, and after rank 0 has called `make_room`. If 16 bits would lose training on the
    `sample`, it is in fp32, or a `dtype` that was asked for is refused. `last_step` is that of a run which has chosen
    the earlier `source` as its finished model.
    """
    live, settings = (model, model.source.settings) if isinstance(model, ModelWrapper) else (None, model)
    weights, trusts = layout.model_folder(source), settings.trust_remote_code
    inheritance = _Inheritance(source, settings, live.source.base_files if live else None)
    untrained, base_dtypes = ranks.run_on_rank0(inheritance.find_base)
    conversion = Conversion() if is_adapter(weights) else Conversion.of(source).to(dtype)
    conversion = replace(conversion, own_dtypes=conversion.own_dtypes or base_dtypes)  # which format 1 did not keep
    is_stock = not live or bool(live.adapter) or live.source.loaded is None or not has_other_layers(live.model)

    def write_files(folder: Path) -> Iterator[Path]:
        inheritance.write(folder, conversion, card if is_stock else None)
        if not is_stock:  # so that no program loads it without those layers, and takes that for the trained model
            (folder / CONFIG).rename(folder / STOCK_CONFIG)
        return folder.rglob("*")

    def write_weights(folder: Path) -> Iterator[Path]:
        for path in layout.weight_files(weights)[ranks.rank :: ranks.size]:
            converted = {untrained.prefix + name: conversion(name, value) for name, value in shards.read_tensors(path)}
            is_one_of_several = untrained.names and path.name == "model.safetensors"  # a name that hides the index
            name = "model-00001-of-00001.safetensors" if is_one_of_several else path.name
            yield shards.write_tensors(folder / name, converted)

    def checked_draft() -> Draft:
        draft = Draft(output, ranks)
        draft.write_on_rank0(write_files)
        draft.write(write_weights)
        draft.write_on_rank0(shards.write_index)
        if live:
            require_same_weights(live, draft, conversion, is_stock)
        else:
            load_plain(draft.folder, trusts)
        return draft

    try:
        draft = checked_draft()
        is_measured = conversion.rounds and not conversion.grid and is_stock
        if is_measured and ranks.run_on_rank0(lambda: loses_too_much(weights, draft.folder, sample, trusts)):
            if dtype:
                raise InputError("that dtype loses too much of the training, so nothing was exported; use --dtype fp32")
            say("That is too much to lose, so the weights are saved in fp32.")
            conversion = conversion.to(torch.float32)
            draft = checked_draft()
        ranks.run_on_rank0(atomic.writing(output)(make_room))
        draft.publish(_manifest(source, conversion, last_step))
    finally:
        if ranks.rank == 0:
            atomic.abandon(output)
    if not is_stock:
        say(
            f"The model has layers of your own, so {output} has its config as {STOCK_CONFIG}, and from_pretrained "
            "refuses it. Build the model as before, and load the weights there into it."
        )


def _manifest(source: Path, conversion: Conversion, last_step: int | None) -> Manifest:
    saved = Manifest.find(source) or Manifest(kind="export", step=None)
    facts = conversion.facts() | {"on_base_files": True, "starts": saved.run.get("starts", {})}
    if last_step not in (None, saved.step):
        facts["last_step"] = last_step
    return Manifest(kind="export", step=saved.step, run=facts)


class _Inheritance:
    """All that an export has beside its trained weights: the model's own files, and what only its base can give.

    Only files that are known to be the model's are published, and they hold no path of this machine. `settings` say how
    to load the `source`, and where its base is.
    """

    def __init__(self, source: Path, settings: ModelSettings, base: BaseFiles | None) -> None:
        self._source, self._weights, self._settings = source, layout.model_folder(source).resolve(), settings
        self._manifest = Manifest.find(source)
        self._base, self._is_old, self._untrained = base, False, Untrained()

    def find_base(self) -> tuple[Untrained, dict[str, str]]:
        """Find the base, if it is needed. Give the weights to take from it, and the dtypes of its unusual tensors."""
        source, settings = self._source, self._settings
        if adapter_files.is_adapter(self._weights):
            return Untrained(), {}
        if layout.is_checkpoint(source):
            recorded = read_model_settings(source)
        elif self._manifest and "on_base_files" not in self._manifest.run:
            recorded = (RunRecord.beside(source) or RunRecord()).settings
        else:
            return Untrained(), {}

        self._is_old = "base" not in recorded  # sftlib 0.1.0 left all files as transformers wrote them
        if self._is_old:
            self._base = self._base or self._open_base(recorded.get("model"), recorded.get("revision"))
            untrained = self._untrained_of_old()
        else:
            untrained = Untrained(**recorded["base"]["untrained"])
            if untrained.names and not settings.base_model:
                self._base = self._finished_model(untrained) or self._base
            if untrained.names or "own_dtypes" not in recorded:
                self._base = self._base or self._open_base(recorded["base"]["name"], recorded["base"]["revision"])
        if untrained.names:
            if not untrained.are_in(self._base):
                raise InputError(
                    f"the model needs its base's {untrained.describe()}, which no checkpoint holds, and no unquantized "
                    "base with that was found; run `sftlib export` with --base-model and such a copy of its base"
                )
            note(f"The base's {untrained.describe()}, which did not train, is carried over as it is.")
        if self._base and "auto_map" in self._base.json(CONFIG):
            _name_left_out(self._base.other_code)
        self._untrained = untrained
        return untrained, self._base.own_dtypes if self._base else {}

    def _open_base(self, name: str | None, revision: str | None) -> BaseFiles | None:
        settings = self._settings
        if settings.base_model:
            return find_model(replace(settings, model=settings.base_model, base_model=None)).base_files
        try:
            return find_model(replace(settings, model=name or "", revision=settings.revision or revision)).base_files
        except InputError:
            return None

    def _finished_model(self, untrained: Untrained) -> BaseFiles | None:
        """Give the run's final/ if it has the `untrained` weights. Unlike the base, it cannot have been replaced."""
        run = layout.run_of(self._source)
        if run is None or not any((run / layout.FINAL).glob(f"{UNTRAINED_STEM}-*")):
            return None
        try:
            read_verified(run / layout.FINAL)
        except Damaged:
            return None
        final = BaseFiles.read(replace(self._settings, model=str(run / layout.FINAL), revision=None))
        return final if untrained.are_in(final) else None

    def _untrained_of_old(self) -> Untrained:
        base, trusts = self._base, self._settings.trust_remote_code
        if base is None:
            warn("the base model was not found, so its licence is left out; name it with --base-model")
            return Untrained()
        config = AutoConfig.from_pretrained(self._weights, trust_remote_code=trusts)
        if config.get_text_config().model_type != base.config.get_text_config().model_type:
            raise InputError(f"{base.settings.model} is not the base of {self._weights}; name that with --base-model")
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trusts)
        return Untrained.find(model, base, saved={name for name, _ in shards.read_tensors(self._weights)})

    def write(self, folder: Path, conversion: Conversion, card: str | None) -> None:
        """Fill `folder` with all but the trained weights. Without a new `card`, the source's own comes along."""
        self._copy_files(folder, keeps_card=card is None)
        if card is not None:
            (folder / layout.MODEL_CARD).write_text(card, encoding="utf-8")
        if adapter_files.is_adapter(folder):
            self._hide_local_base(folder)
        else:
            config = self._with_base_files(folder, _read(folder / CONFIG))
            if conversion.rounded:
                config = portable.with_old_rope_keys(config)  # MLC reads no others
            if conversion.dtype:
                config = portable.with_dtype(config, str(conversion.dtype).removeprefix("torch."))
            _rewrite(folder / CONFIG, config)
            self._copy_untrained(folder, config, conversion)
        for path in (folder / name for name in (CONFIG, portable.SETTINGS, *PROCESSOR)):
            if path.exists():
                _rewrite(path, json.loads(path.read_bytes(), object_hook=_without_paths))
        prompt_format = PromptFormat.load(folder)
        if prompt_format:
            portable.serve_as_trained(folder, self._tokenizer(), prompt_format)
        if prompt_format and prompt_format.greedy and (folder / GENERATION_CONFIG).exists():
            _rewrite(folder / GENERATION_CONFIG, portable.greedy(_read(folder / GENERATION_CONFIG)))

    def _copy_files(self, folder: Path, keeps_card: bool) -> None:
        weights, manifest, names = self._weights, self._manifest, set(_SETTINGS)
        # A tokenizer with code of its own may call its files anything.
        if manifest and manifest.kind == "checkpoint":
            written = [Path(name) for name in manifest.files if name.startswith(f"{weights.name}/")]
            names |= {path.name for path in written if path.suffix != ".py" and ".safetensors" not in path.name}
        else:
            names |= {name for name in self._tokenizer().vocab_files_names.values() if Path(name).name == name}
        # A card of format 1 quotes the terminal, paths and all. Once it is edited, it is the user's.
        has_old_card = manifest and manifest.format_version == 1 and manifest.has_as_written(weights, layout.MODEL_CARD)
        if keeps_card and not has_old_card:
            names.add(layout.MODEL_CARD)
        copied = {*base_files.own_files(weights), *(weights / name for name in names if (weights / name).is_file())}
        for path in copied:
            if can_copy(path, weights):
                (folder / path.relative_to(weights)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / path.relative_to(weights))

        known = {path.relative_to(weights).parts[0] for path in (*copied, *layout.weight_files(weights))}
        known |= {layout.MANIFEST, "model.safetensors.index.json", *([] if keeps_card else [layout.MODEL_CARD])}
        _name_left_out(sorted(path.name for path in weights.iterdir() if path.name not in known))

    def _with_base_files(self, folder: Path, config: Json) -> Json:
        """Add the base's files that the source lacks, and give the config that goes with them."""
        base, is_whole = self._base, bool(self._untrained.names)
        if not self._is_old and not is_whole:
            return config
        if self._is_old or (base and config["model_type"] != base.config.model_type):
            config = portable.portable_config(config, base, is_whole=is_whole)
        if self._is_old:
            for path in {path for pattern in base_files.TOKENIZER for path in folder.glob(pattern)}:
                path.unlink()
            write_files(folder, portable.portable_tokenizer(base_files.saved_files(self._tokenizer()), base))
        if base:
            processor, code = PROCESSOR if is_whole else (), CODE if "auto_map" in config else ()
            write_files(folder, base.matching(*LICENCES, *processor, *code))
        return config

    def _copy_untrained(self, folder: Path, config: Json, convert: Conversion) -> None:
        """Write a file of them for each of the base's files that has any."""
        base, wanted = self._base, set(self._untrained.names)
        if base is None or not wanted:
            return
        old_rows = base.config.get_text_config().vocab_size
        rows = config.get("text_config", config).get("vocab_size", old_rows)
        files = sorted({base.weight_files[name] for name in wanted})
        for number, file in enumerate(files, 1):
            tensors = {}
            for name, tensor in shards.read_tensors(file):
                if name in wanted:
                    tensors[name] = convert(name, _resized(tensor, old_rows, rows))
            shards.write_tensors(folder / f"{UNTRAINED_STEM}-{number:05d}-of-{len(files):05d}.safetensors", tensors)

    def _hide_local_base(self, folder: Path) -> None:
        config = _read(folder / adapter_files.CONFIG)
        if _is_path(base := config["base_model_name_or_path"]):
            # Not the folder's bare name, which peft would look for on the hub.
            _rewrite(folder / adapter_files.CONFIG, config | {"base_model_name_or_path": None})
            replace(adapter_files.read_note(folder), has_local_base=True).save(folder)
            remember_base(layout.model_folder(self._source), base)

    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(str(self._weights), trust_remote_code=self._settings.trust_remote_code, offline=True)


def _name_left_out(names: list[str]) -> None:
    if names:
        say(f"Left out, as they are not known to be the model's own: {listed(names, _NAMED)}")


def _resized(tensor: torch.Tensor, old_rows: int, rows: int) -> torch.Tensor:
    """A prediction head may have an embedding of its own, which must follow the vocabulary. New rows are the mean."""
    if rows == old_rows or tensor.ndim != 2 or len(tensor) != old_rows:
        return tensor
    mean = tensor.float().mean(0, keepdim=True).to(tensor.dtype)
    return torch.cat([tensor[:rows], mean.expand(max(0, rows - old_rows), -1)])


def _without_paths(entries: Json) -> Json:
    return {key: value for key, value in entries.items() if not (_NAMES_A_PATH.fullmatch(key) and _is_path(value))}


def _is_path(value: object) -> bool:
    """Whether it is one that no hub id could be."""
    return isinstance(value, str) and (value.startswith(("/", ".", "~")) or value.count("/") > 1 or "\\" in value)


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes())


def _rewrite(path: Path, content: Json) -> None:
    """A file with nothing to change keeps the base's bytes."""
    if content != _read(path):
        path.write_bytes(portable.as_bytes(content))


@contextmanager
def merged(source: Path, output: Path, settings: ModelSettings) -> Iterator[Path]:
    """Give `source` or, for an adapter, a temporary checkpoint near `output` of its base with it added in."""
    adapter = layout.model_folder(source)
    if not is_adapter(adapter):
        yield source
        return
    base = base_of(adapter, settings)
    require_whole_weights(base, Ranks())
    if base.is_quantized:
        say(f"{base.name} is quantized, so the adapter is merged into the values that its codes stand for.")
    tokenizer = base.tokenizer()
    state = LiveState(
        wrapper=_merge(for_merging(base, len(tokenizer))),  # one process holds the whole model for this, in fp32
        optimizer=None,
        tokenizer=tokenizer,
        prompt_format=PromptFormat.load(adapter),
        model_settings={"qat_grid": base.grid},
        run_config="{}",
    )
    with atomic.scratch(output) as folder:
        CheckpointWriter(Ranks()).save(folder / "merged", state, {}, Manifest(kind="checkpoint", step=None))
        del state  # before the export's check loads the model again
        yield folder / "merged"


def _merge(wrapper: ModelWrapper) -> ModelWrapper:
    """Add the adapter into the weights. A head stays tied to the embedding only if that leaves the two equal."""
    model = wrapper.model
    was_tied = bool(model.all_tied_weights_keys) and model.config.get_text_config().tie_word_embeddings
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if any(hasattr(type(end), "get_delta_weight") for end in ends):  # LoRA on one of a tied pair changes only that
        embedding, head = (getattr(end, "base_layer", end) for end in ends)
        if head.weight is embedding.weight:
            head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # which is dealt with here
        model = wrapper.adapter.peft_model.merge_and_unload()
    wrapper.model, wrapper.adapter, wrapper.grid = model, None, wrapper.source.grid
    if was_tied:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = torch.equal(head.weight, embedding.weight)
        if is_tied:
            head.weight = embedding.weight
        else:
            model.all_tied_weights_keys = {}
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    return wrapper
