"""Branches that sftlib or a library takes only on a GPU, reached on a CPU with stand-ins."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from sftlib.data.batching import tree
from sftlib.data.batching.packing import Packer
from sftlib.distributed import hardware
from sftlib.distributed.ranks import Ranks
from sftlib.engine import loss, planning
from sftlib.engine.loss import microbatch_masks, summed_loss
from sftlib.engine.memory.activations import on_meta, pass_bytes
from sftlib.errors import first_line
from sftlib.generation.decoding_check import choose_method
from sftlib.model import wrapper as wrapper_module
from sftlib.model.attention import gpu, kernels, masks
from sftlib.model.patches import import_bitsandbytes
from sftlib.model.plan import ExecutionPlan
from tests import reference, runs, tiny
from tests.fitting import fit
from tests.processes import run_ranks, sftlib
from tests.unit.test_packing_check import check_packing, wrapper

CUDA = torch.device("cuda")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that something tried to get from the hub."""
    names = []

    def fetch(*, kernel, **_):
        names.append(kernel.repo_id)
        raise FileNotFoundError(f"the test has no {kernel.repo_id}")

    monkeypatch.setattr("kernels._internals.load.resolve_kernel_tree", fetch)
    return names


def test_a_model_on_a_gpu_loads_without_the_hubs_kernels(tmp_path, monkeypatch, fetched):
    kernelize = PreTrainedModel.set_use_kernels
    monkeypatch.setattr(
        PreTrainedModel, "set_use_kernels", lambda model, use, *_, **__: kernelize(model, use, None, None, {"": CUDA})
    )
    assert not wrapper(tmp_path, "llama").model.use_kernels and fetched == []


def with_config(folder, name, **entries):
    config = Path(tiny.save_model(folder, name), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | entries))
    return str(folder)


def test_a_kernel_named_in_the_config_is_fetched_only_with_trust(tmp_path, fetched):
    folder = with_config(tmp_path, "llama", attn_implementation="kernels-community/flash-attn2")
    with pytest.raises(ValueError, match=r"kernels-community/flash-attn2 .*--trust-remote-code"):
        fit(folder, tiny.squad_rows(1))
    assert fetched == []
    with pytest.raises(ValueError, match="the test has no"):
        fit(folder, tiny.squad_rows(1), module={"trust_remote_code": True})
    assert set(fetched) == {"kernels-community/flash-attn2"}


def test_a_flash_attention_that_is_not_installed_is_not_fetched_instead(tmp_path, fetched):
    with pytest.raises(ValueError, match=r"(?i)flash"):
        fit(tiny.save_model(tmp_path), tiny.squad_rows(1), module={"attn_implementation": "flash_attention_2"})
    assert fetched == []


def test_a_kernel_that_a_model_asks_for_in_its_forward_pass_is_refused(tmp_path, fetched):
    from transformers.integrations.hub_kernels import lazy_load_kernel

    experts = wrapper(tmp_path, "experts")
    experts.model.register_forward_pre_hook(lambda *_: lazy_load_kernel("sonic-moe"))
    with pytest.raises(ValueError, match=r"sonic-moe .* --trust-remote-code"):
        check_packing(experts)
    assert fetched == []


FRESH_LORA_RUN = """
import sys
import kernels._internals.load
def fetch(*, kernel, **_):
    print("FETCHED", kernel.repo_id)
    raise FileNotFoundError
kernels._internals.load.resolve_kernel_tree = fetch
from sftlib.cli.main import main
sys.exit(main())
"""


def test_bitsandbytes_is_imported_without_its_kernel_or_its_complaint(tmp_path, monkeypatch, fetched, caplog):
    """With what the real one does on import, though only on a CPU with AVX-512 bf16."""
    (tmp_path / "bitsandbytes.py").write_text(
        "import logging, kernels\n"
        "try: kernels.get_kernel('kernels-community/quantization-bitsandbytes', version=1)\n"
        "except Exception: logging.getLogger('bitsandbytes.backends.cpu.ops').warning('Failed to load')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("bitsandbytes", None)
        import_bitsandbytes()
        assert sys.modules["bitsandbytes"].__file__ == str(tmp_path / "bitsandbytes.py")
    assert fetched == [] and "Failed to load" not in caplog.text


def test_a_fresh_lora_run_fetches_nothing_for_bitsandbytes_and_never_starts_mpi(tmp_path):
    packages = {
        "mpi4py/__init__.py": "",
        "mpi4py/MPI.py": "raise RuntimeError('cannot load MPI library')",
        "mpi4py-4.1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: mpi4py\nVersion: 4.1.0\n",
    }
    for name, text in packages.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    flags = [*runs.tiny_run(tmp_path), "--lora-r", 4, "--max-steps", 1, "--benchmark"]
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", FRESH_LORA_RUN, "train", *map(str, flags)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert done.returncode == 0, done.stderr
    assert "FETCHED" not in done.stdout and "Failed to load" not in done.stderr


def trace_flex_on_the_cpu():
    """Forward and backward through torch's own reference for it, which ignores the blocks and applies the rule."""
    mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None).start()
    gpu._fused_flex_attention = torch.compile(gpu.flex_attention, dynamic=True, backend="aot_eager")
    kernels.candidates = lambda *_: [gpu.Flex]


def flex_run(folder, settings):
    trace_flex_on_the_cpu()
    step = reference.awkward_step() + [reference.sequence([*range(150), *[n] * (20 + n)], 9) for n in range(6)]
    rows = reference.as_rows(step)
    module, watch = fit(folder, rows, "single", settings, {"max_steps": 2, "val_data": rows, "max_val": 3})
    assert module.plan.kernels == {"tree": gpu.Flex}
    return counters["stats"]["unique_graphs"], watch.gradients[0], step


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"lora_r": 4, "lora_targets": "v_proj"}], ids=str)
def test_flex_attention_is_compiled_once_for_the_check_validation_and_training(tmp_path, settings):
    folder = tiny.save_model(tmp_path, "window", head_dim=16)
    ((graphs, gradient, step),) = run_ranks(flex_run, folder, settings | {"micro_batch_tokens": 384}).succeeded().values
    assert graphs == 1
    if "lora_r" not in settings:
        assert reference.relative_error(gradient, reference.plain_gradients(reference.load(folder), step)[1]) < 3e-2


def test_the_block_mask_covers_a_microbatch_past_8192_tokens(tmp_path):
    """The packing check adds two short sequences to the run's longest, which may have 8,179 tokens."""
    step = [reference.sequence(np.arange(length) % 200 + length % 7, 2) for length in (8179, 12, 9)]
    microbatch = tree.merge(step, "tree")
    mask = microbatch_masks(wrapper(tmp_path, "llama", "bf16"), microbatch, gpu.Flex).kernel.block_mask
    last, keys = torch.tensor(microbatch.size - 1), torch.arange(microbatch.size)
    assert microbatch.size > 8192 and mask.seq_lengths == (microbatch.size + gpu.BLOCK,) * 2
    assert mask.mask_mod(0, 0, last, keys).nonzero()[:, 0].tolist() == list(range(microbatch.size - 8, microbatch.size))


@pytest.mark.parametrize(
    ("cause", "shown"),
    [
        (RuntimeError("Failed to find C compiler."), "RuntimeError: Failed to find C compiler."),
        (ValueError("at 3:4:\n  x = tl.dot(a, b)\n  ^\nAssertionError: K >= 16"), "at 3:4: AssertionError: K >= 16"),
    ],
)
def test_a_compilers_failure_is_reported_with_its_cause(cause, shown):
    assert first_line(BackendCompilerFailed(print, cause, None)).endswith(shown)


def offloaded_shards_wrapped_by_from_local(folder, checkpoint):
    """On a GPU's mesh, `from_local` moves its tensor to the GPU."""
    wrapped, from_local = [], DTensor.from_local

    def recording(local, *args, **kwargs):
        wrapped.extend([local.shape] if local.is_floating_point() and not local.is_meta else [])
        return from_local(local, *args, **kwargs)

    with mock.patch.object(DTensor, "from_local", recording):
        from sftlib.cli.main import main

        flags = [*map(str, folder), "--cpu-offload", "--ckpt-folder", str(checkpoint), "--auto-resume"]
        assert main(["train", *flags, "--stop-at-step", "1"]) == main(["train", *flags]) == 0
    return wrapped


def test_offloaded_shards_never_go_to_the_meshs_device_in_a_load_a_resume_or_an_export(tmp_path):
    outcome = run_ranks(offloaded_shards_wrapped_by_from_local, runs.tiny_run(tmp_path, "tied"), tmp_path / "run")
    assert outcome.succeeded().values == [[]] and (tmp_path / "run/final").exists()


class TF32(TorchFunctionMode):
    """Keeps 10 bits of a linear layer's operands while torch's setting allows that."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.linear and torch.backends.cuda.matmul.fp32_precision == "tf32":
            noise = 1 + 2**-11 * torch.randn(args[0].shape)  # a GPU's rounding differs with the shapes
            args = (args[0] * noise, *args[1:])
        return function(*args, **kwargs or {})


def check_with_tf32(folder, switch):
    exec(switch)
    with TF32():
        verdict = check_packing(wrapper(folder, "llama"))
    return verdict.refused, torch.backends.cuda.matmul.fp32_precision


@pytest.mark.parametrize(
    "switch",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
def test_the_fp32_packing_check_runs_without_tf32_and_leaves_it_on(tmp_path, switch):
    assert run_ranks(check_with_tf32, tmp_path, switch).succeeded().values == [({}, "tf32")]


def decoding_method_with_tf32(folder):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with TF32():
        return choose_method(
            wrapper(folder, "llama"),
            ExecutionPlan(packer=Packer(packing="tree", micro_batch_tokens=128)),
            range(20),
            Ranks(),
        )


def test_tf32_does_not_cost_an_fp32_model_its_fastest_decoding(tmp_path):
    assert run_ranks(decoding_method_with_tf32, tmp_path).succeeded().values == ["tree"]


@pytest.mark.parametrize(
    ("capability", "precision", "is_grouped"),
    [((9, 0), "bf16", True), ((9, 0), "fp32", False), ((7, 5), "fp16", False)],
)
def test_sdpa_gets_no_cudnn_and_grouped_heads_only_with_flash(tmp_path, monkeypatch, capability, precision, is_grouped):
    calls, attend = [], functional.scaled_dot_product_attention

    def recording(*args, **options):
        calls.append((options.get("enable_gqa", False), torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(*args, **options)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", recording)
    monkeypatch.setattr(wrapper_module, "sdpa_backends", lambda _, dtype: kernels.sdpa_backends(CUDA, dtype))
    llama = wrapper(tmp_path, "llama", precision)
    with llama.evaluating(ExecutionPlan()):
        summed_loss(llama, tree.alone(reference.sequence(range(9), 3)))
    assert calls == [(is_grouped, False)] * 2 and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_card_older_than_ampere_gets_fp16_and_no_kernel_that_it_cannot_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert hardware.best_precision(CUDA) == "fp16"
    assert kernels.candidates(CUDA, "tree", torch.float16) == kernels.candidates(CUDA, "flat", torch.float16) == []


@pytest.mark.parametrize("tokens", [33, 48])
def test_a_devices_dense_mask_has_rows_that_sdpa_need_not_copy(tokens):
    places = torch.arange(tokens, device="meta")
    mask = masks.attention_masks(tiny.model().config, masks.visible(places), places, places, torch.float16)
    assert mask.shape == (1, 1, tokens, tokens) and [stride % 16 for stride in mask.stride()] == [0, 0, 0, 1]


def mesh_timeouts(folder):
    module, _ = fit(folder, tiny.squad_rows(1), "fsdp2", layout={"tensor_parallel": 2, "timeout_minutes": 77})
    groups = module.wrapper.parallel.mesh.get_all_groups()
    return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}


def test_every_group_of_the_mesh_waits_as_long_as_the_run_says(tmp_path):
    found = run_ranks(mesh_timeouts, tiny.save_model(tmp_path), ranks=2).succeeded().values
    assert found == [{timedelta(minutes=77)}] * 2


def plan_for_a_gpu():
    first_plan = planning.first_plan
    planning.first_plan = lambda *given: replace(first_plan(*given), on_gpu=True)


def traceable_flash(query, key, value, starts, *_, scale, window_size, **grouping):
    places = torch.arange(query.shape[0])
    sequence = (places[:, None] >= starts).sum(1)
    sees = (sequence[:, None] == sequence) & (places[:, None] >= places)
    heads = [part.transpose(0, 1)[None] for part in (query, key, value)]
    return functional.scaled_dot_product_attention(*heads, sees, scale=scale, **grouping)[0].transpose(0, 1)


def graphs_at_each_step(folder):
    """Each step has two rows: a long tree, a short one, two that share nothing, and so on with other lengths."""
    plan_for_a_gpu()
    trace_flex_on_the_cpu()
    compile, gpu.varlen.varlen_attn = torch.compile, traceable_flash
    torch.compile = lambda function, dynamic, options=None: compile(function, dynamic=dynamic, backend="aot_eager")
    kernels.candidates = lambda _, layout, __: [gpu.VariableLength if layout == "flat" else gpu.Flex]
    rows, graphs, seen = [], [], set()
    for number, (shared, own) in enumerate([(200, 40), (30, 5), (0, 50), (150, 90), (0, 7), (100, 14), (200, 28)]):
        rows += [reference.sequence([number + 9] * shared + [n + 2 * number + 50] * own, 3) for n in range(2)]

    class Count(lightning.Callback):
        def on_train_batch_start(self, trainer, module, step, *_):
            graphs.append(counters["stats"]["unique_graphs"])
            seen.update((part.layout, part.size >= 256) for part in step.share.microbatches)

    steps = {"global_batch_size": 2, "shuffle": "none"}
    settings = {"compile": True, "micro_batch_tokens": 512, "lr": 1e-9}
    _, watch = fit(folder, reference.as_rows(rows), "single", settings, steps, callbacks=[Count()])
    return [*graphs, counters["stats"]["unique_graphs"]], seen, watch.gradients[1], rows[2:4]


def test_a_gpus_blocks_are_compiled_before_the_first_step_for_flat_rows_and_short_and_long_trees(tmp_path):
    folder = tiny.save_model(tmp_path, head_dim=16)
    ((graphs, seen, gradient, step),) = run_ranks(graphs_at_each_step, folder).succeeded().values
    assert seen >= {("tree", True), ("tree", False), ("flat", False)}
    assert graphs == [5] * 8  # flex alone, the loss, and the block for each of three layouts
    assert reference.relative_error(gradient, reference.plain_gradients(reference.load(folder), step)[1]) < 1e-4


def untraceable_blocks(folder):
    trace_flex_on_the_cpu()
    compile = torch.compile
    torch.compile = lambda function, dynamic, options=None: (
        function if options else compile(function, dynamic=dynamic, backend="eager")
    )
    with pytest.raises(ValueError, match="can trace no part"):
        fit(folder, tiny.squad_rows(1), "single", {"compile": True})


def test_flex_attentions_own_graph_is_not_taken_for_a_traced_block(tmp_path):
    run_ranks(untraceable_blocks, tiny.save_model(tmp_path, head_dim=16)).succeeded()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_estimate_counts_what_cudas_autocast_keeps_in_fp32(tmp_path, checkpointed):
    """`gelu_new` keeps its input and two more in fp32 and one in 16 bits, where torch's GELU keeps one in 16 bits."""
    tokens, found = 200, {}
    for activation in ("gelu_new", "gelu_pytorch_tanh"):
        source = wrapper(tmp_path / activation, "gpt2", activation_function=activation, n_layer=24).source
        empty = on_meta(source, "bf16", torch.bfloat16)
        if checkpointed:
            empty.enable_activation_checkpointing()
        found[activation] = pass_bytes(empty, tree.alone(reference.sequence([1] * tokens, 2)), on_gpu=True)
    in_layers = (found["gelu_new"] - found["gelu_pytorch_tanh"]) / (12 * tokens * 4 * 32)
    assert 1 <= in_layers < 2.5 if checkpointed else 24 <= in_layers < 26


def gathers_in_a_validation(folder):
    gather, counts = _fsdp_param_group.foreach_all_gather, []
    _fsdp_param_group.foreach_all_gather = lambda *given: counts.append(1) or gather(*given)
    rows = tiny.squad_rows(1, seed=1)[:1]  # so the other rank has no prompt
    module, _ = fit(folder, tiny.squad_rows(1), "fsdp2", {"max_new_tokens": 20}, {"val_data": rows})
    fit_ = module.current_fit
    assert module.plan.keeps_gathered
    counts.clear()
    fit_.validation.run(fit_.engine)
    return len(counts)


def test_fsdp2_gathers_each_block_once_for_all_generated_tokens(tmp_path):
    found = run_ranks(gathers_in_a_validation, tiny.save_model(tmp_path), ranks=2).succeeded().values
    assert found[0] == found[1] <= 3 * 5  # the root and two blocks, for the losses, the answers and the decoding check


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_gpu_run_names_the_packages_that_a_hybrid_models_kernels_are_in(tmp_path, on_gpu):
    flags = [*runs.tiny_run(tmp_path, "mamba", passages=1), "--max-steps", 1, "--ckpt-folder", tmp_path / "run"]
    out = sftlib("train", *flags, before=plan_for_a_gpu if on_gpu else None).succeeded().out
    assert bool(re.search("pip install .*mamba.ssm", out)) == on_gpu


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
        "NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'",
        None,
    ],
)
def test_any_librarys_lack_of_memory_has_the_step_repeated_in_smaller_passes(tmp_path, text):
    class Fail(lightning.Callback):
        def on_train_start(self, trainer, module):
            def once(*_):
                hook.remove()
                raise RuntimeError(text) if text else BackendCompilerFailed(print, torch.OutOfMemoryError(), None)

            hook = module.model.register_forward_pre_hook(once)

    folder, step = tiny.save_model(tmp_path), reference.awkward_step()
    module, watch = fit(folder, reference.as_rows(step), callbacks=[Fail()])
    _, plain = reference.plain_gradients(reference.load(folder), step)
    assert module.plan.oom_micro_batch_tokens and reference.relative_error(watch.gradients[0], plain) < 1e-4


def test_a_gpus_chunks_of_logits_are_a_quarter_of_the_micro_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 260)
    llama, sizes = wrapper(tmp_path, "llama"), []
    with llama.evaluating(ExecutionPlan(on_gpu=True, head_use="chunked")):
        microbatch = tree.alone(reference.sequence(range(81), 70))
        summed_loss(llama, microbatch, lambda logits, _: sizes.append(len(logits)) or logits[:, 0])
    assert len(sizes) == 4 and sum(sizes) == 70


def count_broadcasts(path):
    broadcast = torch.distributed.broadcast
    torch.distributed.broadcast = lambda tensor, src, **more: path.touch() or broadcast(tensor, src, **more)


def test_several_ranks_send_no_flag_over_the_device_and_call_nothing_deprecated(tmp_path):
    flags = [*runs.tiny_run(tmp_path), "--ckpt-folder", tmp_path / "run"]
    outcome = sftlib("train", *flags, ranks=2, before=partial(count_broadcasts, tmp_path / "sent")).succeeded()
    assert not (tmp_path / "sent").exists() and "FutureWarning" not in outcome.err


def test_one_call_leaves_the_gpus_generators_as_they_were(tmp_path, monkeypatch):
    import sftlib

    restored = {}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: f"state {device}")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.update({device: state}))
    rows = tiny.squad_rows(1)
    sftlib.train(tiny.save_model(tmp_path / "model"), rows, accelerator="cpu", ckpt_folder=tmp_path / "run")
    assert restored == {0: "state 0", 1: "state 1"}
