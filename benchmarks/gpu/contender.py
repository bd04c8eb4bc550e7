"""One library on one model, in a process of its own: python -m benchmarks.gpu.contender JOB_AS_JSON

It first trains a model of two layers, which compiles its kernels, and says so. On a line of input it then trains the
whole model on each kind of work. It answers in lines of JSON; all that the libraries print goes to standard error.
"""

import contextlib
import gc
import json
import os
import statistics
import sys
import time
import traceback
from itertools import pairwise

import torch

from benchmarks.gpu import cases
from benchmarks.speed import peers
from sftlib.distributed.hardware import peak_memory
from sftlib.errors import first_line, is_out_of_memory
from sftlib.model.patches import import_bitsandbytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Sftlib:
    def __init__(self, job, shape, folder):
        self.job, self.shape, self.folder = job, shape, folder

    def train(self, rows, step, ends):
        import lightning

        import sftlib
        from sftlib.engine.memory.estimate import Estimator
        from sftlib.engine.memory.fit import MemoryCheck

        job, profiler = self.job, torch.profiler.profile()
        is_profiled = job["profile"] and len(rows) // step > cases.WARM_STEPS

        class Clock(lightning.Callback):
            def on_train_batch_end(self, trainer, *_):
                ends.append(now())
                if is_profiled and len(ends) == len(rows) // step - 1:
                    profiler.start()
                elif is_profiled and len(ends) == len(rows) // step:
                    profiler.stop()

        settings = {"lr": peers.RATE, "precision": job["precision"], "compile": job["compile"]}
        module = sftlib.CausalLMModule(self.folder, lora_r=peers.LORA_R if self.shape.lora else None, **settings)
        data = sftlib.SFTDataModule(rows, global_batch_size=step, shuffle="none", max_length=4096)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(strategy=sftlib.make_strategy("single"), callbacks=[Clock()], **quiet)
        trainer.fit(module, datamodule=data)
        if is_profiled:
            print(profiler.key_averages().table(sort_by=f"self_{DEVICE.type}_time_total", row_limit=40))
        microbatches = data.step_source.heaviest_microbatches(module.plan.packer, 1)
        fit = module.current_fit
        estimator = Estimator(fit.holder.source)
        check = MemoryCheck.of(
            fit.settings, estimator, data.step_source, fit.wrapper.parallel, fit.ranks, job["precision"]
        )
        estimate = estimator.footprint(check.setup, microbatches)
        return {
            "computed_tokens": module.last_metrics["computed_tokens"],
            "estimate": estimate.total - (estimate.runtime if DEVICE.type == "cuda" else 0),
            "setting": f"up to {module.plan.packer.micro_batch_tokens:,} tokens a micro-batch",
        }


class Peer:
    def __init__(self, job, shape, folder):
        self.job, self.shape, self.folder = job, shape, folder

    def train(self, rows, step, ends):
        """In the largest batches that fit, each step sorted by length so that there is next to no padding."""
        steps = [rows[start : start + step] for start in range(0, len(rows), step)]
        rows = [row for own in steps for row in sorted(own, key=lambda row: -len(row["input_ids"]))]
        batch = step
        while batch > 1 and batch * len(rows[0]["input_ids"]) > self.shape.peer_tokens:
            batch //= 2
        while not self._fits(rows, step, batch, ends):
            batch //= 2
            free_memory()
        computed = sum(batch * len(row["input_ids"]) for row in rows[:step:batch])
        return {"computed_tokens": computed, "setting": f"batches of {batch}"}

    def _fits(self, rows, step, batch, ends):
        job, on_gpu = self.job, DEVICE.type == "cuda"
        settings = {"gradient_checkpointing": False, "logging_nan_inf_filter": False, "disable_tqdm": True}
        settings |= {"dataloader_num_workers": 2 * on_gpu, "precision": job["precision"], "step": step, "batch": batch}
        ends.clear()
        try:
            options = {"precision": job["precision"], "lora": self.shape.lora, "compile": job["compile"]}
            model = peers.load_model(self.folder, attention="sdpa", **options)
            peers.train(job["library"], model, self.folder, rows, lambda: ends.append(now()), **settings)
        except RuntimeError as error:
            if batch == 1 or not is_out_of_memory(error):
                raise
            return False
        return True


def free_memory():
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def measure(job, shape, folder, work, steps):
    free_memory()
    rows, step, ends = cases.rows_of(work, shape, steps), cases.step_size(work, shape), []
    figures = (Sftlib if job["library"] == "sftlib" else Peer)(job, shape, folder).train(rows, step, ends)
    seconds = [after - before for before, after in pairwise(ends[cases.WARM_STEPS - 1 :])]
    if not seconds:
        return {}
    targets = sum(sum(row["loss_mask"]) for row in rows[:step])
    median = statistics.median(seconds)
    return figures | {
        "seconds": seconds,
        "tokens_per_second": sum(len(row["input_ids"]) for row in rows[:step]) / median,
        "operations_per_second": cases.operations(shape, figures["computed_tokens"], targets) / median,
        "memory": peak_memory(DEVICE),
    }


def main():
    job = json.loads(sys.argv[1])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import_bitsandbytes()
    torch._dynamo.config.recompile_limit = 64
    shape = cases.Shape(**job["shape"])
    for name in job["work"] if DEVICE.type == "cuda" else []:
        with contextlib.suppress(Exception):  # the whole model will fail alike, and that is reported
            measure(job, shape.shallow(), job["shallow_folder"], cases.WORK[name], 1)
    free_memory()
    print("ready", file=answers)
    sys.stdin.readline()
    for name in job["work"]:
        started = time.monotonic()
        try:
            figures = measure(job, shape, job["folder"], cases.WORK[name], cases.WARM_STEPS + cases.TIMED_STEPS)
        except Exception as error:
            traceback.print_exc()
            figures = {"failure": first_line(error)}
        print(json.dumps(figures | {"work": name, "took": time.monotonic() - started}), file=answers)
    sys.stdout.flush()
    os._exit(0)  # freeing everything in order takes seconds


if __name__ == "__main__":
    main()
