"""A heat: contenders that run together, in turns. The first is the one that the others are compared with."""

import json
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import figures
import torch
from contenders import CONTENDERS, RANKS
from turns import Process, run_in_turns

from sftlib.engine.compiling import is_repaid

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAUNCHER = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def heats(names, processes, leader):
    """In heats of at most so many processes. Those with ranks are led by one thread, and all others by `leader`."""
    found = []
    for first, own in ((leader, [n for n in names if n not in RANKS]), (RANKS[0], [n for n in names if n in RANKS])):
        others = [name for name in own if name != first]
        room = (processes - 1) // max(map(_ranks, others), default=1)
        if room and others:
            found += [[first, *others[start : start + room]] for start in range(0, len(others), room)]
        else:
            found += [[name] for name in own]
    return found


def run(job, names):
    """Each contender's figures, or None if memory ran out."""
    with ExitStack() as stack:
        processes = [stack.enter_context(_start(job, name)) for name in names]
        run_in_turns(processes)
        return {name: _figures(job, name, process) for name, process in zip(names, processes, strict=True)}


def _ranks(name):
    return 2 if "strategy" in CONTENDERS[name] else 1


def _start(job, name):
    settings, ranks = dict(CONTENDERS[name]), _ranks(name)
    is_peer = "library" in settings
    if not is_peer:  # the timed run is short, so it is told what a whole one would choose
        is_due = is_repaid(figures.on_meta(job["model"]), job["run_tokens"] / ranks, DEVICE, job["lora"])
        settings.setdefault("compile", is_due)
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
    if ranks == 1:  # the Trainer would spread larger steps over all the GPUs that it sees
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    script = [Path(__file__).with_name("one_run.py"), json.dumps(job | {"settings": settings})]
    # Turns in proportion to the work, so that a step of each spans the same stretch of time.
    weight = (1 if is_peer else job["tree_share"]) * (2 if settings.get("busy") else 1) / ranks
    return Process([sys.executable, *LAUNCHER * (ranks > 1), *script], environment, weight)


def _figures(job, name, process):
    status, output = process.root.returncode, process.output
    if status == -signal.SIGKILL or (status and "OutOfMemoryError" in output):
        return None
    if status:
        raise SystemExit(f"{name} failed:\n{output[-3000:]}")
    found = json.loads(output.partition("FIGURES ")[2].splitlines()[0])
    ends = found.pop("ends")
    seconds = process.seconds(ends[job["warm_steps"] - 1], ends[-1])
    if inside := found.pop("inside", None):
        found["outside"] = 1 - sum(process.seconds(*span) for span in inside) / seconds
    speeds = {"speed": job["steps"] * job["batch"] / seconds, "tokens_per_second": found.pop("tokens") / seconds}
    return found | speeds | {"start": process.seconds(0, ends[0])}
