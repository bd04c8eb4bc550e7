"""Full fine-tuning. Run it with python or torchrun; --help lists the flags."""

from sftlib.cli.train import main
from sftlib.config import default_config

if __name__ == "__main__":
    raise SystemExit(main(default_config()))
