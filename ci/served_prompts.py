"""Check that llama.cpp and Ollama write the trained prompt from nothing but the user's message, on loopback.

The model is a tiny random one with SmolLM2's tokenizer, as only its prompts are compared.
"""

import argparse
import json
import tempfile
from pathlib import Path

import transformers
from serving import ollama, sftlib

from sftlib.serving.llama_cpp import LlamaCpp

# As Qwen3's, it has tools and reasoning, for which Ollama 0.30 and later prefer it to the Modelfile's.
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\n' ~ tools[0].function.name ~ '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}
{%- if m.reasoning_content %}{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}{% endif %}
{{- m.content ~ '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{%- endif %}"""
ASKED = [{"role": "user", "content": "A dog?"}]
TURN = "<|im_start|>user\nA dog?<|im_end|>\n<|im_start|>assistant\n"
SYSTEM = 'Dites\u00a0: «\u202foui\u202f» ou "non".\u3000\U0001f469\u200d\U0001f4bb'
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
CHAT = {"messages": [*ASKED, {"role": "assistant", "content": "Oui."}]}
PAIR = {"prompt": "A dog?", "response": "Oui."}
# Each has a row, flags, and the prompt that training writes.
CASES = {
    "the plain style": (PAIR, ["--prompt-style", "plain"], "A dog?"),
    "a variable": (CHAT, ["--chat-template-kwargs", '{"enable_thinking": false}'], f"{TURN}<think>\n\n</think>\n\n"),
    "shared tools": (CHAT | {"tools": TOOLS}, [], f"<|im_start|>system\nlook<|im_end|>\n{TURN}"),
    "no-break spaces": (PAIR | {"system": SYSTEM}, [], f"<|im_start|>system\n{SYSTEM}<|im_end|>\n{TURN}"),
}


def save_base(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def rendered(tools: Path, base: Path, row: dict, flags: list[str], scratch: Path) -> dict[str, str]:
    (scratch / "rows.jsonl").write_text(json.dumps(row))
    run, export = scratch / "run", scratch / "gguf"
    sftlib("train", "--model", base, "--data", scratch / "rows.jsonl", *flags, "--ckpt-folder", run)
    sftlib("export", run, "--format", "gguf", "--dtype", "fp32", "--llama-cpp", tools, "--output", export)
    with LlamaCpp.find(tools).serve(export / "model-f32.gguf", 512) as server:
        found = {"llama.cpp": server.ask("apply-template", messages=ASKED)["prompt"]}
    with ollama(tools, export, scratch) as server:
        reply = server.ask("api/chat", model="tuned", messages=ASKED, stream=False, _debug_render_only=True)
        found[f"Ollama {server.ask('api/version')['version']}"] = reply["_debug_info"]["rendered_template"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=Path, required=True, help="the folder that ci/install_serving.sh filled")
    tools = parser.parse_args().tools.resolve()
    with tempfile.TemporaryDirectory() as base:
        save_base(Path(base))
        for name, (row, flags, trained) in CASES.items():
            with tempfile.TemporaryDirectory() as scratch:
                for program, prompt in rendered(tools, Path(base), row, flags, Path(scratch)).items():
                    assert prompt == trained, f"with {name}, {program} writes {prompt!r}, and not {trained!r}"
                    print(f"With {name}, {program} writes the trained prompt.")


if __name__ == "__main__":
    main()
