"""Examples a second of sftlib, TRL's SFTTrainer and transformers' Trainer. Each run is a process, and they take turns.

Runs are added to --results as they end, and those that are there already are not repeated, so it can be stopped and
taken up again. Without --contenders, it tries the Trainer's settings briefly, and then times the best two compiled.
"""

import argparse
import json
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import figures
import heat
import psutil
import torch
from contenders import ATTENTIONS, BATCHES, CONTENDERS, EXTRAS, ON_PAPERS, ON_PREFERENCES, RANKS
from heat import DEVICE
from peak import matrix_product_peak
from results import Results
from workloads import BATCH, TITLES, WORKLOADS, batch_of, source_of, token_rows

from sftlib.distributed.hardware import best_precision
from sftlib.errors import SftlibError

PRECISION = best_precision(torch.device(DEVICE))  # as `--precision auto` chooses
USUAL = ("squad", "lora", "chats", "gsm8k", "papers", "dpo", "dpo-squad")
PROCESS_MEMORY = 7e9  # bytes that a contender may take with the default model


def setup_of(workload, options):
    setup = {name: getattr(options, name) for name in ("model", "steps", "warm_steps", "warm_rows")}
    setup |= {"data": source_of(workload, options), "precision": PRECISION}
    return setup | {"device": torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE}


@contextmanager
def job_for(workload, options):
    rows, sizes = token_rows(workload, options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = {"rows": str(path), "lora": workload == "lora", "profile": options.profile} | sizes
        yield setup_of(workload, options) | job | {"batch": batch_of(workload)}


def profile(workload, options):
    with job_for(workload, options) as job:
        for name in options.contenders or ["sftlib"]:
            found = heat.run(job, [name])[name]
            if not found:
                raise SystemExit(f"error: {name} was killed or ran out of memory")
            print(f"\n{TITLES[workload]}, {name}: {found['speed']:.2f} examples a second under the profiler")
            print("\n".join(f"{share:6.1%}  {operator}" for operator, share in found["profile"].items()), flush=True)


def take_turns(workload, names, options, results):
    results.require_setup(workload, setup_of(workload, options))
    with job_for(workload, options) as job:
        for turn in range(1, options.rounds + 1):
            for group in heat.heats(names, options.together, names[0] if workload == "search" else "sftlib"):
                if not any(results.is_due(workload, name, turn) for name in group[1:] or group):
                    continue
                found = heat.run(job, group)
                if len(group) > 1 and None in found.values() and workload != "search":
                    raise SystemExit(f"error: memory ran out for {' with '.join(group)}; lower --together")
                results.add(workload, found)
                for name, own in found.items():
                    outcome = f"{own['speed']:.2f} examples a second" if own else "killed or out of memory; left out"
                    print(f"{TITLES[workload]}, {name}, run {turn}: {outcome}", file=sys.stderr, flush=True)


def by_speed(workload, results):
    """The Trainer's settings that have run on this workload, the fastest first."""
    tried = {name: own for name, own in results.medians().get(workload, {}).items() if name.startswith("Trainer")}
    return sorted(tried, key=lambda name: -tried[name]["speed"])


def fastest_settings(options, results):
    """The Trainer's two best attentions and batches, from a third of the steps of SQuAD with each, uncompiled.

    So brief a trial is noisy, and a peer in its second-best setting would flatter sftlib.
    """
    brief = argparse.Namespace(**vars(options) | {"steps": max(1, options.steps // 3), "rounds": 1})
    first, *heats = BATCHES[DEVICE]
    at_first = [f"Trainer, {attention}, {first}" for attention in ATTENTIONS[DEVICE]]
    take_turns("search", at_first, brief, results)
    faster = next((name for name in by_speed("search", results) if name in at_first), None)
    if faster is None:
        raise SystemExit("error: the Trainer ran out of memory; use a smaller --model")
    for batches in heats:
        others = [f"{faster.rpartition(', ')[0]}, {batch}" for batch in batches]
        take_turns("search", [at_first[0], *others], brief, results)
    return by_speed("search", results)[:2]


def contenders_for(workload, options, results):
    if workload in ON_PREFERENCES:
        return ["sftlib", *ON_PREFERENCES[workload]]
    if workload == "papers":
        return ["sftlib", f"{ON_PAPERS}, compiled"]
    trainers = [f"{name}, compiled" for name in fastest_settings(options, results)]
    if workload != "squad":
        return ["sftlib", *(by_speed("squad", results)[:1] or trainers)]
    names = ["sftlib", *trainers, trainers[0].replace("Trainer", "TRL")]
    if options.extras:
        names += EXTRAS if DEVICE == "cpu" else EXTRAS[:1]
        names += RANKS if DEVICE == "cpu" or torch.cuda.device_count() > 1 else []
    return names


def sized_for(workload, options):
    """A step on the papers takes a peer as long as eight of SQuAD, and one of preferences as two or three.

    Their rows are long, too, so fewer contenders fit in memory.
    """
    if workload not in ("papers", *ON_PREFERENCES) or DEVICE != "cpu":
        return options
    smaller = {"steps": max(1, options.steps // 3), "warm_rows": 1, "together": min(2, options.together)}
    return argparse.Namespace(**vars(options) | smaller)


def main():
    on_cpu = DEVICE == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--squad", default="rajpurkar/squad", help="a file or a hub id")
    parser.add_argument("--gsm8k", default="openai/gsm8k:main", help="a file or a hub id")
    parser.add_argument("--papers", default="deepset/covid_qa_deepset", help="a file or a hub id")
    parser.add_argument("--preferences", default="trl-lib/ultrafeedback_binarized", help="a file or a hub id")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder or a hub id")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=[*USUAL])
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help="names from contenders.py; default: search"
    )
    parser.add_argument("--steps", type=int, default=3 if on_cpu else 24, help="that are timed")
    parser.add_argument("--warm-steps", type=int, default=2 if on_cpu else 6, help="that come before them")
    parser.add_argument("--warm-rows", type=int, default=2 if on_cpu else BATCH, help="left whole in a warm-up step")
    parser.add_argument("--rounds", type=int, default=1 if on_cpu else 3, help="runs of each contender")
    together = min(3, max(1, int(psutil.virtual_memory().total / PROCESS_MEMORY))) if on_cpu else 1
    parser.add_argument("--together", type=int, default=together, help="processes that are in memory, and take turns")
    parser.add_argument("--results", type=Path, default=Path("runs/speed.json"))
    parser.add_argument("--chart", type=Path, default=Path("runs/speed.svg"))
    parser.add_argument("--extras", action="store_true", help="also 8-bit AdamW, a busy neighbour and two ranks")
    parser.add_argument("--no-tables", action="store_true", help="only add runs")
    parser.add_argument("--profile", action="store_true", help="print where sftlib's steps spend their time instead")
    options = parser.parse_args()
    for name in ("steps", "warm_steps", "together"):
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if options.together > 1 and not on_cpu:
        parser.error("--together must be 1 on a GPU, which cannot be paused")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which ends the paused contenders too
    if options.profile:
        if any("library" in CONTENDERS[name] for name in options.contenders or []):
            parser.error("--profile is for sftlib's contenders; leave the peers out of --contenders")
        for workload in options.workloads:
            profile(workload, options)
        return
    results = Results(options.results)
    results.peak = max(results.peak, matrix_product_peak(DEVICE, PRECISION))
    for workload in options.workloads:
        names = options.contenders or contenders_for(workload, options, results)
        take_turns(workload, names, sized_for(workload, options), results)
    if not options.no_tables:
        print(f"The matrix-product peak is {results.peak / 1e9:,.0f} GFLOP/s in {PRECISION}.")
        for workload, contenders in results.medians().items():
            parameters = figures.on_meta(results.setups[workload]["model"]).base_model.num_parameters(
                exclude_embeddings=True
            )
            print("\n" + figures.table(workload, contenders, results.peak, parameters))
        options.chart.parent.mkdir(parents=True, exist_ok=True)
        figures.chart(results.medians(), options.chart)
        print(f"\nThe runs are in {options.results}, and the chart is {options.chart}.")


if __name__ == "__main__":
    try:
        main()
    except SftlibError as error:
        raise SystemExit(f"error: {error}") from None
