"""The Python snippet in a model card: load the model without sftlib, and prompt it as it was prompted in training."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from sftlib.data.encoding import Encoder, PromptFormat
from sftlib.data.encoding.prompt_format import plain_prompt, squad_prompt
from sftlib.data.example import Example

UNSCORED_NEW_TOKENS = 256  # for a model whose run generated no answers


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What the snippet depends on. Each private method gives the lines of one of its parts."""

    prompt_format: PromptFormat
    stops: Sequence[int]
    is_adapter: bool
    has_local_base: bool = False  # which the adapter's files do not name
    max_new_tokens: int | None = None  # that the scores were made with
    trust_remote_code: bool = False
    whole_class: str | None = None  # that an adapter's keys fit, where AutoModelForCausalLM would load another
    start: list[int] | None = None  # the ids before a plain prompt, where the tokenizer's own call would also end it

    @classmethod
    def of(cls, encoder: Encoder, prompt_format: PromptFormat, **fields: Any) -> Self:
        return cls(prompt_format=prompt_format, start=_start_ids(encoder), **fields)

    def snippet(self) -> str:
        inputs = self._chat_inputs() if self._is_chat else self._plain_inputs()
        limit = self.max_new_tokens or UNSCORED_NEW_TOKENS
        lines = [
            *self._loading(),
            "",
            *self._prompt(),
            *inputs,
            "",
            "# Greedy and with no penalty, as the model was scored.",
            f"stops = {list(self.stops)}",
            "model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])",
            f"output = model.generate(**inputs, max_new_tokens={limit})",
            'reply = [token for token in output[0, inputs["input_ids"].shape[1] :].tolist() if token not in stops]',
            "print(tokenizer.decode(reply, clean_up_tokenization_spaces=False).strip())",
            "if output[0, -1].item() not in stops:",
            '    print("The reply is cut short; raise max_new_tokens.", file=sys.stderr)',
        ]
        return "\n".join(lines)

    @property
    def _continues_text(self) -> bool:
        """Whether the model was trained on whole texts, which get neither a chat template nor a system prompt."""
        return self.prompt_format.kind in ("text", "tokens")

    @property
    def _is_chat(self) -> bool:
        return self.prompt_format.style == "chat" and not self._continues_text

    @property
    def _has_preamble(self) -> bool:
        return bool(self.prompt_format.system or self.prompt_format.tools) and not self._continues_text

    def _loading(self) -> list[str]:
        trust = ", trust_remote_code=True" if self.trust_remote_code else ""
        loader = self.whole_class or "AutoModelForCausalLM"
        from_transformers = {"AutoTokenizer", "GenerationConfig", loader}
        if not self.is_adapter:
            from_peft, model = None, [f"model = {loader}.from_pretrained(folder{trust})"]
        elif self.has_local_base or self.whole_class:
            from_peft, model = "PeftConfig, PeftModel", self._adapter_on_its_base(loader, trust)
        else:
            from_peft = "AutoPeftModelForCausalLM"
            model = [f"model = {from_peft}.from_pretrained(folder{trust})"]
            from_transformers.remove(loader)

        imports = [f"from transformers import {', '.join(sorted(from_transformers))}"]
        if from_peft:
            imports.insert(0, f"from peft import {from_peft}")
        imports = ["import sys", "", *imports]
        if self._has_preamble:
            imports = ["import json", *imports, "from transformers.utils import cached_file"]
            model += [
                'with open(cached_file(folder, "prompt_format.json")) as file:',
                "    saved = json.load(file)  # with what all the training rows had before their prompts",
            ]
        return [
            *imports,
            "",
            'folder = "."  # this folder, or its id on the hub',
            f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
            *model,
        ]

    def _adapter_on_its_base(self, loader: str, trust: str) -> list[str]:
        base = "config.base_model_name_or_path"
        if self.has_local_base:
            base = '"BASE"  # the folder of the model that it was trained on'
        return [
            "config = PeftConfig.from_pretrained(folder)",
            f"base_name = {base}",
            f"base = {loader}.from_pretrained(base_name, revision=config.revision{trust})",
            "if len(tokenizer) > len(base.get_input_embeddings().weight):",
            "    base.resize_token_embeddings(len(tokenizer))",
            "model = PeftModel.from_pretrained(base, folder)",
        ]

    def _prompt(self) -> list[str]:
        """Lines that set `prompt`."""
        saved = self.prompt_format
        if saved.kind == "squad":
            # Training's own functions, given placeholders, write the snippet's f-string.
            if self._is_chat:
                template = squad_prompt("{context}", "{question}")
            else:
                template = plain_prompt(Example(kind="squad", passage="{context}", prompt="{question}"))
            return [
                'context = "The ferry to the island leaves at seven."',
                'question = "When does the ferry leave?"',
                f"prompt = f{_literal(template)}",
            ]
        if self._continues_text:
            return ['prompt = "The"  # the start of a text like those in the training data']
        if saved.kind == "pairs" and saved.prompt_template:
            return [f"prompt = {_literal(saved.prompt_template)}  # put your own text in place of each field"]
        return ['prompt = "Your prompt, worded like those in the training data"']

    def _chat_inputs(self) -> list[str]:
        """Lines that make `inputs` from `prompt` with the chat template."""
        saved = self.prompt_format
        messages = []
        arguments = ["messages"]
        if saved.system:
            messages.append(f'{{"role": {_literal(saved.system_role)}, "content": saved["system"]}}')
        messages.append('{"role": "user", "content": prompt}')
        if saved.tools:
            arguments.append('tools=saved["tools"]')
        arguments += ["add_generation_prompt=True", 'return_tensors="pt"', "return_dict=True"]
        if saved.chat_template_kwargs:
            arguments.append(f"**{saved.chat_template_kwargs!r}")
        return [
            f"messages = [{', '.join(messages)}]",
            "inputs = tokenizer.apply_chat_template(",
            f"    {', '.join(arguments)}",
            ")",
        ]

    def _plain_inputs(self) -> list[str]:
        """Lines that make `inputs` from `prompt` with the tokenizer alone."""
        lines = []
        if self.prompt_format.system and not self._continues_text:
            lines.append(r'prompt = saved["system"] + "\n\n" + prompt')
        if self.start is None:
            return [*lines, 'inputs = tokenizer(prompt, return_tensors="pt")']
        return [
            *lines,
            f"ids = {self.start} + tokenizer.encode(prompt, add_special_tokens=False)  # with no end token",
            'inputs = tokenizer.pad({"input_ids": [ids]}, padding=False, return_tensors="pt")',
        ]


def _start_ids(encoder: Encoder) -> list[int] | None:
    """The special tokens that training put before a plain prompt, or None if `tokenizer(prompt)` gives the same.

    A tokenizer that makes `<s> a </s>` of "a" would end the prompt. Training fed `<s> a`, so `<s>` is the start.
    """
    tokenizer = encoder.tokenizer
    as_trained = encoder.prompt_ids(Example(kind="text", response="a"))
    if tokenizer.encode("a") == as_trained:
        return None
    text_length = len(tokenizer.encode("a", add_special_tokens=False))
    return as_trained[:-text_length]


def _literal(text: str) -> str:
    """`text` as a Python string in double quotes."""
    return json.dumps(text, ensure_ascii=False)
