"""From an `Example` to the token sequences that are trained on, and to the prompts that inference gives.

`encoder.py` runs the steps. `turns.py` chooses the turns that carry loss and writes each as a prompt and a target,
under a chat template with `replies.py`. `tokens.py` tokenizes them, and `overlong.py` cuts what does not fit.
"""

from sftlib.data.encoding.encoder import Encoder
from sftlib.data.encoding.prompt_format import PromptFormat
from sftlib.data.encoding.tokenizer import load_tokenizer

__all__ = ["Encoder", "PromptFormat", "load_tokenizer"]
