"""The mean validation loss of short LoRA runs on Banking77, round the default rate and alpha.

Results are kept in --folder, and are not made again. So it can be stopped, or shared out by model.
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path

import sftlib  # isort: skip (before torch, as in the command)

import lightning
from transformers import AutoConfig

from sftlib.optim.optimizer import default_lr
from sftlib.settings.model import LORA_ALPHA

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def validation_loss(options, model, rank, alpha, lr, seed):
    path = options.folder / f"{Path(model).name}-{rank}-{alpha:g}-{lr:g}-{options.examples}-{seed}.json"
    if not path.exists():
        sizes = {"max_train": options.examples, "max_val": options.validated, "global_batch_size": 8}
        columns = {"prompt_column": "text", "response_column": "category"}
        data = sftlib.SFTDataModule(options.train, val_data=options.test, seed=seed, **columns, **sizes)
        lora = {"lora_r": rank, "lora_alpha": alpha, "lr": lr}
        module = sftlib.CausalLMModule(model, max_new_tokens=0, threads=options.threads, **lora)
        trainer = lightning.Trainer(strategy=sftlib.make_strategy("single"), num_sanity_val_steps=0, **QUIET)
        trainer.fit(module, datamodule=data)
        options.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(float(trainer.callback_metrics["val_loss"])))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="a table with the columns text and category")
    parser.add_argument("--test", required=True)
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--rates", nargs="+", type=float, default=[0.001, 0.003, 0.009])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--examples", type=int, default=384, help="to train on")
    parser.add_argument("--validated", type=int, default=150, help="examples to validate on")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--folder", type=Path, default=Path("runs/lora-rates"))
    options = parser.parse_args()
    lines = [
        f"| Model | Rank | Alpha | {' | '.join(map(str, options.rates))} |",
        "|---" * (3 + len(options.rates)) + "|",
    ]
    for model, rank in itertools.product(options.models, options.ranks):
        default = default_lr(AutoConfig.from_pretrained(model).hidden_size, "adamw", is_lora=True)
        for alpha in dict.fromkeys((LORA_ALPHA, 2 * rank)):
            cells = [Path(model).name, str(rank), str(alpha)]
            for lr in options.rates:
                is_far = (alpha > LORA_ALPHA and lr > default) or (alpha < LORA_ALPHA and lr < default / 2)
                losses = (validation_loss(options, model, rank, alpha, lr, seed) for seed in options.seeds)
                loss = "" if is_far else f"{statistics.mean(losses):.3f}"
                cells.append(f"**{loss}**" if (alpha, lr) == (LORA_ALPHA, default) else loss)
            lines.append(f"| {' | '.join(cells)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
