"""Time tree, flat and padded packing on this machine's device, with a random model and random text: no network.

Each step has passages of 160 tokens with 5 questions of 20, as SQuAD has. The model has the shape of SmolLM2-135M.
"""

import argparse
import contextlib
import io
import logging
import random
import statistics
import tempfile

import lightning
import transformers
from tokenizers import Tokenizer, models

import sftlib
from sftlib.console import hide_import_noise

VOCABULARY, WARM_STEPS = 49_152, 2
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


class Rows(lightning.Callback):
    def __init__(self):
        self.rows = []

    def on_train_batch_end(self, trainer, module, *_):
        self.rows.append(module.last_metrics)


def examples(count):
    rng = random.Random(0)
    for number in range(count):
        if number % 5 == 0:
            passage = rng.choices(range(VOCABULARY), k=160)
        ids = passage + rng.choices(range(VOCABULARY), k=rng.randint(15, 25))
        yield {"input_ids": ids, "loss_mask": [0] * (len(ids) - 5) + [1] * 5}


def measure(folder, packing, options):
    rows = list(examples(options.batch * (WARM_STEPS + options.steps)))
    module, watch = sftlib.CausalLMModule(folder, packing=packing, compile=options.compile), Rows()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(strategy=sftlib.make_strategy("single"), callbacks=[watch], max_epochs=-1, **quiet)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(module, datamodule=sftlib.SFTDataModule(rows, global_batch_size=options.batch, shuffle="none"))
    speed = statistics.median(row["examples"] / row["seconds"] for row in watch.rows[WARM_STEPS:])
    kernel = module.network.kernels.get(packing)
    return f"{module.device.type} | {kernel.name if kernel else 'dense'} | {speed:,.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=160)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    hide_import_noise()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=options.layers, **SHAPE)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCABULARY)}, "0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)
        print("| Packing | Device | Attention | Examples a second |\n|---|---|---|---|")
        for packing in ("tree", "flat", "none"):
            print(f"| {packing} | {measure(folder, packing, options)} |", flush=True)


if __name__ == "__main__":
    main()
