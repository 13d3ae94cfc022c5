"""Fine-tuning workloads on two public models from huggingface.co, written in plain JAX.

The texts are sentences from the docstrings of six packages of Python's standard library.
"""

import ast
import functools
import re
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from workloads import Workload, cross_entropy

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "distilbert/distilgpt2"
PACKAGES = ("asyncio", "email", "logging", "multiprocessing", "tkinter", "unittest")
TOKEN_COUNT = 16
HEAD_COUNT = 12
LAYER_COUNT = 6
HELD_OUT_ROWS = 384
LORA_RANK = 8
LORA_SCALE = 2.0
FULL_RATES = (1e-4, 3e-4, 1e-3)
LORA_RATES = (1e-3, 3e-3, 1e-2)


@functools.cache
def load_sentences():
    """The sentences and their packages' indices, in a fixed random order."""
    labels_by_sentence = {}
    for label, package in enumerate(PACKAGES):
        paths = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
        nodes = [node for path in paths if "test" not in path.parts for node in ast.walk(ast.parse(path.read_text()))]
        texts = [ast.get_docstring(node) or "" for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        sentences = [each for text in texts for each in re.split(r"(?<=\.) ", " ".join(text.split()))]
        labels_by_sentence |= dict.fromkeys([each for each in sentences if len(each.split()) >= 6][:500], label)
    order = np.random.default_rng(0).permutation(len(labels_by_sentence))
    return np.array(list(labels_by_sentence))[order], np.array(list(labels_by_sentence.values()), np.int32)[order]


def load_model(name):
    """The floating-point weights, the token ids of the sentences, and the mask of their real tokens."""
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    sentences = load_sentences()[0].tolist()
    ids = np.zeros((len(sentences), TOKEN_COUNT), np.int32)
    mask = np.zeros(ids.shape, bool)
    for row, sentence in enumerate(sentences):
        encoding = tokenizer.encode(sentence)
        ids[row, : len(encoding.ids)] = encoding.ids[:TOKEN_COUNT]
        mask[row, : len(encoding.ids)] = encoding.attention_mask[:TOKEN_COUNT]
    return {key: jnp.asarray(array) for key, array in weights.items() if array.dtype == np.float32}, ids, mask


def normalize(weights, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def apply_dense(weights, name, x, is_transposed=True):
    kernel = weights[f"{name}.weight"]
    y = x @ (kernel.T if is_transposed else kernel) + weights[f"{name}.bias"]
    return y + LORA_SCALE * x @ weights[f"{name}.down"] @ weights[f"{name}.up"] if f"{name}.up" in weights else y


def attend(query, key, value, **options):
    heads = [x.reshape(TOKEN_COUNT, HEAD_COUNT, -1) for x in (query, key, value)]
    return jax.nn.dot_product_attention(*heads, **options).reshape(TOKEN_COUNT, -1)


def embed(weights, ids):
    x = weights["embeddings.word_embeddings.weight"][ids] + weights["embeddings.token_type_embeddings.weight"][0]
    return normalize(weights, "embeddings.LayerNorm", x + weights["embeddings.position_embeddings.weight"][: len(ids)])


def encode(weights, x, mask, layers):
    for name in (f"encoder.layer.{layer}" for layer in layers):
        parts = [apply_dense(weights, f"{name}.attention.self.{part}", x) for part in ("query", "key", "value")]
        x += apply_dense(weights, f"{name}.attention.output.dense", attend(*parts, mask=mask[None, None]))
        x = normalize(weights, f"{name}.attention.output.LayerNorm", x)
        hidden = jax.nn.gelu(apply_dense(weights, f"{name}.intermediate.dense", x), approximate=False)
        x = normalize(weights, f"{name}.output.LayerNorm", x + apply_dense(weights, f"{name}.output.dense", hidden))
    return x


def create_adapters(name, input_count, output_count, rng):
    down = jnp.asarray(rng.uniform(-1, 1, (input_count, LORA_RANK)) / input_count**0.5, jnp.float32)
    return {f"{name}.down": down, f"{name}.up": jnp.zeros((LORA_RANK, output_count))}


def create_workload(loss, start, data, **options):
    held_out_rows = jax.tree.map(lambda column: column[:HELD_OUT_ROWS], data)
    training_rows = jax.tree.map(lambda column: jnp.asarray(column[HELD_OUT_ROWS:]), data)

    def compute_held_out_loss(params, _):
        return jax.lax.map(functools.partial(loss, params), held_out_rows, batch_size=64).mean()

    return Workload(loss, start, training_rows, compute_held_out_loss, **options)


def create_classification(first_layer, uses_lora, **options):
    """Trains a new head, and the layers from `first_layer` or their adapters. Layer 0 includes the embeddings."""
    weights, inputs, mask = load_model(ENCODER)
    layers = range(first_layer, LAYER_COUNT)
    if first_layer:
        inputs = jax.jit(jax.vmap(lambda ids, mask: encode(weights, embed(weights, ids), mask, range(first_layer))))(
            inputs, mask
        )
    rng = np.random.default_rng(0)
    start = {"head.weight": jnp.float32(rng.normal(0, 0.02, (len(PACKAGES), 384))), "head.bias": jnp.zeros(6)}
    prefixes = (*(f"encoder.layer.{layer}." for layer in layers), *["embeddings."] * (first_layer == 0))
    if uses_lora:
        for name in (f"encoder.layer.{layer}.attention.self.{part}" for layer in layers for part in ("query", "value")):
            start |= create_adapters(name, 384, 384, rng)
    else:
        start |= {name: array for name, array in weights.items() if name.startswith(prefixes)}

    def compute_loss(params, row):
        x, mask, label = row
        x = encode(weights | params, x if first_layer else embed(weights | params, x), mask, layers)
        return cross_entropy(apply_dense(params, "head", x.mean(0, where=mask[:, None])), label)

    rates = LORA_RATES if uses_lora else FULL_RATES
    return create_workload(compute_loss, start, (inputs, mask, load_sentences()[1]), rates=rates, **options)


def create_encoder_top_layers(_):
    return create_classification(4, False, steps=90, batch_size=16)


def create_encoder_lora(_):
    return create_classification(4, True, steps=90, batch_size=16)


def create_encoder_large_batch(_):
    return create_classification(5, False, steps=40, batch_size=128)


def create_encoder_full(_):
    return create_classification(0, False, steps=90, batch_size=8)


def create_decoder_top_layers(_):
    """Adapts the last two blocks to the docstrings. The softmax covers only the tokens that occur in them."""
    weights, ids, mask = load_model(DECODER)
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    vocabulary, targets = np.unique(ids, return_inverse=True)
    output_table = weights["wte.weight"][vocabulary]

    def decode(weights, x, layers):
        for name in (f"h.{layer}" for layer in layers):
            parts = apply_dense(weights, f"{name}.attn.c_attn", normalize(weights, f"{name}.ln_1", x), False)
            x += apply_dense(weights, f"{name}.attn.c_proj", attend(*jnp.split(parts, 3, 1), is_causal=True), False)
            hidden = apply_dense(weights, f"{name}.mlp.c_fc", normalize(weights, f"{name}.ln_2", x), False)
            x += apply_dense(weights, f"{name}.mlp.c_proj", jax.nn.gelu(hidden), False)
        return x

    def compute_loss(params, row):
        x, mask, targets = row
        logits = normalize(weights, "ln_f", decode(params, x, (4, 5))) @ output_table.T
        return cross_entropy(logits[:-1], targets[1:]).mean(where=mask[1:])

    row_count = HELD_OUT_ROWS + 640
    embeddings = weights["wte.weight"][ids[:row_count]] + weights["wpe.weight"][:TOKEN_COUNT]
    inputs = jax.jit(jax.vmap(lambda weights, x: decode(weights, x, range(4)), (None, 0)))(weights, embeddings)
    start = {name: array for name, array in weights.items() if re.match(r"h\.[45]\.(?!attn\.(masked_)?bias)", name)}
    data = inputs, mask[:row_count], np.int32(targets.reshape(ids.shape)[:row_count])
    return create_workload(compute_loss, start, data, steps=80, batch_size=8, rates=FULL_RATES)
