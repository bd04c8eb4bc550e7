"""The record of a live run that a checkpoint keeps, and that a resume is compared with."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from sftlib.checkpoint.record import RunRecord, fingerprint, flat_config
from sftlib.data import plan

if TYPE_CHECKING:
    from sftlib.lightning.module import CausalLMModule


def record_of(module: "CausalLMModule") -> RunRecord:
    data, settings, strategy = module.data, module.settings, module.strategy
    corpus, step = data.prepared.train, module.trainer.global_step
    schedule = {key.replace("_", "-"): value for key, value in asdict(module.schedule).items()}
    return RunRecord(
        identity={
            "the tokenizer's fingerprint": fingerprint(data.encoder.tokenizer.get_vocab()),
            "--seed": data.settings.seed,
            "--global-batch-size": data.settings.global_batch_size,
            "--shuffle": data.settings.shuffle,
            "group_size": data.settings.group_size,
            "the step plan's version": plan.VERSION,
            "the training data": f"{len(corpus):,} examples with fingerprint {corpus.fingerprint[:16]}",
            "--optimizer": settings.optimizer,
        },
        model_config=flat_config(module.model.config),
        tuning={"the number of steps": schedule.pop("steps"), "min_lr": schedule.pop("min-lr")}
        | {f"--{key}": value for key, value in schedule.items()}
        | {"--weight-decay": settings.weight_decay, "--grad-clip": settings.grad_clip}
        | {"betas": list(settings.betas), "eps": settings.eps},
        layout={
            "--strategy": strategy.name,
            "the number of ranks": strategy.world_size,
            "the device": module.device.type,
        },
        choices={f"--{name.replace('_', '-')}": value for name, value in module.choices.items()},
        position={
            "lr": module.trainer.optimizers[0].param_groups[0]["lr"] if module.trainer.optimizers else None,
            "examples": fingerprint(data.plan.examples(step).tolist()),
            "skipped_in_a_row": module.skipped_in_a_row,
        },
    )
