"""Writing, finding, verifying and exporting checkpoints.

On disk   `layout` has the names, `store` locks, publishes and removes, and `atomic` makes that safe from a kill.
Saving    `state` takes the live tensors, `shards` cuts them into files, and `writer` writes them with a `manifest`.
Resuming  `run_folder` picks a checkpoint, `record` says whether the run is the same, and `state` restores it.
Using     `locate` finds the weights that a path means, `export` and `merge` make a plain model, and `verify` loads one.
"""
