"""Train with transformers' Trainer or one of TRL's, on the token ids and the update that sftlib gets."""

import tempfile

RATE, LORA_R = 1e-4, 16


def load_model(name, *, precision, lora, attention=None, compile=False):
    import peft
    import torch
    import transformers

    dtype = torch.bfloat16 if lora and precision == "bf16" else torch.float32  # of a frozen base, as in sftlib
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation=attention, device_map=device, use_kernels=False
    )
    for block in model.modules():  # `torch_compile=True` would compile each layer anew
        if compile and isinstance(block, transformers.GradientCheckpointingLayer):
            block.compile(dynamic=True)
    if compile:
        model.loss_function = torch.compile(model.loss_function, dynamic=True)
    if not lora:
        return model
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA_R, lora_alpha=2 * LORA_R, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def train(library, model, name, rows, on_step_end, *, precision, step, batch, **settings):
    """One pass over `rows` in their order, `step` of them to an update and `batch` to a forward pass."""
    import datasets
    import torch
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            on_step_end()

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    labelled = datasets.Dataset.from_list(list(map(_as_pair if library == "DPOTrainer" else _labelled, rows)))
    settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": step // batch}
    settings |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    settings |= {"learning_rate": RATE, "optim": "adamw_torch_fused"}
    settings |= {"bf16": precision == "bf16", "fp16": precision == "fp16"}
    settings |= {"use_cpu": not torch.cuda.is_available(), "save_strategy": "no", "report_to": []}
    with tempfile.TemporaryDirectory() as folder:
        if library == "DPOTrainer":
            import trl

            class Tokenized(trl.DPOTrainer):
                def _prepare_dataset(self, dataset, *_):
                    return dataset

            config = trl.DPOConfig(folder, max_length=None, precompute_ref_log_probs=True, **settings)
            trainer = Tokenized(model, None, config, None, labelled, processing_class=tokenizer, callbacks=[Clock()])
        elif library == "TRL":
            import trl

            config = trl.SFTConfig(folder, max_length=None, **settings)
            trainer = trl.SFTTrainer(model, config, None, labelled, processing_class=tokenizer, callbacks=[Clock()])
        else:
            config, collator = transformers.TrainingArguments(folder, **settings), transformers.DataCollatorForSeq2Seq
            trainer = transformers.Trainer(model, config, collator(tokenizer), labelled, callbacks=[Clock()])
        trainer.train()


def _labelled(row):
    ids, mask = row["input_ids"], row["loss_mask"]
    return {
        "input_ids": ids,
        "labels": [token if is_target else -100 for token, is_target in zip(ids, mask, strict=True)],
    }


def _as_pair(row):
    start = row["chosen"]["loss_mask"].index(1)
    replies = {f"{side}_ids": sequence["input_ids"][start:] for side, sequence in row.items()}
    return replies | {"prompt_ids": row["chosen"]["input_ids"][:start]}
