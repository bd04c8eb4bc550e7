"""`--compile`, with torch's real compiler, which needs a C++ compiler here."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from sftlib.checkpoint.store import Manifest
from sftlib.engine import compiling
from tests import reference, runs, tiny
from tests.fitting import fit
from tests.processes import run_ranks, sftlib

GRAPHS = 3  # the block for a lone sequence, the block for a tree, and the loss


def trace_only(backend):
    compile = torch.compile
    torch.compile = lambda function, dynamic, options=None: compile(function, dynamic=dynamic, backend=backend)


def fifty_steps(folder, compile, strategy="single", **settings):
    if strategy != "single":  # sharding bears on the tracing; the case of one process builds the C++, in minutes
        trace_only("aot_eager")
    settings |= {"compile": compile, "lr": 3e-3, "micro_batch_tokens": 200}
    _, watch = fit(folder, tiny.squad_rows(40, 4), strategy, settings, {"global_batch_size": 7, "max_steps": 50})
    sizes = {row["computed_tokens"] for row in watch.rows}
    return [row["loss"] for row in watch.rows], watch.gradients[0], len(sizes), counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("strategy", "ranks", "settings"),
    [("single", 1, {}), ("fsdp2", 2, {"lora_r": 4, "activation_checkpointing": True})],
)
def test_compiled_and_plain_runs_agree_and_varied_sizes_do_not_recompile(tmp_path, strategy, ranks, settings):
    folder = tiny.save_model(tmp_path, "tied")
    plain, compiled = (
        run_ranks(partial(fifty_steps, **settings), folder, compile, strategy, ranks=ranks, timeout=900)
        .succeeded()
        .values[0]
        for compile in (False, True)
    )
    losses, gradient, sizes, compilations = compiled
    assert sizes > 30 and 1 <= compilations <= 3 and plain[3] == 0
    assert losses == pytest.approx(plain[0], rel=1e-4) and reference.relative_error(gradient, plain[1]) < 1e-4


def test_compiled_and_plain_runs_resume_each_other(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path, "tied"), "--epochs", 2, "--auto-resume", "--ckpt-folder"]
    sftlib(*flags, tmp_path / "plain").succeeded()
    sftlib(*flags, tmp_path / "mixed", "--stop-at-step", 2).succeeded()
    assert (
        "--compile was False"
        in sftlib(*flags, tmp_path / "mixed", "--stop-at-step", 4, "--use-torch-jit").succeeded().out
    )
    sftlib(*flags, tmp_path / "mixed").succeeded()
    assert len(runs.metrics(tmp_path / "mixed", "restore_validated")) == 2
    assert runs.losses(tmp_path / "mixed") == pytest.approx(runs.losses(tmp_path / "plain"), rel=1e-5)
    compiled, plain = runs.checkpoint(tmp_path / "mixed", 4), runs.checkpoint(tmp_path / "plain", 6)
    assert runs.tensors(compiled).keys() == runs.tensors(plain).keys()


def graphs_with_fp8(folder):
    trace_only("eager")
    fit(folder, tiny.squad_rows(), module={"compile": True, "fp8_autocast": True})
    return counters["stats"]["unique_graphs"]


def test_fp8_blocks_share_their_compiled_code(tmp_path):
    assert run_ranks(graphs_with_fp8, tiny.save_model(tmp_path, num_hidden_layers=3)).succeeded().values == [GRAPHS]


def graphs_with_an_epsilon_for_each_layer(folder):
    def vary(wrapper):
        for number, block in enumerate(wrapper.model.model.layers):
            block.input_layernorm.variance_epsilon *= number + 1
        compile_blocks(wrapper)

    compile_blocks, compiling.compile_blocks = compiling.compile_blocks, vary
    trace_only("eager")
    fit(folder, tiny.squad_rows(), module={"compile": True})
    return counters["stats"]["unique_graphs"]


def test_blocks_that_differ_in_a_float_share_their_compiled_code(tmp_path):
    assert run_ranks(graphs_with_an_epsilon_for_each_layer, tiny.save_model(tmp_path)).succeeded().values == [GRAPHS]


def without_a_compiler(cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch._inductor.config.cpp.cxx = (None, "no-such-compiler")


def test_a_missing_compiler_is_one_message_before_any_step(tmp_path):
    flags = [*runs.tiny_run(tmp_path), "--compile", "--ckpt-folder", tmp_path / "run"]
    outcome = sftlib("train", *flags, before=partial(without_a_compiler, str(tmp_path / "cache")))
    outcome.refused("needs a C++ compiler", "leave it out")
    assert not (tmp_path / "run").exists()


def any_run_repays_compiling(is_broken):
    """In a rank. The blocks' compiler is a stand-in, which for a broken one fails in the first pass."""
    compiling.REPAID_ABOVE["cpu"] = 1

    def back_end(graph, _inputs, **_):
        if is_broken:
            raise RuntimeError("no such header")
        return graph

    real = torch.compile
    torch.compile = lambda function, **_: real(function, backend=back_end, dynamic=True)


def test_a_long_run_compiles_by_default_and_a_resume_keeps_the_choice(tmp_path):
    flags, before = [*runs.tiny_run(tmp_path, "llama"), "--auto-resume", "--ckpt-folder"], any_run_repays_compiling
    start = ["--stop-at-step", 1]
    assert "Compil" not in sftlib("train", *flags, tmp_path / "short", *start).succeeded().out
    assert "Compil" not in sftlib("train", *flags, tmp_path / "short", before=partial(before, False)).succeeded().out
    assert (
        "Compiled in"
        in sftlib("train", *flags, tmp_path / "long", *start, before=partial(before, False)).succeeded().out
    )
    assert Manifest.read(runs.checkpoint(tmp_path / "long", 1)).run["chosen"]["compile"] is True


def test_the_default_goes_on_without_a_compiler_that_is_missing_or_fails(tmp_path, monkeypatch):
    flags = [*runs.tiny_run(tmp_path, "llama"), "--strategy", "fsdp2", "--ckpt-folder"]
    broken = partial(any_run_repays_compiling, True)
    assert "no such header" in sftlib("train", *flags, tmp_path / "fails", before=broken).succeeded().out
    monkeypatch.setenv("CXX", "missing-compiler")
    assert "needs a C++ compiler" in sftlib("train", *flags, tmp_path / "missing", before=broken).succeeded().out
    runs.assert_identical(tmp_path / "fails/final", tmp_path / "missing/final")


def broken_on(ranks):
    any_run_repays_compiling(is_broken=int(os.environ["RANK"]) in ranks)


def test_a_compiler_that_fails_on_one_rank_is_left_out_on_all(tmp_path):
    flags = ["train", *runs.tiny_run(tmp_path, "llama"), "--strategy", "ddp", "--ckpt-folder"]
    assert "no such header" in sftlib(*flags, tmp_path / "one", before=partial(broken_on, [1]), ranks=2).succeeded().out
    sftlib(*flags, tmp_path / "both", before=partial(broken_on, [0, 1]), ranks=2).succeeded()
    runs.assert_identical(tmp_path / "one/final", tmp_path / "both/final")


def blocks_that_cannot_be_traced():
    real = torch.compile
    torch.compile = lambda function, dynamic, options=None: (
        function if options else real(function, backend="eager", dynamic=dynamic)
    )


def test_a_compiled_loss_does_not_pass_for_compiled_blocks(tmp_path):
    flags = [*runs.tiny_run(tmp_path), "--compile", "--ckpt-folder", tmp_path / "run"]
    sftlib("train", *flags, before=blocks_that_cannot_be_traced).refused("can trace no part of the blocks")


def folder_of_compiled_code(model, cache):
    os.environ.update(SFTLIB_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=default_cache_dir())
    fit(model, tiny.squad_rows(1))
    return cache_dir()


def test_compiled_code_is_kept_privately_in_the_cache(tmp_path):
    outcome = run_ranks(folder_of_compiled_code, tiny.save_model(tmp_path), str(tmp_path / "cache")).succeeded()
    folder = Path(outcome.values[0])
    assert folder.parent == tmp_path / "cache" and folder.stat().st_mode & 0o777 == 0o700
