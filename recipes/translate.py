"""Prompt to response, such as translation, in little memory. Give it a table of pairs: --data pairs.tsv

It holds out 3% of the pairs, and every 50 steps shows and scores the model's outputs for a sample of them.
"""

from sftlib import default_config, run_recipe

config = default_config()
config.data.val_fraction = 0.03
config.optimizer.optimizer = "adafactor"
config.execution.strategy = "fsdp2"
config.evaluation.eval_every = 50
config.evaluation.best_metric = "chrf"

if __name__ == "__main__":
    raise SystemExit(run_recipe(config))
