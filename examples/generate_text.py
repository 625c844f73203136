"""Generates text with the `generate` of transformers, before and after `fuseline.accelerate`.

It needs `transformers`, and downloads the model (350 MB) from Hugging Face.

usage: generate_text.py [PROMPT] [--tokens 64] [--rounds 3] [--precision int8]
"""

import argparse
import statistics
import timeit

from transformers import AutoModelForCausalLM, AutoTokenizer

import fuseline

NAME = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first compiler was written by")
    parser.add_argument("--tokens", default=64, type=int)
    parser.add_argument("--rounds", default=3, type=int)
    parser.add_argument("--precision")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME)
    prompt = tokenizer(args.prompt, return_tensors="pt")
    lengths = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}

    def generate() -> str:
        tokens = model.generate(**prompt, **lengths, pad_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(tokens[0])

    def speed() -> float:
        return args.tokens / statistics.median(
            timeit.repeat(generate, number=1, repeat=args.rounds)
        )

    eager_text, eager_speed = generate(), speed()

    fuseline.accelerate(model, precision=args.precision)
    generate()  # Without a precision, PyTorch answers until the code is compiled.
    fuseline.status(model).wait()
    text, fuseline_speed = generate(), speed()

    print(f"same tokens as eager: {text == eager_text}")
    print(f"compilations: {fuseline.status(model).compilations}")
    print(f"{fuseline_speed:.1f} tokens a second, where eager makes {eager_speed:.1f}")
    print(fuseline.status(model))
    print(text)


if __name__ == "__main__":
    main()
