"""The settings that each library is tried with. A peer's name gives its attention and its batch."""

CONTENDERS = {
    "sftlib": {},
    "sftlib, flat": {"packing": "flat"},
    "sftlib, compiled": {"compile": True},
    "sftlib, uncompiled": {"compile": False},
    "sftlib, adamw8bit": {"optimizer": "adamw8bit"},
    "sftlib, beside a busy process": {"busy": True},
    "sftlib, 1 thread": {"threads": 1},
    "sftlib, DDP on 2 ranks": {"threads": 1, "strategy": "ddp"},
    "sftlib, FSDP2 on 2 ranks": {"threads": 1, "strategy": "fsdp2"},
}
for _library in ("Trainer", "TRL"):
    CONTENDERS[f"{_library}, defaults"] = {"library": _library}
    for _attention in ("eager", "sdpa"):
        for _batch in (1, 2, 4, 8, 16, 32):
            _name = f"{_library}, {_attention}, {_batch}"
            _tuned = {"library": _library, "attention": _attention, "batch": _batch}
            CONTENDERS[_name] = _tuned | {"by_length": True, "gradient_checkpointing": False}
            CONTENDERS[f"{_name}, compiled"] = CONTENDERS[_name] | {"compile": True}
            if _library == "TRL":
                CONTENDERS[f"{_name}, packed"] = CONTENDERS[_name] | {"padding_free": True}
for _attention in ("eager", "sdpa"):
    for _batch in (1, 2, 4, 8):  # in pairs
        _tuned = CONTENDERS[f"TRL, {_attention}, {_batch}, compiled"]
        CONTENDERS[f"DPOTrainer, {_attention}, {_batch}, compiled"] = _tuned | {"library": "DPOTrainer"}

RANKS = ["sftlib, 1 thread", "sftlib, DDP on 2 ranks", "sftlib, FSDP2 on 2 ranks"]
# One paper fills a pass, and eager attention would keep its whole square in every layer.
ON_PAPERS = "Trainer, sdpa, 1"
# Flat packing has no padding and no sharing, which tells the two gains apart.
ON_PREFERENCES = {
    "dpo": ["sftlib, flat", "DPOTrainer, sdpa, 1, compiled"],
    "dpo-squad": ["sftlib, flat", "DPOTrainer, eager, 2, compiled", "DPOTrainer, sdpa, 4, compiled"],
}
EXTRAS = ["sftlib, adamw8bit", "sftlib, beside a busy process"]
# The attentions are compared at the first batch. The others are tried with the faster one, in heats that fit in memory.
ATTENTIONS = {"cpu": ("eager", "sdpa"), "cuda": ("sdpa",)}
BATCHES = {"cpu": (4, [2, 8], [16]), "cuda": (8, [16, 32])}
