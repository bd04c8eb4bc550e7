"""What a teacher and DPO do to F1 on SQuAD, and DPO's learning rate.

`teacher` tunes the larger model, and then the smaller one with and without it. `dpo` tunes the smaller one, makes pairs
of the right answer and its own wrong one, and trains on those at several rates. Figures are kept in --folder, and what
is there is not repeated.
"""

import argparse
import json
import time
from pathlib import Path

import sftlib  # isort: skip (before torch, as in the command)

import lightning

from sftlib.data.corpus.examples import examples
from sftlib.evaluation.scores import squad_scores
from sftlib.settings.data import DataSettings
from sftlib.settings.inference import GenerationSettings

QUIET = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger"), False)
ANSWER_TOKENS = 24
PAIRS_A_STEP = 16


def tuned(options, name, model, data, keeps=False, **settings):
    """The figures of one run. If it `keeps` its model, that is in the folder of its name."""
    path = options.folder / f"{name}.json"
    if not path.exists():
        module = sftlib.CausalLMModule(model, threads=options.threads, compile=False, max_new_tokens=0, **settings)
        trainer = lightning.Trainer(strategy=sftlib.make_strategy("single"), num_sanity_val_steps=0, **QUIET)
        started = time.process_time()
        trainer.fit(module, datamodule=data)
        figures = module.last_metrics | {"seconds": time.process_time() - started}
        scored = sftlib.load_model(module).evaluate(
            options.xquad, max_val=options.questions, max_new_tokens=ANSWER_TOKENS
        )
        options.folder.mkdir(parents=True, exist_ok=True)
        if keeps:
            module.save_pretrained(options.folder / name)
        path.write_text(json.dumps(figures | {"f1": scored["f1"]}))
    return json.loads(path.read_text())


def on_squad(options, name, model, seed, count, **settings):
    return tuned(options, name, model, sftlib.SFTDataModule(options.squad, max_train=count, seed=seed), **settings)


def teacher(options):
    found = on_squad(options, "teacher", options.teacher, 0, options.examples, keeps=True)
    lines = [f"The teacher has an F1 of {found['f1']:.1f}.", "| Student | Seed | F1 | Seconds |", "|---|---|---|---|"]
    for seed in options.seeds:
        for name, settings in {"alone": {"keeps": True}, "taught": {"teacher": options.folder / "teacher"}}.items():
            found = on_squad(options, f"{name}-{seed}", options.model, seed, options.examples, **settings)
            lines.append(f"| {name} | {seed} | {found['f1']:.1f} | {found['seconds']:.0f} |")
    print("\n".join(lines))


def wrong_answers(options, folder):
    """Pairs for the questions on which the model's answer has an F1 below 50."""
    path = options.folder / "pairs.jsonl"
    if not path.exists():
        asked = list(examples(DataSettings((options.squad,), max_val=options.asked), seed=100))
        model, rows = sftlib.load_model(folder, threads=options.threads), []
        replies = model.replies(asked, GenerationSettings(max_new_tokens=ANSWER_TOKENS))
        for example, reply in zip(asked, replies, strict=True):
            if reply and squad_scores(reply, example.references)["f1"] < 50:
                row = {"context": example.passage, "question": example.prompt}
                rows.append(row | {"chosen": example.response, "rejected": reply})
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def dpo(options):
    name = f"alone-{options.seeds[0]}"
    start = on_squad(options, name, options.model, options.seeds[0], options.examples, keeps=True)
    pairs = wrong_answers(options, options.folder / name)
    lines = ["| LoRA's rank | Rate | Validation loss | Preference accuracy | F1 |", "|---" * 5 + "|"]
    lines.append(f"| | Before | 0.693 | 50.0 | {start['f1']:.1f} |")
    for rank, lr in [*((None, lr) for lr in options.rates), *((16, lr) for lr in options.lora_rates)]:
        data = sftlib.SFTDataModule(pairs, val_fraction=0.25, global_batch_size=PAIRS_A_STEP)
        found = tuned(options, f"dpo-{rank}-{lr:g}", options.folder / name, data, lr=lr, lora_r=rank)
        figures = f"{found['val_loss']:.3f} | {found['preference_accuracy']:.1f} | {found['f1']:.1f}"
        lines.append(f"| {rank or ''} | {lr:g} | {figures} |")
    print("\n".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["teacher", "dpo"])
    parser.add_argument("--squad", default="rajpurkar/squad")
    parser.add_argument("--xquad", default="google/xquad:xquad.en")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--examples", type=int, default=384, help="questions to tune on")
    parser.add_argument("--asked", type=int, default=640, help="questions to make pairs from")
    parser.add_argument("--questions", type=int, default=400, help="to score; 0 is all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-5, 3e-5, 1e-4])
    parser.add_argument("--lora-rates", type=float, nargs="*", default=[3e-4, 9e-4, 3e-3])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--folder", type=Path, default=Path("runs/objectives"))
    options = parser.parse_args()
    {"teacher": teacher, "dpo": dpo}[options.part](options)


if __name__ == "__main__":
    main()
