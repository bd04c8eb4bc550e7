"""Writing, finding, verifying and exporting checkpoints.

On disk   `layout` has the names, `store` checks, publishes and removes, and `atomic` makes that safe from a kill.
Saving    `writer` cuts the live tensors into `shards`, beside the model's config and tokenizer in `portable` form.
Resuming  `run_folder` picks a checkpoint, `record` says whether the run is the same, and `restore` puts it back.
Using     `locate` finds the weights that a path means, `export` makes a plain model of them, and `verify` loads one.
"""
