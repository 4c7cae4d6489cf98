"""Train one recipe in minidl and in PyTorch, and print the accuracy and the time of each.

Both start from the same weights and see the same batches. The time covers training and a test after each epoch, but
not reading the data or a warm-up on a few batches. Each has its own process. PyTorch runs channels-last, with its fused
optimizer and a fair allocator, both eagerly and under torch.compile.
It takes the options of `minidl train`, for data of the size that workloads.py has the model for.

    python -m benchmarks.accuracy --data mnist --epochs 3
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import minidl
from benchmarks import workloads
from benchmarks.contenders import contender
from minidl.cli.options import add_settings, given_settings
from minidl.training import Settings, Trainer, load_data


def with_minidl(trainer):
    for _ in trainer.steps():
        pass
    return trainer.history[-1].test_accuracy


def with_pytorch(trainer, compiled=False):
    """Follow the recipe of an unstarted trainer."""
    import torch

    torch.set_num_threads(minidl.get_num_threads())
    settings, test = trainer.settings, trainer.data.test
    model = workloads.build(torch.nn, settings.model)
    model.load_state_dict({key: torch.tensor(value.cpu().numpy()) for key, value in trainer.model.state_dict().items()})
    dtype = torch.float64 if settings.dtype == "float64" else torch.float32
    model.to(settings.device, dtype, memory_format=torch.channels_last)
    options = {"lr": settings.peak_lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, **options)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.peak_lr, total_steps=trainer.total_steps)
    scaler = torch.amp.GradScaler(settings.device, enabled=settings.dtype == "float16")
    torch.backends.cudnn.benchmark = True
    model = torch.compile(model, dynamic=False) if compiled else model

    @torch.autocast(settings.device, torch.float16, enabled=settings.dtype == "float16")
    def scores(images):
        return model(torch.from_dlpack(images).contiguous(memory_format=torch.channels_last)).to(dtype)

    for epoch in range(settings.epochs):
        model.train()
        for images, labels in trainer.batches.starting_at(epoch * len(trainer.batches)):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(
                scores(images.array), torch.from_dlpack(labels.array), label_smoothing=settings.label_smoothing
            )
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        model.eval()
        with torch.no_grad():
            parts = (test.images[i : i + settings.batch_size] for i in range(0, len(test), settings.batch_size))
            guesses = torch.cat([scores(trainer.batches.inputs.scale(part, settings)).argmax(1) for part in parts])
        accuracy = (guesses.cpu().numpy() == test.labels).mean()
    return accuracy


def timed(pipe, train, settings):
    data = load_data(settings)
    leftover = min(settings.limit or len(data.train), len(data.train)) % settings.batch_size
    train(Trainer(replace(settings, epochs=1, limit=4 * settings.batch_size + leftover), data))  # meets every shape
    trainer = Trainer(settings, data)
    start = time.perf_counter()
    pipe.send((train(trainer), time.perf_counter() - start))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_settings(parser, without=("norm", "schedule"))
    settings = Settings(**given_settings(parser.parse_args()))
    print(f"{settings.title}, {settings.epochs} epochs, {settings.device}, {minidl.get_num_threads()} threads")
    recipes = {"minidl": with_minidl, "PyTorch": with_pytorch, "torch.compile": partial(with_pytorch, compiled=True)}
    for name, train in recipes.items():
        with contender(timed, train, settings, is_peer=name != "minidl") as pipe:
            accuracy, seconds = pipe.recv()
        print(f"{name:16} {accuracy:7.2%} {seconds:8.1f} s", flush=True)


if __name__ == "__main__":
    main()
