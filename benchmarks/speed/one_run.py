"""Train one contender in this process, and print its figures as JSON: one_run.py JOB_AS_JSON

Every contender gets the same token ids and loss masks, as many examples a step, fp32 master weights, one precision,
fused AdamW, clipping and sftlib's settings of the allocator. The first steps are for warming up, and are not timed.
"""

import json
import math
import resource
import sys
import tempfile
import time
from pathlib import Path

import peers
import psutil
from peers import LORA_R, RATE


def timed(job, ends):
    return ends[-1] - ends[job["warm_steps"] - 1]


def sftlib_steps(job, rows, ends, **settings):
    from sftlib import CausalLMModule, SFTDataModule, make_strategy  # isort: skip (before torch, as in the command)

    import lightning
    import torch

    class Clock(lightning.Callback):
        def on_train_batch_start(self, *_):
            self.entered = time.perf_counter()

        def on_before_optimizer_step(self, trainer, module, optimizer):
            if not ends:
                optimizer.register_step_post_hook(self.left)

        def left(self, *_):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            inside.append(time.perf_counter() - self.entered)

        def on_train_batch_end(self, trainer, module, *_):
            computed.append(module.last_metrics["computed_tokens"])
            ends.append(time.time())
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
        longest = max(len(row["input_ids"]) for row in rows)
        data = SFTDataModule(rows, global_batch_size=job["batch"], shuffle="none", max_length=longest)
        trainer.fit(module, datamodule=data)
    figures = {"tokens": sum(computed[warm:]), "outside": 1 - sum(inside[warm:]) / timed(job, ends)}
    if job["profile"]:
        figures["profile"] = operator_shares(profiler, timed(job, ends))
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
            row
            for part in (rows[:untimed], rows[untimed:])
            for row in sorted(part, key=lambda row: -len(row["input_ids"]))
        ]
    settings |= {
        "precision": precision,
        "step": job["batch"],
        "batch": math.gcd(batch, job["batch"]),
    }  # no step is ragged
    peers.train(library, model, job["model"], rows, lambda: ends.append(time.time()), **settings)
    return {"tokens": computed[1]}


def main():
    job, ends = json.loads(sys.argv[1]), []
    rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
    figures = (peer_steps if "library" in job["settings"] else sftlib_steps)(job, rows, ends, **job["settings"])

    import torch

    seconds, on_host = timed(job, ends), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures |= {
        "speed": (len(rows) - job["warm_steps"] * job["batch"]) / seconds,
        "tokens_per_second": figures.pop("tokens") / seconds,
        "memory": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host,
        "start": ends[0] - psutil.Process().create_time(),
    }
    print("\nFIGURES " + json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
