"""Train one contender in this process, and print its figures as JSON: one_run.py JOB_AS_JSON

Every contender gets the same token ids and loss masks, as many examples a step, fp32 master weights, one precision,
fused AdamW, clipping and sftlib's settings of the allocator. The first steps are for warming up, and are not timed.
"""

import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import peers
from peers import LORA_R, RATE
from turns import STEP


def length_of(row):
    return max(map(length_of, row.values())) if "chosen" in row else len(row["input_ids"])


def end_step(ends):
    ends.append(time.time())
    if os.environ.get("RANK", "0") == "0":
        print(STEP, flush=True)


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def sftlib_steps(job, rows, ends, **settings):
    from sftlib import CausalLMModule, SFTDataModule, make_strategy  # isort: skip (before torch, as in the command)

    import lightning
    import torch

    class Clock(lightning.Callback):
        def on_train_batch_start(self, *_):
            self.entered = time.time()

        def on_before_optimizer_step(self, trainer, module, optimizer):
            if not ends:
                optimizer.register_step_post_hook(self.left)

        def left(self, *_):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            inside.append((self.entered, time.time()))

        def on_train_batch_end(self, trainer, module, *_):
            computed.append(module.last_metrics["computed_tokens"])
            end_step(ends)
            if job["profile"] and len(ends) == warm:
                profiler.start()
            if job["profile"] and len(ends) == warm + job["steps"]:
                profiler.stop()

    inside, computed, profiler = [], [], torch.profiler.profile()
    strategy = make_strategy(settings.pop("strategy", "single"))
    warm = job["warm_steps"]
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder:
        logger = lightning.pytorch.loggers.CSVLogger(folder)
        trainer = lightning.Trainer(strategy=strategy, callbacks=[Clock()], logger=logger, max_epochs=-1, **quiet)
        module = CausalLMModule(
            job["model"], lr=RATE, precision=job["precision"], lora_r=LORA_R if job["lora"] else None, **settings
        )
        longest = max(map(length_of, rows))
        data = SFTDataModule(rows, global_batch_size=job["batch"], shuffle="none", max_length=longest)
        trainer.fit(module, datamodule=data)
    figures = {"tokens": sum(computed[warm:]), "inside": inside[warm:]}
    if job["profile"]:
        figures["profile"] = operator_shares(profiler, ends[-1] - ends[warm - 1])
    return figures


def operator_shares(profiler, seconds):
    """Of the time, without that of the operators they call. Threads overlap, so the sum can be over 1."""
    own = {event.key: event.self_device_time_total or event.self_cpu_time_total for event in profiler.key_averages()}
    return {name: own[name] / 1e6 / seconds for name in sorted(own, key=own.get, reverse=True)[:20]}


def peer_steps(job, rows, ends, library, attention=None, batch=8, by_length=False, compile=False, **settings):
    import torch  # noqa: F401 (before sftlib, so that the peer's threads wait as they do by default)

    from sftlib.distributed.hardware import tune_allocator

    tune_allocator(returns_memory=False)

    def count(_layer, inputs):
        computed[len(ends) >= job["warm_steps"]] += inputs[0].numel()

    computed, untimed, precision = [0, 0], job["warm_steps"] * job["batch"], job["precision"]
    model = peers.load_model(job["model"], precision=precision, lora=job["lora"], attention=attention, compile=compile)
    model.get_input_embeddings().register_forward_pre_hook(count)
    if by_length:  # the best that grouping by length can do, with the same rows in the timed steps
        rows = [
            row for part in (rows[:untimed], rows[untimed:]) for row in sorted(part, key=lambda row: -length_of(row))
        ]
    settings |= {
        "precision": precision,
        "step": job["batch"],
        "batch": math.gcd(batch, job["batch"]),
    }  # no step is ragged
    peers.train(library, model, job["model"], rows, lambda: end_step(ends), **settings)
    return {"tokens": computed[1]}


def main():
    job, ends = json.loads(sys.argv[1]), []
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    with busy_process() if job["settings"].pop("busy", False) else nullcontext():
        figures = (peer_steps if "library" in job["settings"] else sftlib_steps)(job, rows, ends, **job["settings"])

    import torch

    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures |= {"ends": ends, "memory": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host}
    print("\nFIGURES " + json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
