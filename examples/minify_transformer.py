"""Plants a faulty pass, and reduces a pretrained transformer to the few operators that show it.

usage: minify_transformer.py [FOLDER]

It needs `transformers`, and downloads the model (90 MB) from Hugging Face.
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import fuseline

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def hoist_gelu(graph: fuseline.Graph) -> bool:
    """Turns `gelu(linear(x))` into `linear(gelu(x))`, which is wrong."""
    changed = False
    for node in graph.nodes:
        if node.kind == "aten::gelu" and node.inputs[0].node.kind == "aten::linear":
            linear = node.inputs[0].node
            early = graph.insert(node.kind, linear.inputs[:1], before=linear)
            linear.set_input(0, early.outputs[0])
            node.outputs[0].replace_all_uses_with(linear.outputs[0])
            changed = True
    return changed


def operators(graph: fuseline.Graph) -> int:
    return sum(node.kind.startswith("aten::") for node in graph.nodes)


def main() -> None:
    model = AutoModel.from_pretrained(NAME).eval()
    tokens = AutoTokenizer.from_pretrained(NAME)("The cat sleeps in the sun.", return_tensors="pt")
    inputs = [tokens["input_ids"], tokens["attention_mask"]]
    graph = fuseline.capture(lambda ids, mask: model(ids, mask).last_hidden_state, inputs)

    passes = [fuseline.passes.cse, hoist_gelu, fuseline.passes.dce]
    output = sys.argv[1] if len(sys.argv) > 1 else "minified"
    result = fuseline.minify(graph, inputs, passes=passes, output=output)

    largest = max(torch.numel(tensor) for tensor in result.inputs)
    print(f"{result.graph}\n{result.failure}\nthe fault first shows in: {result.faulty_pass}")
    print(f"{operators(result.graph)} of {operators(graph)} operators, {result.queries} queries")
    print(f"elements in the largest input: {largest}; script: {result.script}")
    assert operators(result.graph) <= 3 and largest <= 16


if __name__ == "__main__":
    main()
