"""Imported once by the process that ranks are forked from, so that no rank pays for what all of them need.

It runs none of sftlib's training and starts no thread: a rank must begin as a fresh process would.
"""

import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import io
import os
import tempfile

import datasets  # noqa: F401
import matplotlib.backends.backend_svg
import matplotlib.figure
import pandas  # noqa: F401
import pyarrow.compute  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.utils.serialization
import transformers

import sftlib.cli.main
import sftlib.cli.train
import sftlib.inference
import sftlib.run  # noqa: F401
from sftlib.model.assembly import import_lora
from sftlib.reporting import page
from tests import tiny

import_lora()
if importlib.util.find_spec("bitsandbytes"):
    importlib.import_module("peft.tuners.lora.bnb")
for model_type, _ in tiny.MODELS.values():
    importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")

# A kill loses nothing that a process has written, and no test cuts the power.
os.fsync = lambda _descriptor: None

# A library's version is read by parsing its whole description, and a run asks for about twenty.
importlib.metadata.version = functools.cache(importlib.metadata.version)
for library in ("sftlib", "torch", "transformers", "lightning", "tokenizers", "peft", "jinja2", "chardet", "openpyxl"):
    importlib.metadata.version(library)

# Each of these fills caches: of patterns, signatures, subclasses and fonts.
page.template()
matplotlib.figure.Figure().add_subplot().figure.savefig(io.StringIO(), format="svg")
with tempfile.TemporaryDirectory() as folder, torch.no_grad(), torch.random.fork_rng([]):
    with contextlib.redirect_stderr(io.StringIO()):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(folder))
    model(**transformers.AutoTokenizer.from_pretrained(folder)("warm", return_tensors="pt"))
    del model

gc.freeze()  # or a collection in a rank would walk, and so copy, all that the imports have made
