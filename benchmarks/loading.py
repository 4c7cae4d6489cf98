"""The share of an epoch that goes to making its batches: picking, scaling and augmenting the images, on the CPU.

It takes the options of `minidl train`.

    python benchmarks/loading.py --flip --crop 4 --cutout 8
"""

import argparse
import time
from dataclasses import replace

from minidl.cli.options import add_settings, given_settings
from minidl.training import Settings, Trainer, load_data


def seconds(iterator):
    start = time.perf_counter()
    for _ in iterator:
        pass
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_settings(parser, without=("epochs", "device"))
    settings = Settings(**given_settings(parser.parse_args()), epochs=1)
    data = load_data(settings)
    seconds(Trainer(replace(settings, limit=4 * settings.batch_size), data).steps())  # compiles the kernels
    trainer = Trainer(settings, data)
    loading, epoch = seconds(trainer.batches.starting_at(0)), seconds(trainer.steps())
    print(f"{settings.title}: batches take {loading:.2f} s of an epoch of {epoch:.2f} s, or {loading / epoch:.1%}")


if __name__ == "__main__":
    main()
