"""Writes a random module, with the globals, closures and containers that its code uses.

The grammar has four kinds of expression: matrices of three columns and any number of rows, vectors
of three elements, ints and conditions. All elements are small whole numbers, so no rounding can
make a branch go another way than in eager.
"""

import random
import re

PRELUDE = """\
import dataclasses, math, random, types
import numpy as np
import torch

COUNT, FLAG, SETTINGS, LOG = 2, True, {"scale": 2, "items": [1, 2]}, []
TABLE, ARRAY = torch.arange(3.0).double(), np.arange(3.0)
DRAWS = random.Random(0)

@dataclasses.dataclass
class Pair:
    first: object
    second: object

class Helper:
    gain = 1
    def __init__(self):
        self.total, self.calls = torch.zeros(3).double(), 0
    def scaled(self, x):
        return x * self.gain

OUTER = Helper()

def shift(x):
    return x + COUNT

def make_closure():
    offset, held = 1, torch.ones(3).double()
    def read(x):
        return x + held * offset
    def write(number):
        nonlocal offset
        offset = number
    return read, write

read_closure, write_closure = make_closure()

class Model(torch.nn.Module):
    step = 1
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3).double().requires_grad_(False)
        self.linear.weight.copy_(torch.arange(9).view(3, 3) % 4 - 1), self.linear.bias.fill_(1)
        self.register_buffer("level", torch.ones(3).double())
        self.history, self.cache = torch.zeros(1, 3).double(), None
        self.count, self.flag, self.items, self.table = 0, False, [], {}
        self.helper, self.config = Helper(), types.SimpleNamespace(width=2)

    def forward(self, x, y, k, box):
        global COUNT
        a, b, v, n = x, y, self.level + 1, k
"""

# In a template, `<kind>` stands for an expression, `<block>` for statements, and `|` starts a line.
# The first `_LEAVES[kind]` templates of a kind have no parts.
_LEAVES = {"matrix": 5, "vector": 8, "int": 14, "condition": 6}
_TEMPLATES = {
    "matrix": """
        a; b; x; y; self.history
        (<matrix> + <vector>); (<matrix> * <vector> % 7); (<matrix> - <int>); <matrix>.flip(0)
        torch.cat([<matrix>, <matrix>])[:9]; <matrix>[: <int>]; <matrix>[<int> :]; <matrix>[::2]
        (self.linear(<matrix>) % 5); shift(<matrix>); read_closure(<matrix>); <matrix>.relu()
        self.helper.scaled(<matrix>); OUTER.scaled(<matrix>); <vector>.expand(<int> % 4, 3)
        (a[a[:, 0] > <int>]); (b * 0 + torch.arange(b.shape[0])[:, None]); <matrix>.clone()
        (<matrix> if <condition> else <matrix>); <matrix>.reshape(-1, 1).repeat(1, 3)[:5]
        torch.stack([<vector> for _ in range(1 + <int> % 3)]); <matrix>.roll(<int>, 0)
        torch.ones(<int> % 3, 3, dtype=x.dtype); <matrix>.t().contiguous().t(); <matrix>.cumsum(0)
    """,
    "vector": """
        v; self.level; TABLE; self.helper.total; OUTER.total; box["vector"]; torch.from_numpy(ARRAY)
        self.table.get("key", TABLE)
        (<matrix>.sum(0) % 9); (<vector> + <vector>); (<vector> * <int> % 11); <vector>.flip(0)
        (<vector> if self.cache is None else self.cache); (sum(self.items, <vector>) % 13)
        torch.tensor([<int>, 1, <int>]).double(); torch.full((3,), <int>).double(); <matrix>[0]
        torch.tensor([*<vector>]); <vector>[torch.tensor(<int> % 3)].repeat(3)
        torch.where(<vector> > 1, <vector>, 2); torch.tensor(<vector>.tolist()).double()
        torch.from_numpy(<vector>.numpy() + 1); torch.tensor(np.asarray(<vector>))
        <matrix>[<int> % 2]
    """,
    "int": """
        n; k; 1; 3; a.shape[0]; len(b); x.size(0); COUNT; self.count; self.step; self.config.width
        SETTINGS["scale"]; len(self.items); box["number"]
        (<int> + <int>); (<int> - <int>); (<int> * <int> % 10); (<int> // 2); min(<int>, <int>)
        max(<int>, <int>); int(<matrix>.sum()); <vector>.long()[1].item(); <matrix>.numel()
        math.ceil(<int> / 2); int(math.sqrt(abs(<int>))); SETTINGS["items"][<int> % 2]
        {0: 4, 1: 1}[<int> % 2]; len(str(<int>)); int(<condition>); sum(<vector>.long().tolist())
        len((<vector> > 0).nonzero()); <vector>.argmax().item() * 0
        (lambda m: m.stride(1) if len(m) > 1 else 0)(<matrix>)
    """,
    "condition": """
        FLAG; self.flag; self.training; (self.cache is None); ("key" in self.table); (x is y)
        (<int> > <int>); (<int> == <int>); (<int> % 2 == 0); bool(<vector>.sum() > <int>)
        bool((<matrix> > 2).any()); (not <condition>); (<condition> and <condition>)
        isinstance(<int>, int); (<matrix>.shape == <matrix>.shape); torch.equal(<vector>, <vector>)
        (<int> in (1, 2, 5)); <matrix>.is_contiguous()
    """,
    "result": """
        <matrix>; (<matrix>, <vector>); {"rows": <matrix>, "count": <int>}; [<vector>, <condition>]
        Pair(<matrix>, [<int>, <vector>]); (a, b, v, n)
    """,
}

_PURE = """
    a = <matrix>; b = <matrix>; v = <vector>; n = <int> % 20; a, b = b, <matrix>
    a = a.clone()|a.add_(<vector>); v = v.clone()|v[<int> % 3] = <int>
    if <condition>:|<block>; if <condition>:|<block>|else:|<block>
    for n in range(<int> % 3):|<block>; for v in <matrix>[:2]:|<block>
    if <condition>:|    return <result>; assert <int> != 4, "four"
    try:|<block>|except AssertionError:|<block>
"""
_IMPURE = """
    self.level = <vector> % 7; self.level.add_(<vector>.clone()).remainder_(7); self.count += 1
    self.history = <matrix>[:4] % 5; self.cache = <vector> % 5; self.cache = None
    self.flag = <condition>; self.count = <int> % 5; self.config.width = <int> % 5
    self.items.append(<vector> % 3); del self.items[:1]; self.table["key"] = <vector> % 3
    self.table.pop("key", None); self.helper.total = <vector> % 7; self.helper.calls += 1
    OUTER.total = <vector> % 7; OUTER.calls += 1; COUNT = <int> % 4; write_closure(<int> % 3)
    TABLE.add_(<vector>.clone()).remainder_(5); LOG.append(<int>); LOG.append(<vector> * 1)
    x.add_(1); y[:1] = <vector>.clone(); box["number"] = <int> % 5; box["vector"] = <vector> % 5
    box["vector"].add_(1); n = DRAWS.randrange(4); torch.from_numpy(ARRAY).add_(1).remainder_(3)
    self.train(<condition>); Model.step = <int> % 3
"""

# What the caller may do between calls.
CHANGES = """
    COUNT = (COUNT + 1) % 4; FLAG = not FLAG; SETTINGS["scale"] += 1; SETTINGS["items"].reverse()
    TABLE.add_(1); TABLE = TABLE.flip(0); TABLE.data.mul_(-1); ARRAY += 1; write_closure(COUNT + 2)
    Helper.gain = 3 - Helper.gain; OUTER.gain = COUNT; OUTER.total = OUTER.total + 1
    Model.step += 1; shift = lambda x: x - 1; LOG.clear()
"""


def choices(table: str) -> list[str]:
    return [each.strip() for each in re.split(r"[;\n]", table) if each.strip()]


class _Writer:
    def __init__(self, draws: random.Random) -> None:
        self._draws = draws
        self._impurity = draws.choice([0, 0, 0.1, 0.4])

    def expression(self, kind: str, depth: int) -> str:
        templates = choices(_TEMPLATES[kind])
        is_leaf = kind in _LEAVES and (depth == 0 or self._draws.random() < 0.3)
        template = self._draws.choice(templates[: _LEAVES[kind]] if is_leaf else templates)
        return self._filled(template, depth - 1)

    def _filled(self, template: str, depth: int) -> str:
        return re.sub(r"<(\w+)>", lambda part: self.expression(part[1], depth), template)

    def block(self, count: int, depth: int) -> list[str]:
        lines = []
        for _ in range(count):
            table = _IMPURE if self._draws.random() < self._impurity else _PURE
            templates = [each for each in choices(table) if depth > 0 or "<block>" not in each]
            for line in self._draws.choice(templates).split("|"):
                if line == "<block>":
                    lines += ["    " + x for x in self.block(self._draws.randint(1, 2), depth - 1)]
                else:
                    lines.append(self._filled(line, 2))
        return lines


def generate(draws: random.Random) -> str:
    """The body of `Model.forward`, to follow `PRELUDE`."""
    writer = _Writer(draws)
    lines = writer.block(draws.randint(1, 5), 2)
    lines.append(f"return {writer.expression('result', 3)}, a + v + n")
    return "".join(f"        {line}\n" for line in lines)
