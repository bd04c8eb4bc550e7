"""Time the preparation of SQuAD-style rows, by sftlib and by TRL's SFTTrainer, each in a process of its own.

    python benchmarks/prepare_data.py --rows 100000 1000000

Contenders:
    sftlib        `prepare` with an empty cache
    second-start  the whole of `sftlib train --max-steps 1` on a tiny model, with the cache that `sftlib` left
    trl           `load_dataset` and `SFTTrainer`'s constructor with an empty cache, with one process per core
    trl-default   the same with TRL's default of one process
"""

import argparse
import importlib.metadata
import itertools
import json
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

CONTENDERS = ("sftlib", "second-start", "trl", "trl-default")
TIMES = ("preparing_s", "first_step_s", "process_s", "cpu_s")
COLUMNS = ("rows", "container", "contender", *TIMES, "peak_mb", "examples", "tokens")
MAX_LENGTH = 2048
CACHE_ENTRIES = "sftlib-cache/*/manifest.json"  # compiled code is in that folder too
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


def squad_rows(words: list[str]) -> Iterator[dict[str, Any]]:
    """Endless rows of SQuAD's proportions: passages of about 130 words, each with about 5 questions of 10 words."""
    rng = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))  # Zipf's law

    def draw(count: int) -> list[str]:
        drawn = rng.choices(words, cum_weights=weights, k=count)
        # A word in eight is unknown to the tokenizer, as names are, and takes several tokens.
        return [word if rng.random() > 0.125 else word.title() + rng.choice(words)[:3] for word in drawn]

    for passage in itertools.count():
        text = draw(min(max(round(rng.lognormvariate(4.8, 0.4)), 20), 650))
        text[17::18] = [word + "." for word in text[17::18]]
        context = " ".join(text)
        for question in range(rng.randint(3, 7)):
            start = rng.randrange(len(text))
            answer = " ".join(text[start : start + rng.randint(1, 5)])
            yield {
                "id": f"{passage}-{question}",
                "title": f"Article {passage // 40}",
                "context": context,
                "question": " ".join(draw(rng.randint(6, 14))) + "?",
                "answers": {"text": [answer], "answer_start": [context.index(answer)]},
            }


def make_inputs(folder: Path, tokenizer_name: str, sizes: list[int], containers: list[str]) -> None:
    """A tiny random model with the real tokenizer, and a file of each size in each container."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(folder / "model")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    LlamaForCausalLM(LlamaConfig(**shape, **ids, tie_word_embeddings=True)).save_pretrained(folder / "model")
    tokens = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    words = [token[1:] for token in tokens if token[:1] == " " and token[1:].isalpha() and len(token) > 3]
    for size in sizes:
        rows = itertools.islice(squad_rows(words), size)
        schema = pa.Table.from_pylist([next(squad_rows(words))]).schema
        with (
            (folder / f"{size}.jsonl").open("w") as lines,
            pq.ParquetWriter(folder / f"{size}.parquet", schema) as table,
        ):
            while batch := list(itertools.islice(rows, 50_000)):
                if "jsonl" in containers:
                    lines.writelines(json.dumps(row) + "\n" for row in batch)
                if "parquet" in containers:
                    table.write_table(pa.Table.from_pylist(batch, schema))


def prepare_with_sftlib(model: str, data: str) -> dict[str, Any]:
    from sftlib.data.corpus.prepare import prepare
    from sftlib.generation.prompting import training_format
    from sftlib.model.source import open_model
    from sftlib.settings.data import DataSettings
    from sftlib.settings.model import ModelSettings

    settings = DataSettings(data, max_length=MAX_LENGTH)
    encoder = open_model(ModelSettings(model)).encoder(settings)
    start = time.perf_counter()
    prepared = prepare(settings, encoder, seed=0)
    training_format(settings, prepared)
    dataset = prepared.train
    return {"preparing_s": time.perf_counter() - start, "examples": len(dataset), "tokens": dataset.tokens}


def prepare_with_trl(model: str, data: str, processes: int | None) -> dict[str, Any]:
    import pyarrow.compute as pc
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    def as_pairs(rows: dict[str, list]) -> dict[str, list[str]]:
        asked = zip(rows["context"], rows["question"], strict=True)
        return {
            "prompt": [f"Context: {context} Question: {question} Answer:" for context, question in asked],
            "completion": [" " + answers["text"][0] for answers in rows["answers"]],
        }

    wrapper, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    config = SFTConfig(
        "trl-run", max_length=MAX_LENGTH, dataset_num_proc=processes, use_cpu=True, bf16=False, report_to="none"
    )
    start = time.perf_counter()
    rows = load_dataset("parquet" if data.endswith(".parquet") else "json", data_files=data, split="train")
    pairs = rows.map(as_pairs, batched=True, remove_columns=rows.column_names)
    prepared = SFTTrainer(wrapper, config, train_dataset=pairs, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - start
    tokens = pc.sum(pc.list_value_length(prepared.data.column("input_ids"))).as_py()
    return {"preparing_s": seconds, "examples": len(prepared), "tokens": tokens}


def command_for(contender: str, model: Path, data: Path) -> list[str]:
    if contender != "second-start":
        return [sys.executable, str(Path(__file__).resolve()), "--child", contender, str(model), str(data)]
    flags = ["--model", model, "--data", data, "--max-length", MAX_LENGTH, "--max-steps", 1, "--ckpt-folder", "run"]
    return [sys.executable, "-m", "sftlib", "train", *map(str, flags)]


def tree_memory(process: psutil.Process) -> int:
    """Proportional set size, so that a page which forked workers share counts once. Mapped files count too."""
    total = 0
    try:
        for member in [process, *process.children(recursive=True)]:
            memory = member.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    except psutil.Error:  # one ended while they were counted
        pass
    return total


def measure(command: list[str], folder: Path) -> dict[str, Any]:
    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    caches = {"SFTLIB_CACHE": str(folder / "sftlib-cache"), "HF_DATASETS_CACHE": str(folder / "datasets-cache")}
    log, result = folder / "log.txt", folder / "result.json"
    result.unlink(missing_ok=True)
    metrics, figures = folder / "run" / "metrics.jsonl", {}
    shutil.rmtree(metrics.parent, ignore_errors=True)
    start, cpu, peak = time.perf_counter(), cpu_seconds(), 0
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=os.environ | QUIET | caches, stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, tree_memory(process))
            if not figures and metrics.exists() and '"grad_norm"' in metrics.read_text():
                figures["first_step_s"] = time.perf_counter() - start
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    figures |= {"process_s": time.perf_counter() - start, "cpu_s": cpu_seconds() - cpu, "peak_mb": peak / 1e6}
    return figures | (json.loads(result.read_text()) if result.exists() else {})


def compare(folder: Path, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for size, container in itertools.product(options.rows, options.containers):
        scratch = folder / "scratch"
        scratch.mkdir()
        for contender in (name for name in CONTENDERS if name in options.contenders):
            shutil.rmtree(scratch / "datasets-cache", ignore_errors=True)
            entries = set(scratch.glob(CACHE_ENTRIES))
            figures = measure(command_for(contender, folder / "model", folder / f"{size}.{container}"), scratch)
            if contender == "second-start" and set(scratch.glob(CACHE_ENTRIES)) != entries:
                sys.exit("the second start did not reuse the cache; did the code change in between?")
            yield {"rows": size, "container": container, "contender": contender} | figures
        shutil.rmtree(scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--containers", nargs="+", choices=("jsonl", "parquet"), default=["jsonl", "parquet"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS[:3]))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--work-folder", help="needs about 10 GB for a million rows (default: the temporary folder)")
    parser.add_argument("--output", type=Path, help="also write the figures to this JSON file")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if options.child:
        contender, model, data = options.child
        if contender == "sftlib":
            figures = prepare_with_sftlib(model, data)
        else:
            figures = prepare_with_trl(model, data, cores if contender == "trl" else None)
        Path("result.json").write_text(json.dumps(figures))
        return
    if "second-start" in options.contenders and "sftlib" not in options.contenders:
        parser.error("second-start reuses the cache that sftlib leaves; add sftlib to --contenders")

    versions = {name: importlib.metadata.version(name) for name in ("sftlib", "trl", "datasets", "tokenizers")}
    print(f"{cores} cores; " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    results = []
    with tempfile.TemporaryDirectory(dir=options.work_folder) as name:
        folder = Path(name).resolve()
        make_inputs(folder, options.tokenizer, options.rows, options.containers)
        print("".join(f"{column:>13}" for column in COLUMNS))
        for result in compare(folder, options):
            cells = (result.get(column, "") for column in COLUMNS)
            print("".join(f"{cell:>13{',.1f' if isinstance(cell, float) else ''}}" for cell in cells), flush=True)
            results.append(result)
            if options.output:
                options.output.write_text(json.dumps({"cores": cores, **versions, "results": results}, indent=2))


if __name__ == "__main__":
    main()
