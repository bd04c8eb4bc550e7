"""A GGUF export against a stand-in for llama.cpp, and the Modelfile. `make serving` runs the real programs."""

import ast
import contextlib
import re
from functools import partial

import jinja2
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import Preamble
from sftlib.errors import SftlibError
from sftlib.reporting.model_card import for_gguf
from sftlib.serving.llama_cpp import LlamaCpp
from sftlib.serving.modelfile import Modelfile
from sftlib.settings.data import DataSettings
from tests import runs, tiny
from tests.functional.test_portable_exports import CHATML
from tests.processes import printed_commands, sftlib

NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}")
QUOTING = (
    '{{ bos_token }}{% for m in messages %}{{ \'{{\' }}{{ m.role }}"""\n{{ m.content }}</s>{% endfor %}'
    '{% if add_generation_prompt %}{{ \'{{\' }}assistant"""\n{% endif %}'
)


def encoder_with(template, **preamble):
    return Encoder(tiny.tokenizer(chat_template=template), DataSettings(), 256).with_preamble(Preamble(**preamble))


def modelfile(encoder, generation):
    return Modelfile(encoder, None, pytest.fail).text("m.gguf", generation, "<s>")


def test_missing_tools_and_idle_flags_get_a_message(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    export = ["export", tmp_path, "--output", tmp_path / "out"]
    sftlib(*export, "--format", "gguf").refused("convert_hf_to_gguf.py and llama-quantize", "--llama-cpp")
    sftlib(*export, "--quantize", "q8_0").refused("add --format gguf")
    assert not (tmp_path / "out").exists()


class StandIn:
    """llama.cpp's programs and its server in one. It runs the model's folder in transformers, but for one `fault`."""

    def __init__(self, fault):
        self.fault = fault

    def require_type(self, name):
        pass

    def convert(self, folder, output, *_):
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        self.stops = {"no stop": [257], "early stop": [64, 259, 257]}.get(self.fault, [259, 257])
        output.touch()

    def quantize(self, source, output, *_):
        output.touch()

    def serve(self, *_):
        return contextlib.nullcontext(self)

    def tokenize(self, text, add_special):
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        if self.fault == "drops spaces":
            return [token for token in ids if token != 220]
        return [256] * (add_special and self.fault == "adds a start") + ids

    def complete(self, ids, most, logit_bias=None):
        if logit_bias:
            return [logit_bias[0][0]], logit_bias[0][0] in self.stops
        first = self.model.float()(torch.tensor([ids])).logits[0, -1].argmax().item()
        return [first + (self.fault == "other answers")], False

    def ask(self, path, messages=None, **_):
        if path == "props":
            return {"eos_token": self.tokenizer.decode(self.stops[:1])}
        if self.fault == "no template":
            raise SftlibError("llama.cpp's server refused /apply-template")
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return {"prompt": text.replace("\n", " ") if self.fault == "other template" else text}


def use_stand_in(fault):
    LlamaCpp.find = lambda _: StandIn(fault)


def export(*arguments, fault=None):
    return sftlib(*arguments, before=partial(use_stand_in, fault))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has trained for the 4-bit grid q4_0, under a chat template whose end of a turn is a new token."""
    folder = tmp_path_factory.mktemp("gguf")
    (folder / "chatml.jinja").write_text(CHATML)
    flags = [*runs.tiny_run(folder, "llama", passages=1), "--chat-template", folder / "chatml.jinja", "--max-steps", 1]
    sftlib("train", *flags, "--qat4", "--qat-grid", "q4_0", "--ckpt-folder", folder / "run").succeeded()
    return folder / "run"


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("adds a start", "tokenizes a prompt as ['<s>'"),
        ("drops spaces", "tokenizes"),
        ("no stop", "does not stop at ['<|im_end"),
        ("early stop", "stops at 'a'"),
    ],
)
def test_other_ids_or_another_stop_fail_the_export_whatever_is_allowed(run, tmp_path, fault, phrase):
    flags = ["--format", "gguf", "--allow-differences", "--output", tmp_path / "out"]
    export("export", run, *flags, fault=fault).refused(phrase, status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [("other template", "template writes"), ("no template", "refused"), ("other answers", "most answers differ")],
)
def test_another_template_or_other_answers_stop_the_export_until_they_are_allowed(run, tmp_path, fault, phrase):
    refusal = export("export", run, "--format", "gguf", "--output", tmp_path / "out", fault=fault).refused(phrase)
    assert not list(tmp_path.iterdir())
    if fault == "other template":
        assert phrase in export(*printed_commands(refusal)[0], fault=fault).succeeded().out
        assert (tmp_path / "out/Modelfile").exists()


def test_a_chat_that_the_modelfile_cannot_frame_stops_the_export(tmp_path):
    model = tiny.save_model(tmp_path / "model", chat_template=NUMBERED.replace("<|im_end|>", "</s>"))
    refusal = export("export", model, "--format", "gguf", "--output", tmp_path / "out").refused("by its place")
    assert "--allow-differences" in printed_commands(refusal)[0] and not (tmp_path / "out").exists()


def test_the_file_has_the_trained_grid_unless_another_is_asked_for_and_its_card_has_its_commands(run, tmp_path):
    export("export", run, "--format", "gguf", "--output", tmp_path / "default").succeeded()
    assert (tmp_path / "default/model-q4_0.gguf").exists()
    asked = export("export", run, "--format", "gguf", "--quantize", "q4_k_m", "--output", tmp_path / "out").succeeded()
    assert "trained for q4_0" in asked.out and (tmp_path / "out/model-q4_k_m.gguf").exists()

    card, own = (tmp_path / "out/README.md").read_text(), (run / "final/README.md").read_text()
    assert "from_pretrained" not in card and str(run) not in card
    assert "llama-server --model model-q4_k_m.gguf" in card and "library_name: gguf" in card
    assert card.endswith(own[own.rindex("\n## Scores\n") :])
    foreign = "# Mine\n\n## Use\n\n```python\nprint()\n```\n"
    assert for_gguf(foreign, "m.gguf") == foreign


def run_go_template(template, system, messages):
    """The few actions that a Modelfile has, translated to Jinja."""
    words = {"if .System": "if system", "else": "else", "range .Messages": "for m in messages"}
    words |= {
        'if eq .Role "assistant"': "if m.role == 'assistant'",
        'else if ne .Role "system"': "elif m.role != 'system'",
    }
    words |= {
        "$later := false": "set s = namespace()",
        "$later = true": "set s.later = true",
        "if $later": "if s.later",
    }
    values, open_blocks, source = {".System": "system", ".Content": "m.content"}, [], ""
    for action in re.findall(r'\{\{ ("(?:[^"\\]|\\.)*"|.*?) \}\}', template):
        if action == "end":
            source += f"{{% end{open_blocks.pop()} %}}"
        elif action in words:
            source += f"{{% {words[action]} %}}"
            open_blocks += re.findall(r"^(if|for) ", words[action])
        else:
            source += f"{{{{ {values.get(action) or repr(ast.literal_eval(action))} }}}}"
    return jinja2.Template(source).render(system=system, messages=messages)


@pytest.mark.parametrize("system", [None, "Be brief.", 'Say """{{ .Prompt }}"', "Dites\u00a0:\u200d oui"])
@pytest.mark.parametrize("template", [CHATML, QUOTING])
def test_the_modelfile_frames_a_chat_as_the_trained_template_does(template, system):
    encoder = encoder_with(template, system=system)
    as_ollama_reads = re.sub("[\u00a0\u200d]", "", modelfile(encoder, {}))
    quoted = dict(re.findall(r'(?ms)^(TEMPLATE|SYSTEM) """(.*?)"""$', as_ollama_reads))
    assert not any('"""' in text for text in quoted.values())
    chat = [{"role": "system", "content": system}] * bool(system)
    for number, role in enumerate(["user", "assistant"] * 2 + ["user"]):
        chat.append({"role": role, "content": f"turn {number}"})
        if role == "user":
            expected = encoder.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert run_go_template(quoted["TEMPLATE"], quoted.get("SYSTEM"), chat) == expected.removeprefix("<s>")


@pytest.mark.parametrize(("given", "written"), [({}, 50), ({"top_k": 0}, 0), ({"top_k": 20}, 20)])
def test_the_modelfile_samples_as_the_generation_config_does(given, written):
    text = modelfile(encoder_with(CHATML), {"do_sample": True} | given)
    assert f"PARAMETER top_k {written}\n" in text
