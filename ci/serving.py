"""Run tuned models in the programs that serve them: transformers 4.57, llama.cpp and Ollama, all on loopback.

With no --run it tunes SmolLM2-135M-Instruct for a few steps on the bundled sample, and checks that.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from sftlib import load_model
from sftlib.checkpoint.locate import exportable
from sftlib.checkpoint.portable import PROBES
from sftlib.data.corpus.examples import examples
from sftlib.data.encoding.prompt_format import as_messages
from sftlib.errors import SftlibError
from sftlib.serving.gguf import check_gguf
from sftlib.serving.llama_cpp import LlamaCpp, Server
from sftlib.settings.data import DataSettings

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", OLLAMA_NO_CLOUD="1")
TOKENS = 32  # of an answer
MOST_F1_APART = 1.5

IDS_AND_LOSS = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = [tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] for chat in json.load(sys.stdin)]
with torch.no_grad():
    loss = sum(model(torch.tensor([row]), labels=torch.tensor([row])).loss.item() for row in ids) / len(ids)
print(json.dumps([transformers.__version__, ids, loss]))
"""


def sftlib(*arguments) -> str:
    command = [sys.executable, "-m", "sftlib", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def in_both_transformers(folder: Path, tools: Path, rows: list) -> None:
    chats = [as_messages(row) for row in rows[:4]]
    chats += [[{"role": "user", "content": text}, {"role": "assistant", "content": text}] for text in PROBES]
    found = []
    for path in (str(tools / "transformers-4"), ""):
        command, environment = [sys.executable, "-c", IDS_AND_LOSS, folder], os.environ | {"PYTHONPATH": path}
        found.append(json.loads(subprocess.check_output(command, input=json.dumps(chats).encode(), env=environment)))
    (old, old_ids, old_loss), (new, new_ids, new_loss) = found
    print(f"Loss on {len(chats)} chats: {old_loss:.6f} in transformers {old}, {new_loss:.6f} in {new}")
    assert old.startswith("4.57") and old_ids == new_ids and abs(old_loss - new_loss) < 1e-4


@contextlib.contextmanager
def ollama(tools: Path, export: Path, scratch: Path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(scratch / "ollama"), "HOME": str(scratch)}
    program, server = tools / "ollama/bin/ollama", Server(f"http://{host}", "")
    with subprocess.Popen(
        [program, "serve"], env=environment, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as p:
        try:
            while subprocess.run([program, "list"], env=environment, capture_output=True).returncode:
                assert p.poll() is None, "Ollama did not start"
                time.sleep(0.2)
            create = [program, "create", "tuned", "--file", export / "Modelfile"]
            subprocess.run(create, env=environment, check=True, capture_output=True)
            yield server
        finally:
            p.terminate()


def ask_ollama(server: Server, model, row, threads: int) -> dict:
    """As a client would: with the turns alone, for the Modelfile's template to frame."""
    messages = as_messages(row)[:-1]
    if not model.encoder.template:
        messages = [{"role": "user", "content": model.encoder.prompt_text(row)}]
    options = {"num_predict": TOKENS, "num_thread": threads}
    return server.ask("api/chat", model="tuned", messages=messages, stream=False, options=options)


def f1(answers: list[str], rows: list, data: list, scratch: Path) -> float:
    (scratch / "answers.json").write_text(json.dumps({row.id: text for row, text in zip(rows, answers, strict=True)}))
    return json.loads(sftlib("evaluate", "--predictions", scratch / "answers.json", *data, "--json"))["f1"]


def require_code_for_code(file: Path, model) -> None:
    """Each 4-bit tensor is one that training rounded. Rows are sorted, as the converter reorders some."""
    trained = {np.sort(weight.detach().numpy(), axis=None).tobytes() for weight in model.wrapper.weights().values()}
    tensors = [one for one in gguf.GGUFReader(file).tensors if one.tensor_type == gguf.GGMLQuantizationType.Q4_0]
    for tensor in tensors:
        values = np.sort(gguf.dequantize(tensor.data, tensor.tensor_type), axis=None)
        assert any(np.array_equal(values, np.frombuffer(own, np.float32)) for own in trained), tensor.name
    print(f"All {len(tensors)} of the file's 4-bit tensors hold exactly the values that training saw.")


def spoiled_files_fail(file: Path, model, llama_cpp: LlamaCpp, rows: list, scratch: Path) -> None:
    word = model.encoder.tokenizer.encode(" the", add_special_tokens=False)[0]
    faults = {"tokenizes": {"tokenizer.ggml.pre": "llama-bpe"}, "stop": {"tokenizer.ggml.eos_token_id": word}}
    for phrase, metadata in faults.items():
        llama_cpp.quantize(file, scratch / "spoiled.gguf", "copy", metadata)
        try:
            check_gguf(scratch / "spoiled.gguf", model, llama_cpp, rows, print)
        except SftlibError as error:
            assert phrase in str(error), error
            print(f"With {metadata}: {error}")
        else:
            raise AssertionError(f"the check passed a file with {metadata}")


def check(options: argparse.Namespace, scratch: Path) -> None:
    run, threads = options.run, ["--threads", str(options.threads)]
    if run is None:
        run = scratch / "run"
        model_flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-new-tokens", 0]
        sftlib("train", *model_flags, "--max-steps", 4, "--lr", 3e-4, *threads, "--ckpt-folder", run)
    data = ["--data", options.data] if options.data else []
    rows = list(examples(DataSettings(options.data), 0))
    llama_cpp = LlamaCpp.find(options.tools)
    # The checkpoint that is exported. final/ has been cast to the base's bf16, which changes some answers by itself.
    model = load_model(str(exportable(run)), precision="fp32", threads=options.threads)
    scores = {}

    def record(program: str, score: float) -> None:
        scores[program] = score
        print(f"F1 on {len(rows)} questions in {program}: {score:.1f}")

    if "sftlib" in options.programs:
        own = model.evaluate(options.data, max_new_tokens=TOKENS)
        record("sftlib", own["f1"])
    if "transformers" in options.programs and model.encoder.template:
        in_both_transformers(run / "final", options.tools, rows)
    for kind in options.types:
        export, file = scratch / kind, scratch / kind / f"model-{kind}.gguf"
        to_gguf = ["--format", "gguf", "--quantize", kind, "--llama-cpp", options.tools]
        print(sftlib("export", run, *to_gguf, "--output", export), end="")
        if kind == "q4_0" == model.source.grid:
            require_code_for_code(file, model)
        with llama_cpp.serve(file, 2048, threads) as server:
            prompts = [server.tokenize(model.encoder.prompt_text(row), add_special=True) for row in rows]
            answers = [model.encoder.reply_text(server.complete(ids, TOKENS)[0]) for ids in prompts]
        record(f"llama.cpp, {kind}", f1(answers, rows, data, scratch))
        if kind == options.types[0] and "ollama" in options.programs:
            with ollama(options.tools, export, scratch) as server:
                replies = [ask_ollama(server, model, row, options.threads) for row in rows]
            texts = [reply["message"]["content"].strip() for reply in replies]
            record(f"Ollama, {kind}", f1(texts, rows, data, scratch))
            assert [reply["prompt_eval_count"] for reply in replies] == [len(ids) for ids in prompts]
            same = sum(text == answer["output"] for text, answer in zip(texts, own["answers"], strict=True))
            stopped = sum(reply["done_reason"] == "stop" for reply in replies)
            print(f"Ollama stopped by itself on {stopped} of {len(rows)} answers, and {same} equal sftlib's.")
            assert same >= 0.9 * len(rows) and stopped >= len(rows) - own["cut_short"] - len(rows) // 100
            spoiled_files_fail(file, model, llama_cpp, rows[:20], scratch)
        shutil.rmtree(export)
    if "sftlib" in scores and len(rows) >= 300:  # on fewer, one answer moves the score too far
        unrounded = [score for program, score in scores.items() if "q4" not in program]
        assert all(abs(score - scores["sftlib"]) <= MOST_F1_APART for score in unrounded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=Path, required=True, help="the folder that ci/install_serving.sh filled")
    parser.add_argument("--run", type=Path, help="a finished run on SQuAD-style data")
    parser.add_argument("--data", help="questions to score (default: the bundled sample's)")
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0"])
    parser.add_argument("--programs", nargs="*", default=["sftlib", "transformers", "ollama"], help="beside llama.cpp")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    options.tools = options.tools.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        check(options, Path(scratch))


if __name__ == "__main__":
    main()
