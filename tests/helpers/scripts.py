"""Scripts for the tests of TorchScript, which needs their source in a file."""

import enum
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# What the arguments decide.


def checks_and_sizes(x: Tensor, scale: float = 2.0, mode: str = "sum", bias: Tensor | None = None):
    assert x.dim() >= 2, "needs a matrix"
    if mode not in ["sum", "mean"]:
        raise ValueError(f"unknown mode {mode}")
    sizes: list[int] = []
    for size in x.shape[:-1]:
        sizes.append(size)
    y = x.reshape(sizes + [2, x.size(-1) // 2]) * scale
    y = y.sum(-1) if mode == "sum" else y.mean(-1)
    return y if bias is None else y + bias


def containers(x: Tensor):
    parts = {"a": x, "b": x * 2}
    parts["c"] = parts["a"] + parts.get("b", x)
    del parts["a"]
    rows = [value for value in parts.values()]
    rows.insert(0, x.neg())
    rows[1] = rows.pop() + 1
    pair = (rows[::-1], len(parts))
    first, count = pair
    for key, value in parts.items():
        if key.upper().startswith("C"):
            first += [value]
    return torch.stack(first) * count


def short_loop(x: Tensor):
    for i in range(3):
        x = F.relu(x) + i
    return x


def layers_in_a_list(x: Tensor):
    weights = [x * i for i in range(12)]
    for weight in weights:
        x = x + weight
    return x


def numbers(x: Tensor):
    n = x.numel()
    k = (n << 2) % 7 + (n & 3) + abs(-n) + max([1, n, 2]) + sum([n, 1]) + divmod(n, 4)[1]
    return x * math.sqrt(n) + math.cos(k) + math.log(n, 2.0) + math.gcd(n, 6) + min(0.5, n)


def made_of_numbers(x: Tensor):
    return (
        x.sum() + torch.tensor([[1.0, 2.5]]) * torch.tensor(x.size(0)) + torch.tensor([x.dim(), 1])
    )


def without_gradients(x: Tensor):
    with torch.no_grad():
        return abs(x).to(torch.float64).cpu()


# What the data decides.


def branch(x: Tensor):
    if x.sum() > 0:
        y = x * 2
    elif float(x.min()) < -1.5:
        y = x.cos()
    else:
        y = x - 1
    return y + 1


def branch_that_may_return_its_input(x: Tensor):
    return x if x.sum() > 0 else -x


def branch_that_writes(x: Tensor):
    y = x.clone()
    if x.sum() > 0:
        y[0] += 1
        x.mul_(2)
    return y


def branch_then_write(x: Tensor):
    y = x if x.sum() > 0 else x * 2
    y.add_(1)
    return y * 1


def branches_of_other_sizes(x: Tensor):
    return (x[:2] if x.sum() > 0 else x.t()).sum(0)


def until_converged(x: Tensor):
    steps = 0
    while True:
        y = torch.cos(x)
        if (y - x).abs().max() < 1e-3:
            break
        x = y
        steps += 1
    return x, steps


def while_large(x: Tensor):
    error = float(x.abs().max())
    while error > 1.0:
        x = x / 2
        error = float(x.abs().max())
    return x, error


def skips_and_returns(x: Tensor):
    total = torch.zeros(1)
    for i in range(100):
        if i % 3 == 0:
            continue
        total += x.abs().mean()
        if total > 20:
            return total * i
    return total


def swaps(x: Tensor):
    a, b = x * 1, x * 2
    for _ in range(41):
        a, b = b, (a + b) / 2
    return a - b


def nested_loops(x: Tensor):
    out = torch.zeros(20, 20)
    v = x.flatten().repeat(20)
    for i in range(20):
        for j in range(i + 1):
            out[i, j] = v[i] * v[j] + j
    return out


def counted_while(x: Tensor):
    rows = x.repeat(20, 1)
    total = torch.zeros(x.size(1))
    i = 1
    while i < rows.size(0):
        total = total * 0.5 + rows[i] - rows[i - 1]
        i += 2
    return total, i


def collatz(x: Tensor):
    n = int((x > 0).sum()) + 20
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return x * steps


def counts_in_a_tensor(x: Tensor):
    count = torch.tensor(0.0)
    for _ in range(50):
        x = x + float(count)
        count += 1
    return x


def running_sums(x: Tensor):
    sums = [x[0]]
    for row in x.repeat(15, 1).unbind(0):
        x = x * 0.5 + row
        sums.append(x.sum(0))
    return torch.stack(sums, 1), torch.cat(sums)


def checks_its_data(x: Tensor):
    if bool((x > 100).any()):
        raise ValueError("too large")
    return x + 1


def sized_by_an_item(x: Tensor):
    return x[: int((x > 0).sum().item()) % 3 + 1].sum(0) * x.max().item()


def grows(x: Tensor):
    while x.abs().sum() < 300:
        x = torch.cat([x, x[-1:] * 1.1 + 1])
    return x


def masks(x: Tensor):
    picked = x[x > 0]
    x = x.clone()
    x[x < 0] = x[x < 0] * 2
    return F.softmax(picked, 0), x.nonzero(), x[:, x[0] > 0], torch.masked_select(x, x[0] < 0)


def keeps_some(x: Tensor):
    kept: list[Tensor] = []
    alias = kept
    for row in x:
        if row.sum() > 0:
            alias.append(row * 2)
    return kept, len(kept)


def finds_or_not(x: Tensor):
    found: Tensor | None = None
    for row in x:
        if found is None and row[0] > 0.5:
            found = row
    return found


def tallies(x: Tensor):
    counts: dict[str, int] = {}
    signs: list[int] = x.flatten().sign().long().tolist()
    for sign in signs:
        key = "sign " + str(sign)
        counts[key] = counts.get(key, 0) + 1
    return counts


def endless(x: Tensor):
    while x.sum() < float("inf"):
        x = torch.cos(x)
    return x


def endless_and_changing(x: Tensor):
    while x.sum() < float("inf"):
        x = x.cos().t()[:, :2]
    return x


def draws(x: Tensor):
    out = torch.zeros(40, 3)
    for i in range(40):
        out[i] = torch.rand(3) if x.sum() > 0 else torch.rand(3) + torch.rand(3)
    return out + torch.rand(3)


def recurrent(x: Tensor, h: Tensor, w: Tensor, u: Tensor):
    outputs: list[Tensor] = []
    inputs = x.unbind(0)
    for i in range(len(inputs)):
        h = torch.tanh(inputs[i] @ w.t() + h @ (u * 0.5))
        outputs += [h]
    return torch.stack(outputs), h


# The forms of arguments and results.


class Pair(NamedTuple):
    first: Tensor
    count: int


class Way(enum.Enum):
    UP = 1
    DOWN = 2


class Box:
    def __init__(self, contents: Tensor):
        self.contents = contents

    def doubled(self):
        self.contents = self.contents * 2
        return self.contents


def forms(
    pair: Pair, named: dict[str, Tensor], way: Way, extra: int | Tensor, *, dtype: torch.dtype
):
    box = Box(pair.first if way == Way.UP else -pair.first)
    box.doubled()
    more = extra if isinstance(extra, Tensor) else torch.full([1], extra)
    return Pair((box.doubled() + more).to(dtype), pair.count + way.value), {
        k: v + 1 for k, v in named.items()
    }


@torch.jit.ignore
def in_python(x: Tensor) -> Tensor:
    return x


def calls_python(x: Tensor, wanted: bool):
    return in_python(x) if wanted else x + 1


def factorises(x: Tensor):
    return torch.linalg.pinv(x * 2).abs() + 1


class Stateful(torch.nn.Module):
    previous: Tensor | None
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)])
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("average", torch.zeros(4))
        self.calls, self.previous, self.seen, self.gains = 0, None, [], {"out": 0.5}

    def forward(self, x: Tensor):
        for layer in self.layers:
            x = layer(x) + x
        self.total += x.sum(0)
        if x.sum() > 0:
            self.average = self.average * 0.9 + x.mean(0)
            self.calls += 1
        previous = self.previous
        self.previous = x if previous is None else torch.cat([previous, x])
        self.seen.append(x.size(0))
        history = x.sum(0) if previous is None else previous.sum(0)
        return (
            (x + self.total + self.average + history) * self.gains["out"]
            + self.calls
            + sum(self.seen)
        )


def spectrum(x: Tensor):
    z = torch.fft.rfft(x * 2).asinh() * 3
    if z.dim() > 1:
        z = torch.cat([z, z.conj()])
    return (z.abs() + 1).log(), z


def tells_types(x: Tensor):
    pair = (x, x)
    return isinstance(x, (list, tuple)), isinstance([x], list), isinstance(pair, (list, tuple))


def same_dtype(x: Tensor, y: Tensor):
    return x.to(y.dtype)


def same_or_not(x: Tensor, y: Tensor):
    z = x if x.sum() > 0 else y
    return x is y, z is x, x * 1 is x
