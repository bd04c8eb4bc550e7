"""Peak memory of one micro-batch's forward and backward pass as its targets grow, with a 256,000-token vocabulary."""

import argparse
import resource
import subprocess
import sys
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from sftlib.data.batching import tree
from sftlib.data.example import TokenSequence
from sftlib.distributed.parallel_layout import ParallelLayout
from sftlib.engine.gradients import GradientAccumulator
from sftlib.engine.loss import CHUNK_LOGITS
from sftlib.engine.objective import Objective
from sftlib.model.loading import load_wrapper
from sftlib.model.plan import ExecutionPlan
from sftlib.model.source import open_model
from sftlib.settings.model import ModelSettings
from sftlib.settings.run import ModuleSettings

VOCABULARY, TOKENS = 256_000, 2401


def measure(folder, targets, head_use):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    wrapper = load_wrapper(open_model(ModelSettings(folder)), ParallelLayout(device), "bf16").train()
    plan = ExecutionPlan(head_use=head_use, recomputes=device.type == "cpu")
    ids = np.random.default_rng(0).integers(0, VOCABULARY, TOKENS, np.int32)
    GradientAccumulator(Objective(wrapper, ModuleSettings())).compute(
        plan, [tree.alone(TokenSequence(ids, np.arange(TOKENS) >= TOKENS - targets))], targets
    )
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(torch.cuda.max_memory_allocated() if device.type == "cuda" else on_host)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=3, help=argparse.SUPPRESS)
    if only := parser.parse_args().only:
        return measure(only[0], int(only[1]), only[2])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 8}
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(Gemma2Config(vocab_size=VOCABULARY, **sizes)).save_pretrained(folder)
        print("| Loss | 600 targets | 2,400 targets | Added, in chunks of fp32 logits |\n|---|---|---|---|")
        for name, head_use in (("in chunks", "chunked"), ("all at once", "targets")):
            commands = ([sys.executable, __file__, "--only", folder, str(n), head_use] for n in (600, 2400))
            few, many = (int(subprocess.run(command, capture_output=True, check=True).stdout) for command in commands)
            print(f"| {name} | {few / 1e9:.2f} GB | {many / 1e9:.2f} GB | {(many - few) / (4 * CHUNK_LOGITS):.2f} |")


if __name__ == "__main__":
    main()
