"""Train one recipe in minidl and in PyTorch, and print the accuracy and the time of each.

Both start from the same weights and see the same batches. The time covers training and a test after each epoch, but
not reading the data or a warm-up on a few batches. PyTorch runs eagerly, channels-last, with its fused optimizer.
It takes the options of `minidl train`, for data of the size that workloads.py has the model for.

    python benchmarks/accuracy.py --data mnist --epochs 3
"""

import argparse
import time
from dataclasses import replace

import torch
import workloads

import minidl
from minidl.cli.options import add_settings, given_settings
from minidl.training import Settings, Trainer, load_data


def with_minidl(trainer):
    for _ in trainer.steps():
        pass
    return trainer.history[-1].test_accuracy


def with_pytorch(trainer):
    """Follow the recipe of an unstarted trainer."""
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_settings(parser, without=("norm", "schedule"))
    settings = Settings(**given_settings(parser.parse_args()))
    data = load_data(settings)
    torch.set_num_threads(minidl.get_num_threads())
    print(f"{settings.title}, {settings.epochs} epochs, {settings.device}, {minidl.get_num_threads()} threads")
    warm_up = replace(settings, epochs=1, limit=4 * settings.batch_size)
    for name, train in {"minidl": with_minidl, f"PyTorch {torch.__version__}": with_pytorch}.items():
        train(Trainer(warm_up, data))
        trainer = Trainer(settings, data)
        start = time.perf_counter()
        accuracy = train(trainer)
        print(f"{name:24} {accuracy:7.2%} {time.perf_counter() - start:8.1f} s", flush=True)


if __name__ == "__main__":
    main()
