"""F1 after `--shuffle groups` against `--shuffle examples`, on SQuAD's questions as shuffled chats.

A seed draws the training questions and the scored ones, and its two runs share them. Figures are kept in --folder, and
what is there is not repeated. So it can be stopped, or shared out by seed.
"""

import argparse
import json
import statistics
from pathlib import Path

import sftlib  # isort: skip (before torch, as in the command)

import lightning
from speed.workloads import shuffled_chats

from sftlib.evaluation.scores import squad_scores

QUIET = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class CountTokens(lightning.Callback):
    computed = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.computed += module.last_metrics["computed_tokens"]


def train_and_score(options, seed, shuffle):
    tokens, module = CountTokens(), sftlib.CausalLMModule(options.model, threads=options.threads, compile=False)
    data = sftlib.SFTDataModule(shuffled_chats(options.squad, options.examples, seed), seed=seed, shuffle=shuffle)
    trainer = lightning.Trainer(strategy=sftlib.make_strategy("single"), callbacks=[tokens], logger=False, **QUIET)
    trainer.fit(module, datamodule=data)
    answers = sftlib.load_model(module).evaluate(shuffled_chats(options.xquad, options.questions, seed))["answers"]
    f1 = statistics.mean(squad_scores(answer["output"], answer["references"])["f1"] for answer in answers)
    return {"tokens": tokens.computed, "f1": f1}


def once(options, seed, shuffle):
    path = options.folder / f"{options.examples}-{options.questions}-{seed}-{shuffle}.json"
    if not path.exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(train_and_score(options, seed, shuffle)))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--squad", default="rajpurkar/squad")
    parser.add_argument("--xquad", default="google/xquad:xquad.en")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=960, help="to train on")
    parser.add_argument("--questions", type=int, default=0, help="to score; 0 is all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--folder", type=Path, default=Path("runs/shuffle"))
    options = parser.parse_args()
    found = {shuffle: [once(options, seed, shuffle) for seed in options.seeds] for shuffle in ("groups", "examples")}
    print("| `--shuffle` | Tokens computed | F1 of each seed | Mean F1 |\n|---|---|---|---|")
    for shuffle, runs in found.items():
        tokens, f1 = (statistics.mean(run[key] for run in runs) for key in ("tokens", "f1"))
        each = ", ".join(f"{run['f1']:.1f}" for run in runs)
        print(f"| `{shuffle}` | {tokens:,.0f} | {each} | {f1:.1f} |")


if __name__ == "__main__":
    main()
