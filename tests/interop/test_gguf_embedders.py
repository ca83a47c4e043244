"""Embedders and rerankers in llama.cpp and after the way back, against transformers and sentence-transformers."""

import json
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import weightcast
from support import llama_cpp
from support.embedders import PAIR_TEMPLATE, write_framing_tokenizer
from support.language_models import edit_config
from support.servers import free_ports, running, wait_until
from support.tiny_models import PROMPT, error, gguf_types, randomized, tiny_model

TEXT = PROMPT.strip()
SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 256, "pad_token_id": 0}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
MODERN = {"num_hidden_layers": 4, "local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}
DECODER = {"num_key_value_heads": 2, "head_dim": 16}
GEMMA = DECODER | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 16, "sliding_window": 16}
GEMMA |= {"num_hidden_layers": 3, "sliding_window_pattern": 3}
# llama.cpp takes GELU from a table of F16 values, and by the formula with tanh.
TOLERANCE = 5e-3
QUERY, DOCUMENTS = "the rain in spain", ["a tin roof at noon", "the hell is a long way from here"]
OPTIONS = ("-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", "--fit", "off", "-c", 512, "-np", 1)


def saved_model(folder, model_type, changes, kind=AutoModel):
    model = randomized(kind.from_config(AutoConfig.for_model(model_type, **SIZES | changes)))
    model.save_pretrained(folder)
    return write_framing_tokenizer(folder)


def saved_embedder(folder, model_type, changes, pooling, widths=()):
    width = changes.get("hidden_size", 64)
    torch.manual_seed(1)
    sizes = zip((width, *widths), widths, strict=False)
    dense = [Dense(inputs, outputs, bias=False, activation_function=None) for inputs, outputs in sizes]
    trunk = Transformer(str(saved_model(folder / "trunk", model_type, changes)), max_seq_length=200)
    modules = [trunk, Pooling(width, pooling), *dense, *[Normalize()] * bool(dense)]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder / "source"), create_model_card=False)
    return folder / "source"


def encoded(folder, text=TEXT):
    return SentenceTransformer(str(folder), device="cpu").encode(text)


@contextmanager
def served(path, *options):
    """Yields a function that posts to llama-server."""
    [port] = free_ports(1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}/{route}", data) as response:
            return json.load(response)

    def is_ready():
        assert process.poll() is None, log.read_text()[-2000:]
        with suppress(OSError):
            return ask("health")

    command = [llama_cpp.folder() / "bin/llama-server", "-m", path, "--host", "127.0.0.1", "--port", port]
    with running(list(map(str, [*command, *OPTIONS, *options])), log := path.with_suffix(".log")) as process:
        wait_until(is_ready)
        yield ask


def embedded(path, text=TEXT, *, normalizes=False):
    with served(path, "--embeddings") as ask:
        [answer] = ask("embeddings", content=text, embd_normalize=2 if normalizes else -1)
    [vector] = answer["embedding"]
    return np.float32(vector)


def reranked(path, query=QUERY, documents=DOCUMENTS):
    with served(path, "--reranking") as ask:
        results = ask("rerank", query=query, documents=documents)["results"]
    return np.float32([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def predicted(folder, activation):
    pairs = [(QUERY, each) for each in DOCUMENTS]
    return CrossEncoder(str(folder), device="cpu").predict(pairs, activation_fn=activation, batch_size=1)


def loaded(folder, kind=AutoModel):
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    loading["missing_keys"] = [name for name in loading["missing_keys"] if not name.startswith("pooler.")]
    assert not any(loading.values()), loading
    return model


EMBEDDERS = {
    "bert": ("bert", {}, "mean"),
    "roberta": ("roberta", {"type_vocab_size": 1, "num_attention_heads": 2}, "cls"),
    "xlm-roberta": ("xlm-roberta", {"pad_token_id": 3, "num_hidden_layers": 3}, "mean"),
    "modernbert": ("modernbert", MODERN, "mean"),
    "modernbert, no window": ("modernbert", MODERN | {"global_attn_every_n_layers": 1}, "mean"),
    "modernbert, other windows": (
        "modernbert",
        MODERN | {"global_attn_every_n_layers": 2, "local_attention": 11, "local_rope_theta": 500.0},
        "cls",
    ),
    "embeddinggemma": ("gemma3_text", GEMMA, "mean", (96, 64)),
    "embeddinggemma, one dense": ("gemma3_text", GEMMA | {"sliding_window": 9}, "mean", (64,)),
    "qwen3, untied": ("qwen3", DECODER | {"tie_word_embeddings": False}, "lasttoken"),
    "qwen2, both ways": ("qwen2", DECODER | {"is_causal": False}, "mean"),
    "llama, both ways": ("llama", DECODER | {"is_causal": False}, "cls"),
}


@pytest.mark.parametrize("case", EMBEDDERS.values(), ids=EMBEDDERS)
def test_an_embedder_gives_its_vector_both_ways(tmp_path, case):
    expected = encoded(source := saved_embedder(tmp_path, *case))
    weightcast.convert(source, tmp_path / "model.gguf", strict=True)
    assert error(embedded(tmp_path / "model.gguf", normalizes=len(case) > 3), expected) < TOLERANCE
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    loaded(tmp_path / "back")
    assert error(encoded(tmp_path / "back"), expected) < 1e-4
    assert error(encoded(tmp_path / "back", TEXT * 3), encoded(source, TEXT * 3)) < 1e-4


RERANKERS = {
    "bert": ("bert", {}, torch.nn.Identity()),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}, torch.nn.Identity()),
    "modernbert": ("modernbert", MODERN | {"classifier_pooling": "mean"}, torch.nn.Identity()),
    "qwen3": ("qwen3", DECODER, torch.nn.Sigmoid()),
}


@pytest.mark.parametrize(("model_type", "changes", "activation"), RERANKERS.values(), ids=RERANKERS)
def test_a_classifier_gives_its_scores_both_ways(tmp_path, model_type, changes, activation):
    kind = AutoModelForSequenceClassification
    expected = predicted(saved_model(tmp_path / "source", model_type, changes | {"num_labels": 1}, kind), activation)
    weightcast.convert(tmp_path / "source", tmp_path / "model.gguf", strict=True)
    np.testing.assert_allclose(reranked(tmp_path / "model.gguf"), expected, atol=TOLERANCE)
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    loaded(tmp_path / "back", kind)
    np.testing.assert_allclose(predicted(tmp_path / "back", activation), expected, atol=1e-5)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_reranker_that_answers_yes_or_no_gives_its_scores_both_ways(tmp_path, is_tied):
    tiny_model("qwen3", DECODER | {"tie_word_embeddings": is_tied}).save_pretrained(tmp_path / "trunk")
    (write_framing_tokenizer(tmp_path / "trunk") / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    model = CrossEncoder(str(tmp_path / "trunk"), device="cpu", prompts={"query": "on"}, default_prompt_name="query")
    model[1].true_token_id, model[1].false_token_id = 40, 50
    model.save(str(tmp_path / "source"), create_model_card=False)
    expected = predicted(tmp_path / "source", torch.nn.Sigmoid())
    weightcast.convert(tmp_path / "source", tmp_path / "model.gguf", strict=True)
    np.testing.assert_allclose(reranked(tmp_path / "model.gguf"), expected, atol=1e-4)
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)
    np.testing.assert_allclose(predicted(tmp_path / "back", torch.nn.Sigmoid()), expected, atol=1e-5)


WIDE = {"hidden_size": 256, "intermediate_size": 256}
MIXED = {
    "bert": ("bert", WIDE),
    "modernbert": ("modernbert", WIDE | MODERN | {"classifier_pooling": "mean"}),
    "qwen3": ("qwen3", WIDE | DECODER),
    "embeddinggemma": ("gemma3_text", WIDE | GEMMA),
}


@pytest.mark.parametrize(("model_type", "changes"), MIXED.values(), ids=MIXED)
def test_a_mix_chooses_the_types_of_llama_quantize_and_runs(tmp_path, model_type, changes):
    if is_embedder := model_type == "gemma3_text":
        source = saved_embedder(tmp_path, model_type, changes, "mean", (512, 256))
    else:
        kind = AutoModelForSequenceClassification
        source = saved_model(tmp_path / "source", model_type, changes | {"num_labels": 1}, kind)
    ours, theirs, dense = (tmp_path / f"{name}.gguf" for name in ("ours", "theirs", "f32"))
    weightcast.convert(source, dense)
    weightcast.convert(source, ours, quantize="q4_k_m")
    llama_cpp.run("llama-quantize", dense, theirs, "q4_k_m", 1)
    assert gguf_types(ours) == gguf_types(theirs)
    assert np.isfinite((embedded if is_embedder else reranked)(ours)).all()
    weightcast.convert(theirs, tmp_path / "back", dequantize=True, strict=True)
    loaded(tmp_path / "back", AutoModel if is_embedder else kind)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "camembert", "modernbert"])
def test_each_class_of_an_encoder_passes_the_whole_model_check(tmp_path, model_type):
    config = AutoConfig.for_model(model_type, **SIZES | (MODERN if model_type == "modernbert" else {}))
    stem = type(config).__name__.removesuffix("Config")
    names = [name for name in dir(transformers) if name.startswith((f"{stem}For", f"{stem}LMHead", f"{stem}Model"))]
    assert len(names) > 4
    for name in names:
        getattr(transformers, name)(config).save_pretrained(tmp_path / name)
        for is_tied in (True, False):
            source = edit_config(tmp_path / name, tie_word_embeddings=is_tied)
            weightcast.convert(source, tmp_path / f"{name}-{is_tied}", dtype="bf16", strict=True)


SENTENCE = "Grüße from Zürich! Paris is the capital of France, and has about 2,100,000 inhabitants. " * 5


def cosine(one, other):
    return one @ other / np.linalg.norm(one) / np.linalg.norm(other)


@pytest.mark.parametrize(
    ("name", "options", "least"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {}, 0.99999),
        ("sentence-transformers/all-MiniLM-L6-v2", {"quantize": "q8_0"}, 0.999),
        ("answerdotai/ModernBERT-base", {"dtype": "f16"}, 0.9999),
        ("FacebookAI/xlm-roberta-base", {"dtype": "f16"}, 0.9999),
    ],
)
def test_a_real_embedder_agrees(hub_folder, tmp_path, name, options, least):
    text, path = SENTENCE.strip(), tmp_path / "model.gguf"
    weightcast.convert(hub_folder(name), path, strict=True, **options)
    found, expected = embedded(path, text), encoded(hub_folder(name), text)
    if "MiniLM" in name and not options:
        weightcast.convert(path, tmp_path / "back", strict=True)
        np.testing.assert_allclose(encoded(tmp_path / "back", text), expected, atol=1e-6)
    path.unlink()
    assert cosine(found, expected) > least


def test_a_real_reranker_agrees_but_for_its_token_types(hub_folder, tmp_path):
    folder, query = hub_folder("cross-encoder/ms-marco-MiniLM-L6-v2"), "How many people live in Berlin?"
    documents = [
        "Berlin had 3,520,031 registered inhabitants.",
        "Berlin is known for its museums.",
        "Cats sleep a lot.",
    ]
    report = weightcast.convert(folder, tmp_path / "model.gguf")
    assert [each.code for each in report.remarks if each.text in report.warnings] == ["token-types-ignored"]
    found = reranked(tmp_path / "model.gguf", query, documents)
    weightcast.convert(tmp_path / "model.gguf", tmp_path / "back", strict=True)

    def scores(folder, **changes):
        inputs = AutoTokenizer.from_pretrained(folder)([query] * 3, documents, padding=True, return_tensors="pt")
        with torch.inference_mode():
            return loaded(folder, AutoModelForSequenceClassification)(**{**inputs, **changes}).logits[:, 0].numpy()

    expected = scores(folder)
    np.testing.assert_allclose(found, scores(folder, token_type_ids=None), atol=0.02)
    assert found.argsort().tolist() == expected.argsort().tolist()
    np.testing.assert_allclose(scores(tmp_path / "back"), expected, atol=1e-5)
