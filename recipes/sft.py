"""Full fine-tuning. Run it with python or torchrun; --help lists the flags."""

from sftlib import default_config, run_recipe

if __name__ == "__main__":
    raise SystemExit(run_recipe(default_config()))
