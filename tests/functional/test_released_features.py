"""Runs that sftlib 0.2.0 wrote, one for each feature that stores something of its own. They are never regenerated.

In fixtures/features-1/, each NAME/ was trained with NAME.yaml and stopped halfway, and recorded.json has what an
unbroken run of 0.2.0 gave. `templated` is finished, and `further` starts from it. Of `mirrored` only mirror/ is left.
fixtures/features-2/ has the same for format 2.
"""

import json
import multiprocessing.forkserver
import shutil
from pathlib import Path

import pytest
import torch

from tests import reference, runs
from tests.processes import run_ranks, sftlib

FOLDERS = sorted(Path(__file__).parents[1].glob("fixtures/features-*"))
STORED = {name: folder for folder in FOLDERS for name in json.loads((folder / "recorded.json").read_text())}
RECORDED = {name: json.loads((folder / "recorded.json").read_text())[name] for name, folder in STORED.items()}
RUNS = [name for name in RECORDED if name != "own-optimizer"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, request):
    multiprocessing.forkserver.ensure_running()  # which finds its imports from the working directory
    name = request.getfixturevalue("name") if "name" in request.fixturenames else "own-optimizer"
    monkeypatch.chdir(shutil.copytree(STORED[name], tmp_path / "stored"))


def uncompiled():
    torch.compiler.set_stance("force_eager")  # as 8-bit AdamW's update was recorded


def loss_in_transformers(folder):
    """On the validation rows, as `sftlib data` shows them."""
    shown = sftlib("data", "--model", "base", "--data", "val.jsonl", "--json").succeeded().out
    sequences = [json.loads(line)["sequences"][0] for line in shown.splitlines()]
    step = [reference.sequence(row["input_ids"], sum(row["loss_mask"])) for row in sequences]
    return reference.plain_loss(reference.load(folder), step).item()


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_exports_and_resumes_to_its_recorded_losses(name):
    run, recorded = Path(name), RECORDED[name]
    stored = Path("mirror") if name == "mirrored" else run
    base = ["--base-model", "base"] if name == "new-tokens" else []  # an adapter names the full path that it had
    sftlib("verify", stored, *base).succeeded()
    sftlib("report", stored).succeeded()
    sftlib("export", stored, *base, "--output", "exported").succeeded()
    assert Path("exported/model.safetensors").exists()

    flags = ["--config", f"{name}.yaml", "--ckpt-folder", run, "--auto-resume"]
    out = sftlib("train", *flags, before=uncompiled).succeeded().out
    assert "Restore validated" in out and "Changed since" not in out
    close = {"abs": 5e-3 if name == "fp16" else 1e-4}
    assert runs.losses(run) == pytest.approx(recorded["losses"], **close)
    val_losses = [row["val_loss"] for row in runs.metrics(run, "val_loss")]
    assert val_losses == pytest.approx(recorded["val_losses"], **close)
    assert json.loads((run / "final/manifest.json").read_text())["step"] == recorded["final_step"]
    if name in ("fp16", "adamw8bit", "mirrored"):
        assert loss_in_transformers(run / "final") == pytest.approx(val_losses[-1], abs=0.01)
    if name == "mirrored":
        runs.assert_identical(stored / "final", run / "final")


def go_on_with_an_own_optimizer():
    import lightning

    from sftlib import CausalLMModule, SFTDataModule, make_strategy

    losses = []

    class Mine(CausalLMModule):
        def configure_optimizers(self):
            optimizer = torch.optim.RMSprop(self.parameters(), lr=1e-2, momentum=0.5)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]

        def on_train_batch_end(self, *_):
            losses.append(self.last_metrics["loss"])

    strategy = make_strategy(accelerator="cpu")
    trainer = lightning.Trainer(strategy=strategy, max_epochs=-1, logger=False, enable_checkpointing=False)
    data = SFTDataModule("train.jsonl", global_batch_size=4, max_steps=4)
    trainer.fit(Mine("base", precision="fp32", threads=1), datamodule=data, ckpt_path="own-optimizer")
    return losses


def test_a_stored_checkpoint_of_a_users_own_optimizer_opens_exports_and_resumes():
    sftlib("verify", "own-optimizer").succeeded()
    sftlib("export", "own-optimizer", "--output", "exported", "--dtype", "fp32").succeeded()
    runs.assert_identical(Path("exported"), Path("own-optimizer/hf_weights"))
    (losses,) = run_ranks(go_on_with_an_own_optimizer).succeeded().values
    assert losses == pytest.approx(RECORDED["own-optimizer"]["losses"][2:], abs=1e-4)
