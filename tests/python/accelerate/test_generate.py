"""The `generate` of transformers on accelerated models, which are small and have random weights."""

import copy

import pytest
import torch
import transformers
from transformers import DynamicCache

import fuseline
from support import ROOT, once_compiled, run_python

SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
GROUPED = {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACKS = {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 64}.items()
}
MODELS = {
    "LlamaForCausalLM": GROUPED,
    "MistralForCausalLM": {**GROUPED, "sliding_window": 9},
    "GPT2LMHeadModel": {**SIZES, "n_head": 2, "n_inner": 96, "initializer_range": 0.2},
    "T5ForConditionalGeneration": {
        **{"vocab_size": 200, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2},
        **{"num_heads": 4, "decoder_start_token_id": 0, "initializer_factor": 3.0},
    },
    "WhisperForConditionalGeneration": {
        **{"vocab_size": 200, "d_model": 32, "max_source_positions": 20, "num_mel_bins": 8},
        **{"decoder_start_token_id": 1, "begin_suppress_tokens": None, "init_std": 0.3, **STACKS},
    },
}


def make(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name], **TOKENS)).eval()


def pair(name, **options):
    plain = make(name)
    return fuseline.accelerate(copy.deepcopy(plain), **options), plain


def prompts(*lengths):
    """A batch that is padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 200, mask.shape) * mask, "attention_mask": mask.long()}


def generate(model, count=12, **arguments):
    torch.manual_seed(1)
    return model.generate(**arguments, min_new_tokens=count, max_new_tokens=count).tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in MODELS],
        ("LlamaForCausalLM", {"do_sample": True, "top_k": 20}),
        ("LlamaForCausalLM", {"num_beams": 3}),
        ("T5ForConditionalGeneration", {"num_beams": 2}),
    ],
    ids=str,
)
def test_the_tokens_are_eagers(name, options):
    model, plain = pair(name)
    inputs = {"input_features": torch.randn(2, 8, 40)} if "Whisper" in name else prompts(7, 4)
    want = generate(plain, **inputs, **options)
    assert len(set(want[0][-12:])) > 2
    assert once_compiled(model, lambda: generate(model, **inputs, **options)) == want


def test_no_step_compiles_or_copies_the_cache():
    model, inputs, places = pair("LlamaForCausalLM", precision="int8")[0], prompts(5), []
    generate(model, 3, **inputs, past_key_values=DynamicCache())
    compilations, cache = fuseline.status(model).compilations, DynamicCache()

    def note_place(input_ids, scores):
        places.append(cache.layers[0].keys.data_ptr())
        return scores

    generate(model, 200, **prompts(11), past_key_values=cache, logits_processor=[note_place])
    assert len(set(places[1:])) == 1
    assert fuseline.status(model).compilations == compilations
    assert fuseline.status(model).eager_calls == 0


def test_a_long_context_outgrows_its_buffers():
    (model, plain), inputs = pair("LlamaForCausalLM"), prompts(300)
    once_compiled(model, lambda: generate(model, 3, **inputs))
    assert generate(model, 330, **inputs) == generate(plain, 330, **inputs)


def test_a_cache_is_carried_from_turn_to_turn_and_copied_and_cropped():
    (model, plain), first, second = pair("LlamaForCausalLM"), prompts(6), prompts(3)

    def chat(model):
        cache = DynamicCache()
        history = torch.tensor(generate(model, 5, **first, past_key_values=cache))
        branch, more = copy.deepcopy(cache), torch.cat([history, second["input_ids"]], 1)
        answers = [generate(model, 5, input_ids=more, past_key_values=cache)]
        answers.append(generate(model, 4, input_ids=more.flip(1), past_key_values=branch))
        cache.crop(-10)
        return [*answers, generate(model, 3, input_ids=history, past_key_values=cache)]

    assert once_compiled(model, lambda: chat(model)) == chat(plain)


def test_a_streamer_gets_each_token():
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append(None)

    (model, plain), inputs, streamer = pair("GPT2LMHeadModel"), prompts(4), Streamer()
    once_compiled(model, lambda: generate(model, **inputs))
    generate(model, **inputs, streamer=streamer)
    assert streamer == [*generate(plain, **inputs)[0], None]


def test_a_cache_of_another_kind_is_left_to_pytorch():
    (model, plain), inputs = pair("LlamaForCausalLM"), prompts(7, 4)
    want = generate(plain, **inputs, cache_implementation="static")
    for _ in range(2):
        assert generate(model, **inputs, cache_implementation="static") == want
        fuseline.status(model).wait()
    assert "StaticCache" in str(fuseline.status(model))


def test_a_model_of_16_bits_keeps_a_cache_of_16_bits():
    (model, plain), inputs = pair("LlamaForCausalLM"), prompts(6)

    def logits(model):
        cache = DynamicCache()
        with torch.no_grad():
            model(**inputs, past_key_values=cache)
            result = model(torch.tensor([[5]]), past_key_values=cache).logits
        assert cache.layers[0].values.dtype == torch.bfloat16
        return result

    model.bfloat16(), plain.bfloat16()
    got, want = once_compiled(model, lambda: logits(model)), logits(plain)
    assert (got - want).norm() < 0.03 * want.norm()


def test_an_accelerated_model_is_saved_as_any_other(tmp_path):
    (model, plain), inputs = pair("GPT2LMHeadModel", precision="int4"), prompts(4)
    generate(model, 2, **inputs)
    model.save_pretrained(tmp_path)
    loaded = fuseline.accelerate(type(model).from_pretrained(tmp_path))
    assert once_compiled(loaded, lambda: generate(loaded, **inputs)) == generate(plain, **inputs)


def test_the_example_gives_the_tokens_of_eager():
    script = ROOT / "examples/generate_text.py"
    lines = run_python(script.read_text(), "--tokens=8", "--rounds=1").splitlines()
    assert lines[:2] == ["same tokens as eager: True", "compilations: 2"]
