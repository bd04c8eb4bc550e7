"""F1 after `--shuffle groups` against `--shuffle examples`, at equal examples and at equal time.

A seed draws the training questions and the scored ones, and its three runs share them. Each run's model and figures are
kept in --folder, and what is there is not repeated. So it can be stopped, shared out by seed, or scored again.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

RUNS = {"groups": "`groups`", "examples": "`examples`, as many", "brief": "`examples`, as long"}


def train(options, folder, seed, shuffle, steps=None):
    import lightning
    import torch

    import sftlib

    # The process's own time is not lengthened by other jobs on the same cores.
    now = time.perf_counter if torch.cuda.is_available() else lambda: time.process_time() / torch.get_num_threads()

    class Clock(lightning.Callback):
        def on_train_start(self, *_):
            self.seconds = -now()

        def on_train_end(self, *_):
            self.seconds += now()

    clock, quiet = Clock(), dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(strategy=sftlib.make_strategy("single"), callbacks=[clock], max_epochs=-1, **quiet)
    data = sftlib.SFTDataModule(options.squad, max_train=options.examples, max_steps=steps, seed=seed, shuffle=shuffle)
    trainer.fit(sftlib.CausalLMModule(options.model, threads=options.threads), datamodule=data)
    trainer.save_checkpoint(folder / "model", weights_only=True)
    return {"steps": trainer.global_step, "seconds": clock.seconds}


def score(options, folder, seed):
    from sftlib import load_model
    from sftlib.data.corpus.prepare import prepare_evaluation
    from sftlib.evaluation.evaluator import Evaluator
    from sftlib.evaluation.scores import totals
    from sftlib.settings.data import DataSettings
    from sftlib.settings.run import ScoringSettings

    model = load_model(str(folder / "model"), threads=options.threads)
    dataset = prepare_evaluation(DataSettings((options.xquad,), max_val=options.questions), model.encoder, seed)
    evaluator = Evaluator.of(dataset, ScoringSettings())
    return totals(evaluator.predict(model.generator_for([prompt.prompt_ids for prompt in evaluator.prompts])))


def once(path, work, *arguments):
    if not path.exists():
        figures = work(*arguments)
        path.write_text(json.dumps(figures))
    return json.loads(path.read_text())


def three_runs(options, seed):
    found = {}
    for name in RUNS:
        folder, steps = options.folder / f"{options.examples}-{seed}-{name}", None
        folder.mkdir(parents=True, exist_ok=True)
        if name == "brief":
            steps = max(1, round(found["groups"]["seconds"] / found["examples"]["seconds"] * found["groups"]["steps"]))
        shuffle = "groups" if name == "groups" else "examples"
        found[name] = once(folder / "trained.json", train, options, folder, seed, shuffle, steps)
        found[name] |= once(folder / f"scored-{options.questions}.json", score, options, folder, seed)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--squad", default="rajpurkar/squad")
    parser.add_argument("--xquad", default="google/xquad:xquad.en")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--examples", type=int, default=960, help="to train on")
    parser.add_argument("--questions", type=int, default=0, help="to score; 0 is all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--folder", type=Path, default=Path("runs/shuffle"))
    options = parser.parse_args()
    seeds = [three_runs(options, seed) for seed in options.seeds]
    print("| `--shuffle` | Steps | Seconds | F1 of each seed | Mean F1 |\n|---|---|---|---|---|")
    for name, title in RUNS.items():
        steps, seconds, f1 = (statistics.mean(runs[name][key] for runs in seeds) for key in ("steps", "seconds", "f1"))
        each = ", ".join(f"{runs[name]['f1']:.1f}" for runs in seeds)
        print(f"| {title} | {steps:.3g} | {seconds:.0f} | {each} | {f1:.1f} |")


if __name__ == "__main__":
    main()
