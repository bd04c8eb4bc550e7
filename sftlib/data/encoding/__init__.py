"""From an `Example` to the token sequences that are trained on, and to the prompts that inference gives.

`encoder.py` runs the steps. `trained_turns.py` chooses the turns that carry loss. `turns.py` writes each as a prompt
and a target, with `plain.py` or, under a chat template, `replies.py`. `tokens.py` tokenizes them, `truncation.py` or
`windows.py` cuts what is overlong, and `sequences.py` joins the turns and masks the prompts.
"""

from sftlib.data.encoding.encoder import Encoded, Encoder
from sftlib.data.encoding.prompt_format import PromptFormat
from sftlib.data.encoding.tokenizer import load_tokenizer

__all__ = ["Encoded", "Encoder", "PromptFormat", "load_tokenizer"]
