"""llama.cpp must turn text into the ids that the tokenizer's own library gives, and so must the rebuilt files."""

import io
import json
import random
import re
import shutil
import unicodedata
from itertools import filterfalse
from pathlib import Path

import gguf
import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, Qwen2Tokenizer

from support import ROOT, llama_cpp
from support.tokenizer_files import Remarks, keys_of, rebuild, write_json, write_tokenizer
from weightcast.formats.gguf.metadata import F32, I32, Array
from weightcast.runtimes.llama_cpp.tokenizers.steps import SPLITTINGS

ODDITIES = (
    "Don't say I'LL or we'Ve: it's McDonald's HTTPServer, iPhone and snake_case_name/path//to/\n"
    "1 12 123 1234 12345 3.14159 1,000,000 x86_64 ٣٤٥ ½ Ⅷ\n"
    "a  b   c    d" + " " * 37 + "e\t\tf \t g\n\n\nh \n i\r\n\r\nj\u00a0k\u3000l  \n"
    "你好，世界。今日は良い天気ですね。안녕하세요 Привет, мир! Γειά σου مرحبا नमस्ते दुनिया สวัสดีครับ\n"  # noqa: RUF001
    "naïve café Äpfel Straße 🦙 👩‍👩‍👧 🇩🇪 ✅!!! ...??? <<=>> ```py\n"
)
# The training text has each oddity often enough for merges to form across every boundary that a wrong rule would move.
TRAINING = (ROOT / "LICENSE").read_text() + (ROOT / "convert/transforms/base.py").read_text() + ODDITIES * 20
_WORDS = re.findall(r"\s|\S{1,4}", ODDITIES)
TEXT = (
    "Once "
    + (ROOT / "CONTRIBUTING.md").read_text()
    + (ROOT / "convert/models/config.py").read_text()
    + ODDITIES
    + "".join(random.Random(0).choices(_WORDS, k=3000))
)


def write_gguf(path, keys):
    """The reference library writes the file, which needs no tensors."""
    writer = gguf.GGUFWriter(path, "llama")
    kinds = {bool: "BOOL", str: "STRING", I32: "INT32", F32: "FLOAT32"}
    for key, value in keys.items():
        if isinstance(value, Array):
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[kinds[value.item_type]])
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType[kinds.get(type(value), "UINT32")])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture
def llama_ids(tmp_path):
    def tokenize(keys, text):
        (tmp_path / "text").write_bytes(text.encode())
        model = write_gguf(tmp_path / "vocabulary.gguf", keys)
        return json.loads(
            llama_cpp.run("llama-tokenize", "-m", model, "--ids", "--no-escape", "-f", tmp_path / "text").stdout
        )

    return tokenize


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def check(tmp_path, llama_ids):
    def compare(keys, expected, text=TEXT):
        """Returns the rebuilt tokenizer, as transformers loads it."""
        assert llama_ids(keys, text) == expected
        back = rebuild(keys, tmp_path / "back")
        assert library_ids(back, text) == expected
        loaded = AutoTokenizer.from_pretrained(back)
        assert loaded(text).input_ids == expected
        return loaded

    return compare


def library_ids(folder, text=TEXT):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize(
    ("name", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_published_tokenizers(hub_folder, check, name, pre):
    source = Path(hub_folder(name))
    config = json.loads((source / "config.json").read_text())
    keys = keys_of(source, config["vocab_size"], config)
    assert keys["tokenizer.ggml.pre"] == pre
    text = f"<|im_start|>user\n{TEXT}<|im_end|>\n <|endoftext|> end"
    rebuilt, original = check(keys, library_ids(source, text), text), AutoTokenizer.from_pretrained(source)
    assert rebuilt.decode(rebuilt(ODDITIES).input_ids) == ODDITIES
    assert (rebuilt.bos_token, rebuilt.eos_token) == (original.bos_token, original.eos_token)
    assert rebuilt.chat_template == original.chat_template


def test_vocab_and_merges_give_the_keys_of_tokenizer_json(hub_folder, folder):
    source = Path(hub_folder("openai-community/gpt2"))
    config = json.loads((source / "config.json").read_text())
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(source / name, folder)
    assert keys_of(folder, 50257, config) == keys_of(source, 50257, config)


def train_byte_level(splits, use_regex=False, ignore_merges=False):
    """Merges are learnt on whole lines, so that many tokens span the places where a rule cuts."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, max_token_length=8, show_progress=False)
    tokenizer.train_from_iterator(re.findall(r"(?s).{1,200}", TRAINING), trainer)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|begin|>", "<|stop|>"])
    tokenizer.add_tokens(["<think>", "two words"])
    return tokenizer


def save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<|begin|>", "eos_token": "<|stop|>"})


def without_marks(text):
    return "".join(char for char in text if char.isascii() or unicodedata.category(char) not in ("Mn", "Mc", "Lu"))


@pytest.mark.parametrize("pre", [name for name, rule in SPLITTINGS.items() if not rule.nearest])
def test_each_splitting_rule(folder, check, llama_ids, pre):
    rule = SPLITTINGS[pre]
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    tokenizer = train_byte_level(splits, ignore_merges=rule.ignore_merges)
    save(tokenizer, folder)
    remarks = Remarks()
    keys = keys_of(folder, 1536, remarks=remarks)
    assert keys["tokenizer.ggml.pre"] == pre
    text = f"{TEXT}<think>two words <|stop|>\nend"
    assert remarks.warnings == []
    if remarks.notes:
        assert llama_ids(keys, text) != tokenizer.encode(text).ids, "The note is no longer true."
        text = without_marks(text)
        text = text.lower() if "a capital" in rule.differs_in else text
        text = "".join(filterfalse(str.isnumeric, text)) if "a number" in rule.differs_in else text
    expected = tokenizer.encode(text).ids
    check(keys, expected, text)
    for alias in rule.aliases:
        assert llama_ids(keys | {"tokenizer.ggml.pre": alias}, text) == expected
    assert llama_ids(keys | {"tokenizer.ggml.pre": "default"}, text) != expected


def test_a_split_that_removes_what_it_does_not_match_and_a_template_around_the_text(folder, check):
    [pattern] = SPLITTINGS["dbrx"].patterns
    tokenizer = train_byte_level([pre_tokenizers.Split(Regex(pattern), "removed", invert=True)])
    ends = [(text, tokenizer.token_to_id(text)) for text in ("<|begin|>", "<|stop|>")]
    template = processors.TemplateProcessing(single="<|begin|> $A <|stop|>", special_tokens=ends)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    save(tokenizer, folder)
    check(keys_of(folder, 1536), tokenizer.encode(TEXT).ids)


def test_qwen_as_transformers_saves_it(folder, check, tmp_path):
    model = json.loads(train_byte_level([]).to_str())["model"]
    Qwen2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"]))).save_pretrained(folder)
    remarks = Remarks()
    keys = keys_of(folder, 1536, remarks=remarks)
    assert keys["tokenizer.ggml.pre"] == "qwen2"
    assert ["NFC" in note for note in remarks.notes] == [True]
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).normalizer.normalize_str(TEXT)
    check(keys, library_ids(folder, text), text)
    assert library_ids(tmp_path / "back", "cafe\u0301") == library_ids(folder, "café")


def train_sentencepiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=1200,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        character_coverage=0.98,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


GEMMA = {
    "add_dummy_prefix": False,
    "user_defined_symbols": ["<mask>", "<start_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁"],
    "pad_id": 0,
    "eos_id": 1,
    "bos_id": 2,
    "unk_id": 3,
    "bos_piece": "<bos>",
    "eos_piece": "<eos>",
}


@pytest.mark.parametrize("options", [{}, GEMMA], ids=["llama", "gemma"])
def test_sentencepiece_models(folder, check, options):
    reference = train_sentencepiece(folder, **options)
    rebuilt = check(keys_of(folder, 1216), reference.encode(TEXT, add_bos=True))
    assert rebuilt.decode(rebuilt(TEXT).input_ids, skip_special_tokens=True) == TEXT
    assert rebuilt.eos_token_id == reference.eos_id()


@pytest.mark.parametrize(("kind", "options"), [(LlamaTokenizer, {}), (GemmaTokenizer, GEMMA)], ids=["llama", "gemma"])
def test_sentencepiece_as_transformers_saves_it(folder, check, tmp_path, kind, options):
    train_sentencepiece(tmp_path, **options)
    kind.from_pretrained(tmp_path, add_bos_token=True).save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    remarks = Remarks()
    keys = keys_of(folder, 1216, remarks=remarks)
    assert ["puts a space" in note for note in remarks.notes] == [True] * (kind is LlamaTokenizer)
    check(keys, library_ids(folder))
    assert library_ids(tmp_path / "back", " a</s>b<eos>c") == library_ids(folder, " a</s>b<eos>c")


def test_sentencepiece_without_legacy_spacing_is_noted_and_comes_back(folder, tmp_path):
    train_sentencepiece(folder)
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    keys, text = keys_of(folder, 1216, remarks=(remarks := Remarks())), " a</s>b"
    assert ["after each special token" in note for note in remarks.notes] == [True]
    assert library_ids(rebuild(keys, tmp_path / "back"), text) == LlamaTokenizer.from_pretrained(folder)(text).input_ids


def test_phi3_drops_the_whitespace_after_its_special_tokens(folder, check, tmp_path):
    train_sentencepiece(tmp_path)
    tokenizer = Tokenizer.from_file(str(rebuild(keys_of(tmp_path, 1200), folder) / "tokenizer.json"))
    stripping = [AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<|user|>", "<|end|>")]
    tokenizer.add_special_tokens([AddedToken("<|endoftext|>", normalized=False), *stripping])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = "<|user|>\nHello there<|end|>\n <|endoftext|>\nagain"
    check(keys_of(folder, 1216, name="tuned"), tokenizer.encode(text).ids, text)


def test_phi4_loads_although_its_model_type_is_phi3(folder, llama_ids):
    tokenizer = train_byte_level([], use_regex=True)
    save(tokenizer, folder)
    keys = {"general.name": "phi3 14B"} | keys_of(folder, 1536, name="phi3 14B")
    assert llama_ids(keys, "<|stop|> a") == tokenizer.encode("<|stop|> a").ids


def test_the_tiny_tokenizers_of_the_other_tests_are_valid(folder, check, llama_ids, tmp_path):
    check(keys_of(write_tokenizer(folder)), library_ids(folder))
    pieces = write_tokenizer(tmp_path / "pieces", "sentencepiece")
    reference = sentencepiece.SentencePieceProcessor(str(pieces / "tokenizer.model"))
    assert llama_ids(keys_of(pieces), TEXT) == reference.encode(TEXT, add_bos=True)


def test_llama_cpp_stops_at_each_listed_end(folder, tmp_path):
    ends = ["<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"]
    ends += ["<|assistant|>", "<|own|>"]
    tokenizer = train_byte_level([], use_regex=True)
    tokenizer.add_special_tokens(ends)
    save(tokenizer, folder)
    write_json(folder / "generation_config.json", {"eos_token_id": list(map(tokenizer.token_to_id, ends))})
    model = write_gguf(tmp_path / "model.gguf", keys_of(folder, 1536))
    log = llama_cpp.run("llama-tokenize", "-m", model, "-p", "a").stderr
    assert set(re.findall(r"EOG token += \d+ '(.*)'", log)) == {*ends, "<|stop|>"}


def test_gpt_oss_stops_after_an_answer_or_a_call_but_not_after_its_thoughts(folder, tmp_path):
    tokenizer = train_byte_level([], use_regex=True)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|return|>", "<|end|>", "<|call|>"])
    save(tokenizer, folder)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|return|>"})
    ends = ["<|return|>", "<|endoftext|>", "<|call|>"]
    write_json(folder / "generation_config.json", {"eos_token_id": list(map(tokenizer.token_to_id, ends))})
    keys = keys_of(folder, 1536)
    log = llama_cpp.run("llama-tokenize", "-m", write_gguf(tmp_path / "model.gguf", keys), "-p", "a").stderr
    assert set(re.findall(r"EOG token += \d+ '(.*)'", log)) == set(ends)
    stops = json.loads((rebuild(keys, tmp_path / "back") / "generation_config.json").read_text())["eos_token_id"]
    assert list(map(tokenizer.id_to_token, stops)) == ["<|return|>", "<|call|>"]


def test_named_chat_templates_reach_transformers(folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path / "plain"))
    tokenizer.chat_template = {"default": "é {{ messages }}\n", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(folder)
    back = rebuild(keys_of(folder), tmp_path / "back")
    assert AutoTokenizer.from_pretrained(back).chat_template == tokenizer.chat_template
