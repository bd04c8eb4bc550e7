"""Examples a second of sftlib and of its peers, on the same model, examples, batch, precision and optimizer.

Each contender runs in a process of its own, and they take turns. It trains one step to warm up, and then one epoch
of `--steps` steps, which is timed from the start of the first to the end of the last. The peers are given the token
ids that sftlib trains on, so none of the time is tokenizing.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time

BATCH, RATE = 32, 1e-4
CONTENDERS = {
    "sftlib": {},
    "sftlib, flat": {"packing": "flat"},
    "Trainer, eager, batches of 2": {"attention": "eager", "batch": 2},
    "Trainer, eager, batches of 4": {"attention": "eager", "batch": 4},
    "Trainer, sdpa, batches of 8": {"attention": "sdpa", "batch": 8},
}


def time_sftlib(options, examples, packing="auto"):
    import lightning

    import sftlib

    class Clock(lightning.Callback):
        def on_train_start(self, *_):
            self.started = time.perf_counter()

        def on_train_end(self, *_):
            self.seconds = time.perf_counter() - self.started

    clock = Clock()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        strategy=sftlib.make_strategy("single"), callbacks=[clock], limit_val_batches=0, **quiet
    )
    module = sftlib.CausalLMModule(options.model, lr=RATE, precision=options.precision, packing=packing)
    trainer.fit(module, datamodule=sftlib.SFTDataModule(options.data, max_train=examples, global_batch_size=BATCH))
    return clock.seconds


def time_trainer(options, examples, attention, batch):
    import torch
    import transformers

    command = [sys.executable, "-m", "sftlib", "data", "--json", "--model", options.model, "--data", options.data]
    lines = subprocess.run([*command, f"--max-train={examples}"], capture_output=True, check=True).stdout.splitlines()
    rows = []
    for sequence in (sequence for line in lines for sequence in json.loads(line)["sequences"]):
        ids, mask = sequence["input_ids"], sequence["loss_mask"]
        rows.append({"input_ids": ids, "labels": [i if target else -100 for i, target in zip(ids, mask, strict=True)]})

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_epoch_end(self, *_, **__):
            self.seconds = time.perf_counter() - self.started

    clock, tokenizer = Clock(), transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation=attention
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=BATCH // batch,
            train_sampling_strategy="group_by_length",
            num_train_epochs=1,
            learning_rate=RATE,
            optim="adamw_torch_fused",
            bf16=options.precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(model, arguments, collator, rows, callbacks=[clock]).train()
    return clock.seconds


def measure(options):
    import gc

    import torch

    run = time_sftlib if options.only.startswith("sftlib") else time_trainer
    run(options, BATCH, **CONTENDERS[options.only])
    gc.collect()
    seconds = run(options, BATCH * options.steps, **CONTENDERS[options.only])
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    memory = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host
    print("\n" + json.dumps({"speed": BATCH * options.steps / seconds, "memory": memory}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return measure(options)
    results = {name: [] for name in options.contenders}
    for name in options.contenders * options.rounds:
        done = subprocess.run([sys.executable, *sys.argv, "--only", name], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{name} failed:\n{done.stderr}")
        results[name].append(json.loads(done.stdout.splitlines()[-1]))
        print(name, results[name][-1], file=sys.stderr, flush=True)
    speeds = {name: statistics.median(run["speed"] for run in found) for name, found in results.items()}
    fastest_peer = max((speed for name, speed in speeds.items() if not name.startswith("sftlib")), default=float("nan"))
    print("| Contender | Examples a second | Against the fastest peer | Peak memory |\n|---|---|---|---|")
    for name, speed in speeds.items():
        memory = max(run["memory"] for run in results[name]) / 1e9
        print(f"| {name} | {speed:.2f} | {speed / fastest_peer:.1f}x | {memory:.1f} GB |")


if __name__ == "__main__":
    main()
