"""Hold real long texts to the plain loop: a step's gradient, and the tokens that it computes, at default settings.

The models are tiny and random, with a real tokenizer. The exit status is 1 if a step computes too much.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from transformers import AutoTokenizer

from benchmarks.speed.workloads import PAPERS, QUESTIONS, paper_rows
from sftlib import CausalLMModule, SFTDataModule
from tests import chats, reference, tiny
from tests.functional.test_sharing import train_plainly, tree_size
from tests.shrinking import shrunk_model

TURNS = 40
MOST_OF_TREE, MOST_OF_TOKENS = 1.5, 0.4  # that a step may compute, with trees and with forks


def first_step(source, model, **settings):
    data = SFTDataModule(source, **settings)
    data.prepare_for(CausalLMModule(model).holder.source)
    return data.step_source.sequences(0)


def reasoning_chat(path, model):
    """GSM8K's problems as the turns of one chat, with their working as the reasoning."""
    messages = []
    for row in map(json.loads, path.read_text().splitlines()[: TURNS // 2]):
        working, _, result = row["answer"].partition("####")
        messages += [chats.user(row["question"]), chats.assistant(result.strip(), reasoning_content=working.strip())]
    template = str(chats.TEMPLATES / "qwen3.jinja")
    return first_step([{"messages": messages}], model, chat_template=template, max_length=8192)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--papers", required=True, help="COVID-QA")
    parser.add_argument("--squad", required=True)
    parser.add_argument("--gsm8k", required=True, type=Path, help="as JSON lines")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", default="", help="the models whose names start so")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "initializer_range": 0.1}
    models = {
        "Llama": tiny.model("tied", **sizes),
        "Mistral, with a window of 512": tiny.model("window", sliding_window=512, **sizes),
        "Qwen3.5": shrunk_model("qwen3_5_text", **sizes),
        "Qwen3.5, checkpointed": shrunk_model("qwen3_5_text", **sizes),
    }
    rows = paper_rows(options.papers, options.tokenizer)[: PAPERS * QUESTIONS]
    long_texts = {
        "Papers": [reference.sequence(row["input_ids"], sum(row["loss_mask"])) for row in rows],
        "Chat": reasoning_chat(options.gsm8k, options.tokenizer),
    }
    passages = {"SQuAD": first_step(options.squad, options.tokenizer)}

    print("| Text | Model | Ranks | Tokens | Tree | Computed | Gradient's error |\n|---|---|---|---|---|---|---|")
    too_much = False
    for name, model in ((name, model) for name, model in models.items() if name.startswith(options.only)):
        settings = {"activation_checkpointing": name.endswith("checkpointed")}
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            for title, step in (passages if name.startswith("Qwen3.5") else long_texts).items():
                for strategy, ranks in (("single", 1), ("fsdp2", 2)):
                    found, size = train_plainly(folder, step, strategy, ranks, **settings)[0][0], tree_size(step)
                    computed, tokens = found["computed_tokens"], found["tokens"]
                    if title != "SQuAD":
                        too_much |= computed > MOST_OF_TREE * size
                    elif ranks == 1:  # under FSDP2 a pass costs more, so fewer short passages are worth a fork
                        too_much |= computed > MOST_OF_TOKENS * tokens
                    cells = [title, name, ranks, f"{tokens:,}", f"{size:,}", f"{computed:,}", f"{found['error']:.0e}"]
                    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return int(too_much)


if __name__ == "__main__":
    raise SystemExit(main())
