"""Planning and packing a step for many ranks, simulated in one process: the time it takes, and the balance."""

import argparse
import statistics
import time

from sftlib.checkpoint.locate import find_model
from sftlib.data.batching.packing import Packer, costs
from sftlib.data.batching.sampler import BatchSampler
from sftlib.data.corpus.prepare import prepare
from sftlib.settings.data import DataSettings
from sftlib.settings.model import ModelSettings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default=ModelSettings.model)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--examples-per-rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    data = DataSettings(options.data)
    dataset = prepare(data, find_model(ModelSettings(options.model)).encoder(data), 0).train
    packer = Packer(packing="tree", micro_batch_tokens=4096, costs=costs(on_gpu=True, sharded=False))

    print("| Ranks | Examples a step | One rank's time | Busiest rank over the mean, median (worst) | Repeated |")
    print("|---|---|---|---|---|")
    for ranks in options.ranks:
        if (batch := ranks * options.examples_per_rank) > len(dataset):
            raise SystemExit(f"{ranks} ranks need {batch} examples, and the data has {len(dataset)}")
        seconds, excess, repeated = [], [], []
        for seed in range(options.steps):
            started = time.process_time()
            examples = BatchSampler(dataset.groups, batch, "groups", seed).examples(0)
            sequences = [sequence for example in examples for sequence in dataset.sequences(example)]
            packer.microbatches(sequences, ranks // 2, ranks)
            seconds.append(time.process_time() - started)
            loads = [
                sum(microbatch.size for microbatch in packer.microbatches(share))
                for share in packer.split_across_ranks(sequences, ranks)
            ]
            excess.append(max(loads) / statistics.mean(loads) - 1)
            repeated.append(sum(loads) / sum(microbatch.size for microbatch in packer.microbatches(sequences)) - 1)
        print(
            f"| {ranks} | {batch:,} | {1000 * statistics.median(seconds):.0f} ms | "
            f"{statistics.median(excess):.1%} ({max(excess):.1%}) | {statistics.median(repeated):.1%} |"
        )


if __name__ == "__main__":
    main()
