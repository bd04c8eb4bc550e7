"""The README.md of a finished model. It has counts, settings and scores, and neither a path nor a row's text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import jinja2
import yaml

from sftlib.checkpoint import layout
from sftlib.checkpoint.metrics import Row, read_metrics
from sftlib.checkpoint.portable import GENERATION_CONFIG
from sftlib.checkpoint.record import RunRecord
from sftlib.checkpoint.store import Manifest
from sftlib.console import counted, printable
from sftlib.data.encoding import Encoder, PromptFormat, load_tokenizer
from sftlib.data.encoding.prompt_format import NO_PREAMBLE, plain_prompt, squad_prompt
from sftlib.data.example import Example
from sftlib.evaluation.scores import TITLES, heading, shown_names, with_note
from sftlib.settings.data import DEFAULT_MAX_LENGTH, DataSettings
from sftlib.settings.run import PREFERENCE_SCORES

UNSCORED_NEW_TOKENS = 256  # in the snippet of a model whose run generated no answers

# The settings that shape the weights or name the hardware. Every setting is in the run's own folder.
_SHOWN_SETTINGS = {
    *("revision", "steps", "global_batch_size", "shuffle", "seed", "max_length", "overlong", "train_on"),
    *("data_weights", "loss"),
    *("optimizer", "lr", "lr_schedule", "warmup_steps", "weight_decay", "grad_clip"),
    *("precision", "strategy", "ranks", "accelerator"),
}
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_SAMPLE_NOTE = "The data is sftlib's bundled sample, a small model-written set in SQuAD's layout, made to try the tool."
_WINDOWS_NOTE = (
    "The model read long passages in overlapping windows, and says `unanswerable` where a window lacks the answer. "
    "`sftlib generate --context-file` reads a whole document that way."
)


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What the card's Python snippet depends on, beside the run."""

    prompt_format: PromptFormat
    stops: Sequence[int]
    is_adapter: bool
    plain_rank: int | None = None  # of an adapter that is only LoRA's pairs of matrices, which vLLM can load
    trust_remote_code: bool = False
    whole_class: str | None = None  # that an adapter's keys fit, where AutoModelForCausalLM would load another
    start: list[int] | None = None  # the ids before a plain prompt, where the tokenizer's own call would also end it

    @classmethod
    def of(cls, encoder: Encoder, prompt_format: PromptFormat, **fields: Any) -> Self:
        """A tokenizer that makes `<s> a </s>` of "a" would end the prompt. Training fed `<s> a`, so `<s>` starts it."""
        tokenizer, as_trained = encoder.tokenizer, encoder.prompt_ids(Example(kind="text", response="a"))
        start = None
        if tokenizer.encode("a") != as_trained:
            start = as_trained[: -len(tokenizer.encode("a", add_special_tokens=False))]
        return cls(prompt_format=prompt_format, start=start, **fields)


def model_card(run: RunRecord, rows: list[Row], usage: Usage, step: int) -> str:
    """Write the card of the model at `step`, in Markdown. `rows` are the run's metrics."""
    is_early = step != run.chosen["steps"]
    if is_early:
        run = replace(run, chosen=run.chosen | {"steps": f"{step} of {run.chosen['steps']}"})
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(run, usage.is_adapter), sort_keys=False)}---",
        f"# {_code(_base_name(run))}, fine-tuned",
        _introduction(run, usage.is_adapter),
        "## Use",
        _block(_snippet(run, usage), "python"),
        *_serving_adapter(run, usage),
        *[_WINDOWS_NOTE] * usage.prompt_format.windows,
        "## Scores",
        *_scores(run, rows, step),
        "## Data",
        *_data(run, usage.prompt_format),
        *[f"That is the plan of the whole run. This model was trained for {counted(step, 'step')} of it."] * is_early,
        "## Settings",
        _block(yaml.safe_dump(_settings(run, usage.is_adapter), sort_keys=False).rstrip(), "yaml"),
    ]
    return printable("\n\n".join(parts)) + "\n"


def for_gguf(card: str, file: str) -> str:
    """Turn sftlib's card of a model folder into that of its GGUF `file`. Another's card stays as it is."""
    use = [
        f"{_code(file)} is for llama.cpp and Ollama. The scores are from before its conversion. In this folder:",
        _block(f"llama-server --model {file}", "bash"),
        "or",
        _block("ollama create my-model --file Modelfile\nollama run my-model", "bash"),
        "Word prompts as the Data section says. Both programs add any system prompt and tools of training.",
    ]
    snippet = re.search(r"(?ms)^## Use\n\n((`{3,})python\n.*?^\2)$", card)
    if not snippet or "\n- sftlib\n" not in card:
        return card
    card = card[: snippet.start(1)] + "\n\n".join(use) + card[snippet.end(1) :]
    return card.replace("library_name: transformers\n", "library_name: gguf\n", 1)


def card_for_export(source: Path, weights: Path, trust_remote_code: bool) -> str | None:
    """Write the card for `sftlib export` of `source`, whose model is in the folder `weights`.

    There is none if `weights` have a card of the user's, or if `source` does not lie in the run that could describe it.
    """
    prompt_format, run, manifest = PromptFormat.load(weights), layout.run_of(source), Manifest.find(source)
    if prompt_format is None or run is None or manifest is None:
        return None
    if (weights / layout.MODEL_CARD).exists() and not manifest.has_as_written(weights, layout.MODEL_CARD):
        return None
    step, record = manifest.step or 0, RunRecord.of_run(run)
    is_in_place = source.resolve() in (layout.checkpoint_path(run, step).resolve(), (run / layout.FINAL).resolve())
    if not is_in_place or record is None or "data" not in record.settings:
        return None
    tokenizer = load_tokenizer(str(weights), trust_remote_code=trust_remote_code)
    # The snippet asks the encoder only how a plain prompt starts.
    encoder = Encoder(tokenizer, DataSettings(prompt_style="plain"), DEFAULT_MAX_LENGTH)
    stops = json.loads((weights / GENERATION_CONFIG).read_bytes())["eos_token_id"]
    stops = stops if isinstance(stops, list) else [stops]
    usage = Usage.of(encoder, prompt_format, stops=stops, is_adapter=False, trust_remote_code=trust_remote_code)
    return model_card(record, read_metrics(run), usage, step)


def _hub_base(run: RunRecord) -> str | None:
    """Give the base's id, if it is on the hub. A folder is recorded by its absolute path."""
    name = run.base or ""
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not Path(name).exists()
    return name if is_id or (run.chosen.get("revision") and not Path(name).is_absolute()) else None


def _base_name(run: RunRecord) -> str:
    base = Path(run.base or "")
    run_folder = layout.run_of(base) if base.is_absolute() else None
    return (run_folder or base).name or "model"


def _front_matter(run: RunRecord, is_adapter: bool) -> dict[str, Any]:
    """Give the hub's metadata. The hub refuses a card whose base model or data set is not one of its ids."""
    fields: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    if base := _hub_base(run):
        fields["base_model"] = base
    if datasets := run.chosen.get("hub_data"):
        fields["datasets"] = datasets
    fields["tags"] = ["sftlib", "dpo" if "reference" in run.chosen else "sft", *["distillation"] * bool(_teacher(run))]
    if is_adapter:
        fields["library_name"] = "peft"
        fields["tags"].append("lora")
    return fields


def _introduction(run: RunRecord, is_adapter: bool) -> str:
    origin = f"the local model {_code(_base_name(run))}"
    if base := _hub_base(run):
        origin = f"[{base}](https://huggingface.co/{base})"
    made = "A LoRA adapter for" if is_adapter else "A fine-tune of"
    libraries = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    how = " by DPO" if "reference" in run.chosen else ""
    if teacher := _teacher(run):
        how = f" on the distributions of the teacher {_code(teacher)}, whose licence applies too,"
    return f"{made} {origin}, trained{how} with {libraries}. The licences of the base model and the data apply."


def _teacher(run: RunRecord) -> str | None:
    """Its last name alone, as a relative path looks like a hub id."""
    path = Path(run.settings.get("teacher") or "")
    return path.parent.name if path.name == layout.FINAL else path.name or None


def _snippet(run: RunRecord, usage: Usage) -> str:
    template = jinja2.Template(Path(__file__).with_name("snippet.py.jinja").read_text(), trim_blocks=True)
    return template.render(
        usage=usage,
        saved=usage.prompt_format,
        has_local_base=not _hub_base(run),  # which an adapter's files do not name
        max_new_tokens=run.chosen.get("max_new_tokens") or UNSCORED_NEW_TOKENS,
        literal=partial(json.dumps, ensure_ascii=False),
        # Training's own functions, given placeholders, write the snippet's f-string.
        squad_in_chat=squad_prompt("{context}", "{question}"),
        squad_plain=plain_prompt(Example(kind="squad", passage="{context}", prompt="{question}")),
    )


def _serving_adapter(run: RunRecord, usage: Usage) -> list[str]:
    """Left to itself, vLLM takes the base's chat template, and refuses a rank over 16."""
    if not usage.is_adapter:
        return []
    rank = next((most for most in _VLLM_RANKS if usage.plain_rank and most >= usage.plain_rank), None)
    if rank is None:
        command = "sftlib export . --output ../merged\nvllm serve ../merged"
        return ["vLLM cannot load this kind of adapter, so merge it first:", _block(command, "bash")]
    command = f"vllm serve {_hub_base(run) or 'BASE'} --tokenizer . --enable-lora --max-lora-rank {rank}"
    return ["To serve it from this folder, as the model `tuned`:", _block(f"{command} --lora-modules tuned=.", "bash")]


def _scores(run: RunRecord, rows: list[Row], step: int) -> list[str]:
    """Give a table of the first validation and that of `step`, and a note on how they were measured."""
    rows = [row for row in rows if "val_loss" in row]
    if not rows and not run.validation:
        return ["The run had no validation data, so nothing was measured."]
    rows = [row for row in rows if run.chosen.get("validated_since", 0) <= row["step"] <= step]
    if not rows or rows[-1]["step"] != step:
        return [f"This model is of step {step}, which was not scored. `sftlib evaluate` can score it."]
    if len(rows) > 2:
        rows = [rows[0], rows[-1]]
    names = shown_names(rows[0] | rows[-1])
    table = [["Step", *map(heading, names)], ["---:"] * (1 + len(names))]
    for row in rows:
        figures = ["" if row.get(name) is None else with_note(row, name) for name in names]
        table.append([str(row["step"] or "0 (before training)"), *figures])
    note = "Measured during training on the validation data below."
    if "reward_margin" in names:
        note += " The loss is DPO's. It, the preference accuracy and the margin are against the model as the run began."
        names = [name for name in names if name not in PREFERENCE_SCORES]
    if len(names) > 1:
        counts = dict.fromkeys(f"{row['questions']:,}" for row in rows if "questions" in row)
        answered = " and then ".join(counts)
        which = "The others" if "reward_margin" in rows[-1] else "All but the loss"
        note += f" {which} run from 0 to 100, and score greedy answers to {answered} of its examples."
    if own := [_code(name) for name in names if name not in TITLES]:
        note += f" The exception is the trainer's own {' and '.join(own)}, on a scale of its own."
    if too_long := rows[-1].get("too_long"):
        share = f"{too_long:,} of the {rows[-1]['questions']:,} prompts to score"
        outcome = "and count as wrong" if len(names) > 1 else "so there are no scores"
        note += f" {share} were too long to run, {outcome}."
    if any(row.get("cut_short") for row in rows):
        note += " An answer that is cut short had not stopped at the limit on new tokens, and is scored as it stood."
    return ["\n".join(f"| {' | '.join(cells)} |" for cells in table), note]


def _data(run: RunRecord, prompt_format: PromptFormat) -> list[str]:
    lines = []
    for part, data in {"Training": run.training, "Validation": run.validation}.items():
        if data:
            lines.append(f"{part}: {counted(data.examples, 'example')}, {counted(data.tokens, 'token')}")
            if len(data.sources) > 1:
                lines[-1] += f", from {len(data.sources)} sources"
    lines.append(f"Prompt: {prompt_format.with_preamble(NO_PREAMBLE).describe()}")
    summary = _block("\n".join(lines), "text")
    return [summary] if run.settings["data"] else [_SAMPLE_NOTE, summary]


def _settings(run: RunRecord, is_adapter: bool) -> dict[str, Any]:
    in_use = run.in_use()
    shown = set(_SHOWN_SETTINGS)
    shown |= {"dpo_beta"} if "reference" in run.chosen else {"teacher_weight"} if _teacher(run) else set()
    if is_adapter or in_use.get("lora_r"):  # a merged model is no adapter, but was trained as one
        shown |= {name for name in in_use if name.startswith("lora_") and name != "lora_tokens"}
    return {name: value for name, value in in_use.items() if name in shown and value not in (None, [])}


def _fence(text: str, shortest: int) -> str:
    """Give more backticks than `text` has in a row, so that it cannot close its own quotation."""
    longest = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest + 1)


def _code(text: str) -> str:
    """Quote `text` as inline code. The spaces keep a backtick at either end of it from joining the fence."""
    text = re.sub(r"[\r\n]+", " ", text)  # a blank line would end the code, and let HTML in
    if "`" not in text:
        return f"`{text}`"
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}"


def _block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"
