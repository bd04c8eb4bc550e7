"""Examples a second of sftlib, TRL's SFTTrainer and transformers' Trainer. Each run is a process, and they take turns.

Runs are added to --results as they end, and those that are there already are not repeated, so it can be stopped and
taken up again. Without --contenders, it tries the peers' settings once each, and then times each library's best.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import figures
import torch
from contenders import CONTENDERS, DEFAULTS, OURS, RANKS, SEARCHED
from workloads import BATCH, TITLES, token_rows

from sftlib.console import hide_import_noise
from sftlib.model.hardware import has_bf16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = "bf16" if has_bf16(torch.device(DEVICE)) else "fp32"  # as `--precision auto` chooses


def run(job):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher * ("strategy" in job["settings"]), Path(__file__).with_name("one_run.py")]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
    done = subprocess.run([*command, json.dumps(job)], capture_output=True, text=True, env=os.environ | quiet)
    if done.returncode:
        raise SystemExit(f"{job['settings']} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.partition("FIGURES ")[2].splitlines()[0])


def measure(workload, options, runs, folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in token_rows(workload, options)))
    job = {"model": options.model, "rows": str(folder / "rows.jsonl"), "lora": workload == "lora"}
    job |= {"precision": PRECISION, "warm_steps": options.warm_steps}

    def so_far():
        return figures.medians(runs).get(workload, {})

    def take_turns(names, rounds):
        for turn in range(rounds):
            for name in (name for name in names if so_far().get(name, {"runs": 0})["runs"] <= turn):
                runs.append(
                    {"workload": workload, "contender": name, "figures": run(job | {"settings": CONTENDERS[name]})}
                )
                print(runs[-1], file=sys.stderr, flush=True)
                options.results.write_text(json.dumps(runs, indent=1))

    names = options.contenders
    if not names:
        take_turns(SEARCHED[DEVICE], 1)
        take_turns([name for name in CONTENDERS if name == f"{figures.fastest(so_far(), 'Trainer')}, compiled"], 1)
        best = [figures.fastest(so_far(), library) for library in ("Trainer", "TRL")]
        names = [*OURS, *best, *DEFAULTS]
        names += RANKS if workload == "squad" and (DEVICE == "cpu" or torch.cuda.device_count() > 1) else []
    take_turns(names, options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--squad", default="rajpurkar/squad")
    parser.add_argument("--gsm8k", default="openai/gsm8k:main")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--workloads", nargs="*", choices=TITLES, default=list(TITLES))
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help="default: search for the peers' best"
    )
    parser.add_argument("--steps", type=int, default=2 if DEVICE == "cpu" else 24, help="that are timed")
    parser.add_argument("--warm-steps", type=int, default=2 if DEVICE == "cpu" else 6, help="that come before them")
    parser.add_argument("--warm-rows", type=int, default=BATCH, help="of a warm-up step that are not cut to 2 tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("runs/speed.json"))
    parser.add_argument("--chart", type=Path, default=Path("runs/speed.svg"))
    parser.add_argument("--no-tables", action="store_true", help="only add runs")
    options = parser.parse_args()
    hide_import_noise()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    runs = json.loads(options.results.read_text()) if options.results.exists() else []
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            measure(workload, options, runs, Path(folder))
    if not options.no_tables:
        peak, parameters = figures.matrix_product_peak(DEVICE, PRECISION), figures.block_parameters(options.model)
        print(f"The matrix-product peak is {peak / 1e9:,.0f} GFLOP/s in {PRECISION}.")
        for workload, contenders in figures.medians(runs).items():
            print("\n" + figures.table(workload, contenders, peak, parameters))
        figures.chart(figures.medians(runs), options.chart)


if __name__ == "__main__":
    main()
