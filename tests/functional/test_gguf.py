"""What needs no llama.cpp: finding its tools, the checks' verdicts, and the Modelfile. `make serving` runs the rest."""

import contextlib
import json
import re

import jinja2
import pytest

from sftlib.data.encoding import Encoder
from sftlib.data.encoding.prompt_format import Preamble
from sftlib.errors import SftlibError
from sftlib.reporting.model_card import for_gguf
from sftlib.serving import gguf_check
from sftlib.serving.modelfile import modelfile
from sftlib.settings.data import DataSettings
from tests import runs, tiny
from tests.functional.test_portable_exports import CHATML
from tests.processes import sftlib

QUOTING = (
    '{{ bos_token }}{% for m in messages %}{{ \'{{\' }}{{ m.role }}"""\n{{ m.content }}</s>{% endfor %}'
    '{% if add_generation_prompt %}{{ \'{{\' }}assistant"""\n{% endif %}'
)


def encoder_with(template, system=None):
    return Encoder(tiny.tokenizer(chat_template=template), DataSettings(), 256).with_preamble(Preamble(system=system))


def test_missing_tools_and_idle_flags_get_a_message(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    export = ["export", tmp_path, "--output", tmp_path / "out"]
    sftlib(*export, "--format", "gguf").refused("convert_hf_to_gguf.py and llama-quantize", "--llama-cpp")
    sftlib(*export, "--quantize", "q8_0").refused("add --format gguf")
    assert not (tmp_path / "out").exists()


class StandIn:
    """A server that tokenizes as `tokenize` says, and stops at the tokens `stops`, of which it names the first."""

    def __init__(self, tokenizer, tokenize, stops):
        self.tokenizer, self.stops = tokenizer, stops
        self.tokenize = lambda text, add_special: tokenize(
            tokenizer.encode(text, add_special_tokens=False), add_special
        )

    def complete(self, ids, most, logit_bias):
        return [logit_bias[0][0]], logit_bias[0][0] in self.stops

    def ask(self, path):
        return {"eos_token": self.tokenizer.decode(self.stops[:1])}


@pytest.mark.parametrize(
    ("tokenize", "stops", "phrase"),
    [
        (lambda ids, _: ids, [259, 257], None),
        (lambda ids, adds: [256] * adds + ids, [259, 257], r"tokenizes a prompt as \['<s>'"),
        (lambda ids, _: [token for token in ids if token != 220], [259, 257], "tokenizes"),  # which drops spaces
        (lambda ids, _: ids, [257], r"does not stop at \['<\|im_end"),
        (lambda ids, _: ids, [64, 259, 257], "stops at 'a'"),
    ],
)
def test_other_ids_or_another_stop_fail_the_check(tokenize, stops, phrase):
    encoder = encoder_with(CHATML)
    server, prompts = StandIn(encoder.tokenizer, tokenize, stops), gguf_check.probes(encoder)
    with pytest.raises(SftlibError, match=phrase) if phrase else contextlib.nullcontext():
        gguf_check.require_same_ids(server, prompts, encoder)
        gguf_check.require_same_stop(server, prompts[0], encoder, encoder.stop_token_ids)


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
            source += f"{{{{ {values.get(action) or repr(json.loads(action))} }}}}"
    return jinja2.Template(source).render(system=system, messages=messages)


@pytest.mark.parametrize("system", [None, "Be brief.", 'Say """{{ .Prompt }}"'])
@pytest.mark.parametrize("template", [CHATML, QUOTING])
def test_the_modelfile_frames_a_chat_as_the_trained_template_does(template, system):
    encoder = encoder_with(template, system)
    quoted = dict(re.findall(r'(?ms)^(TEMPLATE|SYSTEM) """(.*?)"""$', modelfile("m.gguf", encoder, None, {}, "<s>")))
    assert not any('"""' in text for text in quoted.values())
    chat = [{"role": "system", "content": system}] * bool(system)
    for number, role in enumerate(["user", "assistant"] * 2 + ["user"]):
        chat.append({"role": role, "content": f"turn {number}"})
        if role == "user":
            expected = encoder.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert run_go_template(quoted["TEMPLATE"], quoted.get("SYSTEM"), chat) == expected.removeprefix("<s>")


@pytest.mark.parametrize(("given", "written"), [({}, 50), ({"top_k": 0}, 0), ({"top_k": 20}, 20)])
def test_the_modelfile_samples_as_the_generation_config_does(given, written):
    text = modelfile("m.gguf", encoder_with(CHATML, None), None, {"do_sample": True} | given, "")
    assert f"PARAMETER top_k {written}\n" in text


def test_the_card_of_a_gguf_file_has_its_commands_and_keeps_the_rest(tmp_path):
    flags = [*runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "run"]
    sftlib("train", *flags).succeeded()
    own = (tmp_path / "run/final/README.md").read_text()
    card = for_gguf(own, "model-q8_0.gguf")
    assert "from_pretrained" not in card and str(tmp_path / "run") not in card
    assert "llama-server --model model-q8_0.gguf" in card and "library_name: gguf" in card
    assert card.endswith(own[own.rindex("\n## Scores\n") :])
    foreign = "# Mine\n\n## Use\n\n```python\nprint()\n```\n"
    assert for_gguf(foreign, "m.gguf") == foreign
