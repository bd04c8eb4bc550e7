"""Imported once by the process that ranks are forked from."""

import gc

import matplotlib.backends.backend_svg
import matplotlib.figure  # noqa: F401
import pandas  # noqa: F401
import pyarrow.compute  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import sftlib.inference
import sftlib.model.lora
import sftlib.run  # noqa: F401
import tests.tiny  # noqa: F401

gc.freeze()  # or a collection in a rank would walk, and so copy, all that the imports have made
