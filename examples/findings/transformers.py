"""Two published findings about norms in transformers, with a small `vit` on the bundled sample.

warmup     Does post-norm need a warm-up where pre-norm does not? (Xiong et al., arXiv:2002.04745)
pointwise  Do DyT and Derf keep up with layer norm? (Zhu et al., arXiv:2503.10622; arXiv:2512.10938)
"""

import argparse
from pathlib import Path

from minidl import lab

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("finding", choices=["warmup", "pointwise"])
parser.add_argument("--out", type=Path, default=Path("findings"), help="where to write")
parser.add_argument("--small", action="store_true", help="a few steps only, to see that it runs")
args = parser.parse_args()
shared = {"batch_sizes": [64], "validation": 0.1} | ({"limit": 256, "image_size": 7, "seeds": 1} if args.small else {})

if args.finding == "warmup":
    models = [f"vit:depth={1 if args.small else 8},width=64,patch=7,pre_norm={pre}" for pre in ("true", "false")]
    for warmup in (0, 2 if args.small else 100):
        size = {"epochs": 1, "lrs": [3e-3]} if args.small else {"epochs": 4, "lrs": [1e-3, 3e-3]}
        options = {"schedule": "constant", "warmup": warmup, "out": args.out / f"warmup-{warmup}", **shared, **size}
        comparison = lab.compare(["layer"], models=models, **options)
        print(f"\nWith {warmup} steps of warm-up")
        for groups in comparison.groups().values():
            for group in groups:
                print(group.model, *group.cells()[2:5], group.mishaps, sep="  ")
else:
    size = {"epochs": 1, "lrs": [3e-3]} if args.small else {"epochs": 5, "lrs": [1e-3, 3e-3, 1e-2], "seeds": 4}
    model, out = f"vit:depth={1 if args.small else 4},width=64,patch=7", args.out / "pointwise"
    print(lab.compare(["layer", "dyt", "derf"], model=model, baseline="layer", out=out, **shared, **size))
