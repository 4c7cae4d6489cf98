"""Train a small character-level GPT on a text file, with any norm, and write some text with it.

    python examples/gpt.py shakespeare.txt --norm rms

The defaults are those of nanoGPT's example for a CPU. The last tenth of the text is held out for validation.
"""

import argparse
import gzip
import lzma
import math
import sys
import time
from pathlib import Path

import numpy as np
from minidl.nn import functional as F

import minidl
from minidl import nn, optim

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="a UTF-8 text file, which may end in .gz or .xz")
parser.add_argument("--norm", default="layer", help="a name, or file.py:MyNorm (default: layer)")
for name, default in {"layers": 4, "heads": 4, "width": 128, "context": 64, "batch-size": 12, "steps": 2000}.items():
    parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"default: {default}")
parser.add_argument("--lr", type=float, default=1e-3, help="the peak learning rate (default: 0.001)")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--prompt", default="", help="how the sample starts (default: as the text does)")
parser.add_argument("--sample", type=int, default=300, metavar="N", help="characters to write (default: 300)")
args = parser.parse_args()

try:
    with {".gz": gzip.open, ".xz": lzma.open}.get(args.text.suffix, open)(
        args.text, "rt", encoding="utf-8-sig"
    ) as file:
        text = file.read()
except UnicodeDecodeError:
    parser.error(f"{args.text} is not UTF-8 text. Save it again with that encoding.")
except (OSError, EOFError, lzma.LZMAError) as error:
    parser.error(f"cannot read {args.text}: {error}")
if min(args.layers, args.heads, args.width, args.context, args.batch_size, args.steps) < 1:
    parser.error("the sizes and the number of steps must be at least 1")
if len(text) <= 10 * (args.context + 1):
    parser.error(f"the text needs over {10 * (args.context + 1)} characters. Give a longer one, or lower --context.")
alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
if unknown := set(args.prompt) - alphabet.keys():
    parser.error(f"the prompt has the character {min(unknown)!r}, which the text does not")
training, validation = np.split(np.array([alphabet[character] for character in text]), [len(text) * 9 // 10])


class GPT(nn.Module):
    """Characters (N, T) -> for each, the scores (N, T, alphabet) of the next one."""

    def __init__(self, width):
        self.embed, self.position = nn.Embedding(len(alphabet), width), nn.Parameter(minidl.empty(args.context, width))
        block = nn.TransformerEncoderLayer(
            width, args.heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True, bias=False
        )
        self.blocks = nn.TransformerEncoder(block, args.layers, nn.LayerNorm(width))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # what a block adds to its shortcut starts smaller, the more blocks there are
                is_added = name.endswith(("out_proj.weight", "linear2.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * args.layers if is_added else 1))

    def forward(self, characters):
        x = self.embed(characters) + self.position[: characters.shape[1]]
        return F.linear(self.blocks(x, is_causal=True), self.embed.weight)


def loss_at(data, starts):
    windows = minidl.tensor(data[starts[:, None] + np.arange(args.context + 1)])
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@minidl.no_grad()
def validation_loss():
    starts = np.arange(0, len(validation) - args.context, args.context)
    model.eval()
    total = sum(loss_at(validation, part).item() * len(part) for part in np.array_split(starts, -(-len(starts) // 64)))
    model.train()
    return total / len(starts)


@minidl.no_grad()
def sees_the_future():
    characters = minidl.tensor(np.resize(training, (max(args.batch_size, 2), args.context + 1))[:, :-1])
    changed = minidl.cat([characters[:, :1], (characters[:, 1:] + 1) % len(alphabet)], 1)
    with nn.hold_statistics(model):
        return not minidl.allclose(model(characters)[:, 0], model(changed)[:, 0], atol=1e-5)


def rate(step):
    """A share of the peak: it rises for a twentieth of the steps, and then falls to a tenth along a cosine."""
    warmup = args.steps // 20
    if step < warmup:
        return (step + 1) / warmup
    return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup) / (args.steps - warmup)))


minidl.manual_seed(args.seed)
model = minidl.compile(nn.replace_norms(GPT(args.width), args.norm, verbose=False))
if sees_the_future():
    print(f"{args.norm} mixes positions, so training sees the future. Trust only the validation loss.", file=sys.stderr)
parameters = list(model.parameters())
matrices, others = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim <= 1]
groups = [{"params": matrices, "weight_decay": 0.1}] + [{"params": others, "weight_decay": 0}] * bool(others)
optimizer = optim.AdamW(groups, args.lr, betas=(0.9, 0.99))
schedule = optim.lr_scheduler.LambdaLR(optimizer, rate)
print(f"{sum(p.numel() for p in parameters):,} parameters, {len(text):,} characters of {len(alphabet)} kinds")

rng, start = np.random.default_rng(args.seed), time.perf_counter()
for step in range(1, args.steps + 1):
    optimizer.zero_grad()
    loss = loss_at(training, rng.integers(len(training) - args.context, size=args.batch_size))
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    schedule.step()
    if step % 500 == 0 or step == args.steps:
        seconds = time.perf_counter() - start
        print(f"step {step}: training loss {loss.item():.3f}, validation loss {validation_loss():.3f}, {seconds:.0f} s")

written = [alphabet[character] for character in args.prompt or text[0]]
with minidl.no_grad():
    for _ in range(args.sample):
        recent = written[-args.context :]
        window = minidl.tensor([recent + [0] * (args.context - len(recent))])  # one shape, so one compiled plan
        written.append(minidl.multinomial(model.eval()(window)[0, len(recent) - 1].softmax(0), 1).item())
sys.stdout.reconfigure(errors="replace")
print("\n" + "".join(map(list(alphabet).__getitem__, written)))
