"""Imported once by the process that ranks are forked from."""

import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import sftlib.run  # noqa: F401
import tests.tiny  # noqa: F401
