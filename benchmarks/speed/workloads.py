"""What is trained on, and the settings that each library is tried with."""

WARM_STEPS = 2  # the first allocates the optimizer's state, and the second its activations beside that
CHAT_TEMPLATE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_WORDS = 400  # over 500 tokens
TITLES = {"squad": "SQuAD", "lora": "SQuAD with LoRA", "chat": "Chat with a long system prompt", "gsm8k": "GSM8K"}

_GROUPED = {"by_length": True, "gradient_checkpointing": False}
CONTENDERS = {
    "sftlib": {},
    "sftlib, flat": {"packing": "flat"},
    "sftlib, compiled": {"compile": True},
    "sftlib, 1 thread": {"threads": 1},
    "sftlib, DDP on 2 ranks": {"threads": 1, "strategy": "ddp"},
    "sftlib, FSDP2 on 2 ranks": {"threads": 1, "strategy": "fsdp2"},
}
for _library in ("Trainer", "TRL"):
    CONTENDERS[f"{_library}, defaults"] = {"library": _library}
    for _attention in ("eager", "sdpa"):
        for _batch in (1, 2, 4, 8, 32):
            _tuned = {"library": _library, "attention": _attention, "batch": _batch} | _GROUPED
            CONTENDERS[f"{_library}, {_attention}, {_batch}"] = _tuned
            CONTENDERS[f"{_library}, {_attention}, {_batch}, compiled"] = _tuned | {"torch_compile": True}
            if _library == "TRL":
                CONTENDERS[f"TRL, {_attention}, {_batch}, packed"] = _tuned | {"padding_free": True}


def token_rows(workload, options):
    """The examples of the first steps that sftlib takes through the whole data set, in their order."""
    if workload == "chat":
        return _first_steps(options, list(_chats(options)), chat_template=CHAT_TEMPLATE)[0]
    return _first_steps(options, options.gsm8k if workload == "gsm8k" else options.squad)[0]


def _first_steps(options, source, **settings):
    from sftlib import CausalLMModule, SFTDataModule

    data = SFTDataModule(source, **settings)
    data.prepare_for(CausalLMModule(options.model).source)
    examples = [example for step in range(WARM_STEPS + options.steps) for example in data.plan.examples(step)]
    sequences = [sequence for example in examples for sequence in data.prepared.train.sequences(example)]
    rows = [{"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()} for ids, mask in sequences]
    return rows, data.encoder.tokenizer


def _chats(options):
    """SQuAD's questions and answers as turns, under one system prompt that is made of its passages."""
    rows, tokenizer = _first_steps(options, options.squad, prompt_style="plain")
    texts = [tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in rows]
    passages = dict.fromkeys(text.rpartition(" Question: ")[0].removeprefix("Context: ") for text in texts)
    system = " ".join(" ".join(passages).split()[:SYSTEM_WORDS])
    for text in texts:
        question, _, answer = text.rpartition(" Question: ")[2].partition(" Answer: ")
        turns = {"system": system, "user": question, "assistant": answer}
        yield {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
