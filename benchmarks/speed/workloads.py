"""What is trained on."""

import random

import numpy as np

from sftlib.data.batching.tree import tree_size
from sftlib.data.corpus.examples import examples
from sftlib.settings.data import DataSettings

BATCH = 32
CHAT_TEMPLATE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_WORDS = 400  # over 500 tokens
STEPS_SEEN = 100  # that the typical ones are chosen from
PAPER_TOKENS = range(2000, 4001)
PAPERS, QUESTIONS = 2, 6  # in a step, and on each of them
CHAT_PAIRS = 8  # in a step, which have as many tokens as 64 questions
PAPER_STEPS = 115  # of an epoch over the 1,380 questions of COVID-QA
WORKLOADS = {
    "squad": "SQuAD",
    "lora": "SQuAD with LoRA",
    "chats": "SQuAD as shuffled chats",
    "chat": "Chat with a long system prompt",
    "papers": "Questions on long papers",
    "gsm8k": "GSM8K",
    "dpo": "DPO on chats",
    "dpo-squad": "DPO on SQuAD",
}
TITLES = WORKLOADS | {"search": "The search on SQuAD"}


def batch_of(workload):
    return {"papers": PAPERS * QUESTIONS, "dpo": CHAT_PAIRS}.get(workload, BATCH)


def source_of(workload, options):
    return {"gsm8k": options.gsm8k, "papers": options.papers, "dpo": options.preferences}.get(workload, options.squad)


def token_rows(workload, options):
    """The warm-up steps' rows, then the timed steps'.

    With them come the tokens that a whole run could compile for, and the share of a step's tokens that its tree has.
    """
    batch = batch_of(workload)
    if workload == "chat":
        rows, data = _typical_steps(options, list(_chats(options)), chat_template=CHAT_TEMPLATE)
        run_tokens = 0  # there are only as many chats as are timed
    elif workload == "chats":
        rows, data = _typical_steps(options, shuffled_chats(options.squad), chat_template=CHAT_TEMPLATE)
        run_tokens = tree_size(data.step_source.sequences(0)) * data.steps
    elif workload == "dpo":
        rows, data = _typical_steps(options, options.preferences, batch, chat_template=CHAT_TEMPLATE, overlong="skip")
        run_tokens = tree_size(data.step_source.sequences(0)) * data.steps
    elif workload == "dpo-squad":
        rows, data = _typical_steps(options, _right_and_wrong(options.squad))
        run_tokens = tree_size(data.step_source.sequences(0)) * data.steps
    elif workload == "papers":
        papers = paper_rows(options.papers, options.model)
        papers *= 1 + (options.warm_steps + options.steps) * batch // len(papers)  # there are few
        rows, data = _typical_steps(options, papers, batch, shuffle="none", max_length=PAPER_TOKENS.stop)
        run_tokens = tree_size(data.step_source.sequences(0)) * PAPER_STEPS
    else:
        rows, data = _typical_steps(options, source_of(workload, options))
        run_tokens = tree_size(data.step_source.sequences(0)) * data.steps
    whole = set(np.linspace(0, batch - 1, options.warm_rows).astype(int))
    for number in range(options.warm_steps * batch):
        if number % batch not in whole:
            rows[number] = _shortest(rows[number])
    steps = [data.step_source.sequences(step) for step in range(options.warm_steps + options.steps)]
    tree_share = sum(map(tree_size, steps)) / sum(len(ids) for step in steps for ids, _ in step)
    return rows, {"run_tokens": run_tokens, "tree_share": tree_share}


def _shortest(row):
    if "chosen" in row:
        return {side: {"input_ids": [1, token], "loss_mask": [0, 1]} for token, side in enumerate(row, 2)}
    return {"input_ids": row["input_ids"][-2:], "loss_mask": [0, 1]}


def _right_and_wrong(source):
    """Each question with its answer, and with as many words from elsewhere in its passage."""
    rows, draws = [], random.Random(0)
    for example in examples(DataSettings((source,)), 0):
        words, length = example.passage.split(), len(example.response.split())
        wrong = " ".join(words[draws.randrange(max(1, len(words) - length)) :][:length])
        rows.append({"context": example.passage, "question": example.prompt, "chosen": example.response})
        rows[-1]["rejected"] = wrong
    return rows


def shuffled_chats(source, count=0, seed=0):
    """Each question of so many (0 is all) as a chat, with its passage as the system prompt, in a random order."""
    chats = []
    for example in examples(DataSettings((source,), max_val=count), seed):
        turns = {"system": example.passage, "user": example.prompt, "assistant": example.response}
        chats.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    random.Random(seed).shuffle(chats)
    return chats


def paper_rows(source, model):
    """The first questions on each paper that has enough of them, and the right length."""
    from sftlib import CausalLMModule, SFTDataModule

    data = SFTDataModule(source, max_length=PAPER_TOKENS[-1], overlong="skip")
    data.prepare_for(CausalLMModule(model).holder.source)
    dataset, rows = data.prepared.train, []
    for paper in np.unique(dataset.groups):
        questions = np.flatnonzero((dataset.groups == paper) & (dataset.lengths >= PAPER_TOKENS.start))
        if len(questions) >= QUESTIONS:
            rows += [_as_row(*dataset.sequences(index)[0]) for index in questions[:QUESTIONS]]
    return rows


def _as_row(ids, mask):
    return {"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()}


def _typical_steps(options, source, batch=BATCH, **settings):
    """Of sftlib's first steps, those nearest their mean in tokens and in tokens once shared. The nearest come last."""
    from sftlib import CausalLMModule, SFTDataModule

    data, wanted = SFTDataModule(source, global_batch_size=batch, **settings), options.warm_steps + options.steps
    data.prepare_for(CausalLMModule(options.model).holder.source)
    dataset = data.prepared.train
    if len(dataset) < wanted * batch:
        raise SystemExit(f"{len(dataset)} examples do not fill {wanted} steps; lower --steps")
    steps = [data.step_source.sequences(step) for step in range(min(max(STEPS_SEEN, wanted), len(dataset) // batch))]
    sizes = np.array([(sum(len(ids) for ids, _ in step), tree_size(step)) for step in steps])
    nearest = np.abs(sizes / sizes.mean(0) - 1).sum(1).argsort(kind="stable")[:wanted][::-1]
    rows = [_as_row(*sequence) for step in nearest for sequence in steps[step]]
    if dataset.has_preferences:
        rows = [{"chosen": chosen, "rejected": other} for chosen, other in zip(rows[::2], rows[1::2], strict=True)]
    return rows, data


def _chats(options):
    """SQuAD's questions and answers as turns, under one system prompt that is made of its passages."""
    rows, data = _typical_steps(options, options.squad, prompt_style="plain")
    texts = [data.encoder.tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in rows]
    passages = dict.fromkeys(text.rpartition(" Question: ")[0].removeprefix("Context: ") for text in texts)
    system = " ".join(" ".join(passages).split()[:SYSTEM_WORDS])
    for text in texts:
        question, _, answer = text.rpartition(" Question: ")[2].partition(" Answer: ")
        turns = {"system": system, "user": question, "assistant": answer}
        yield {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
