"""Train a ResNet on CIFAR-10, with a recipe for a CPU or for a GPU.

python examples/cifar10.py                   # downloads the data once; or give --data PATH
python examples/cifar10.py --preset gpu
"""

import argparse
from dataclasses import replace

from tqdm import tqdm

import minidl
from minidl.training import Settings, Trainer

PRESETS = {
    # Two epochs are too few to overfit, so augmentation would only slow the learning.
    "cpu": Settings(data="cifar10", model="resnet20", epochs=2, lr=1e-2),
    # The data stays on the GPU, and each step is replayed as one CUDA graph.
    "gpu": Settings(
        data="cifar10",
        model="resnet9",
        epochs=24,
        batch_size=512,
        optimizer="sgd",
        lr=0.2,
        weight_decay=5e-4,
        label_smoothing=0.1,
        flip=True,
        crop=4,
        cutout=8,
        device="cuda",
        dtype="float16",
    ),
}

parser = argparse.ArgumentParser(description="Train a ResNet on CIFAR-10.", argument_default=argparse.SUPPRESS)
parser.add_argument("--preset", choices=PRESETS, default="cpu")
parser.add_argument("--out", default="cifar10.safetensors", help="where the weights go")
parser.add_argument("--data")
parser.add_argument("--epochs", type=int)
parser.add_argument("--device")
parser.add_argument("--dtype")
options = vars(parser.parse_args())
preset, out = PRESETS[options.pop("preset")], options.pop("out")

trainer = Trainer(replace(preset, **options))
for _ in tqdm(trainer.steps(), total=trainer.total_steps, unit="step", leave=False, disable=None):
    if trainer.steps_done % len(trainer.batches) == 0:
        last = trainer.history[-1]
        tqdm.write(f"epoch {last.epoch}: test accuracy {last.test_accuracy:.2%} in {last.seconds:.1f} s")
minidl.save(trainer.model.state_dict(), out)
print(f"Saved the weights as {out}")
