"""llama.cpp must turn text into the ids that the tokenizer's own library gives, and so must the rebuilt files."""

import base64
import io
import json
import re
import shutil
from functools import partial
from itertools import filterfalse
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter

from support.tokenizer_files import KIMI_PARTS, Remarks, keys_of, rebuild, write_json, write_tokenizer
from support.tokenizing import (
    ODDITIES,
    TEXT,
    TRAINING,
    check_ids,
    ends_in_llama_cpp,
    ids_in_llama_cpp,
    library_ids,
    without_marks,
)
from weightcast.runtimes.llama_cpp.tokenizers.steps import SPLITTINGS


@pytest.fixture
def llama_ids(tmp_path):
    return partial(ids_in_llama_cpp, tmp_path)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def check(tmp_path):
    return partial(check_ids, tmp_path)


@pytest.mark.parametrize(
    ("name", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "smollm"),
        ("ibm-granite/granite-4.0-350m", "dbrx"),
        ("openai-community/gpt2", "gpt-2"),
    ],
)
def test_published_tokenizers(hub_folder, check, name, pre):
    source = Path(hub_folder(name))
    config = json.loads((source / "config.json").read_text())
    keys = keys_of(source, config.get("text_config", config)["vocab_size"], config)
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
    assert ends_in_llama_cpp(tmp_path, keys_of(folder, 1536)) == {*ends, "<|stop|>"}


def test_gpt_oss_stops_after_an_answer_or_a_call_but_not_after_its_thoughts(folder, tmp_path):
    tokenizer = train_byte_level([], use_regex=True)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|return|>", "<|end|>", "<|call|>"])
    save(tokenizer, folder)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|return|>"})
    ends = ["<|return|>", "<|endoftext|>", "<|call|>"]
    write_json(folder / "generation_config.json", {"eos_token_id": list(map(tokenizer.token_to_id, ends))})
    keys = keys_of(folder, 1536)
    assert ends_in_llama_cpp(tmp_path, keys) == set(ends)
    stops = json.loads((rebuild(keys, tmp_path / "back") / "generation_config.json").read_text())["eos_token_id"]
    assert set(map(tokenizer.id_to_token, stops)) == set(ends)


def test_named_chat_templates_reach_transformers(folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path / "plain"))
    tokenizer.chat_template = {"default": "é {{ messages }}\n", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(folder)
    back = rebuild(keys_of(folder), tmp_path / "back")
    assert AutoTokenizer.from_pretrained(back).chat_template == tokenizer.chat_template


@pytest.mark.parametrize(
    ("eos", "ends"),
    [
        ("<|endoftext|>", ["<|endoftext|>", "<|user|>", "<|observation|>"]),
        ("<|eot|>", ["<|end_of_text|>", "<|eom|>", "<|eot|>"]),
        ("<|assistant_end|>", ["</s>", "<|assistant_end|>", "<|tools_suffix|>"]),
        ("[e~[", ["[e~["]),
        ("[EOS]", ["<|im_end|>"]),
        ("<|own|>", ["<|return|>", "<|call|>", "<|tool_response>", "<eos>", "</s>", "[EOS]", "[EOT]", "<a>", "<b>"]),
        ("<|own|>", ["<turn|>", "<end_of_utterance>", "<a>", "<b>"]),
    ],
    ids=["glm", "llama4", "apertus", "minimax", "kimi", "many", "more"],
)
def test_the_chats_of_current_families_end(folder, tmp_path, eos, ends):
    tokenizer = train_byte_level([], use_regex=True)
    tokenizer.add_special_tokens([eos, *ends])
    save(tokenizer, folder)
    write_json(folder / "tokenizer_config.json", {"eos_token": eos})
    write_json(folder / "generation_config.json", {"eos_token_id": list(map(tokenizer.token_to_id, ends))})
    # llama.cpp takes </s> for an ordinary token in a vocabulary that has Gemma 4's call.
    expected = {eos, *ends} - ({"</s>"} if "<|tool_response>" in ends else set())
    assert ends_in_llama_cpp(tmp_path, keys_of(folder, 1536)) == expected


def test_falcon_h1_gets_the_nearest_rule_and_comes_back_with_its_own(folder, llama_ids, tmp_path):
    [pattern] = SPLITTINGS["tekken"].patterns
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Punctuation("contiguous"),
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            pre_tokenizers.Split(Regex("[0-9]"), "isolated"),
        ]
    )
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<|begin|>", "<|stop|>"]}
    tokenizer.train_from_iterator([TRAINING], trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options))
    save(tokenizer, folder)
    keys = keys_of(folder, 1536)
    text = re.sub(r"\s\s+(?=[^\w\s]|_)", " ", without_marks(TEXT))
    assert llama_ids(keys, text) == tokenizer.encode(text).ids
    assert library_ids(rebuild(keys, tmp_path / "back")) == tokenizer.encode(TEXT).ids


def test_gemma4_keeps_its_merges_and_shows_its_calls(folder, check, tmp_path):
    marks = ["<|turn>", "<turn|>", "<|tool_call>", "<|tool_response>"]
    train_sentencepiece(tmp_path, **GEMMA | {"user_defined_symbols": [*GEMMA["user_defined_symbols"], *marks]})
    original = GemmaTokenizer.from_pretrained(tmp_path, add_bos_token=True, extra_special_tokens=marks)
    original.save_pretrained(folder)
    keys, text = keys_of(folder, 1216), f"<|turn>user\n{TEXT}<turn|>\n<|tool_call> a"
    assert keys["tokenizer.ggml.model"] == "gemma4"
    types = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert [types[mark] for mark in marks] == [3, 3, 4, 4]
    rebuilt = check(keys, library_ids(folder, text), text)
    assert rebuilt.decode(rebuilt("a<|tool_call> b").input_ids, skip_special_tokens=True) == "a b"
    assert ends_in_llama_cpp(tmp_path, keys) >= {"<eos>", "<turn|>", "<|tool_response>"}


def ranked_bytes(hub_folder):
    """The start of GPT-2's vocabulary, which is in the order of its merges, as transformers spells it in bytes."""
    vocab = json.loads((Path(hub_folder("openai-community/gpt2")) / "vocab.json").read_text())
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    return [base64.b64encode(bytes(map(byte_of.get, text))).decode() for text in sorted(vocab, key=vocab.get)[:3000]]


def test_tekken_json_gives_the_ids_that_transformers_makes_of_it(hub_folder, folder, check):
    config = {"default_vocab_size": 2900, "default_num_special_tokens": 20, "version": "v11"}
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    document = {
        "config": config | {"pattern": SPLITTINGS["tekken"].patterns[0], "num_vocab_tokens": 3000},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate(ranked_bytes(hub_folder))],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }
    write_json(folder / "tekken.json", document)
    text = f"[INST]{without_marks(TEXT)}[/INST]<SPECIAL_19>"
    expected = MistralConverter(str(folder / "tekken.json")).converted().encode(text, add_special_tokens=False).ids
    assert check(keys_of(folder, 2900), [1, *expected], text).eos_token == "</s>"


def test_kimi_gives_the_ids_of_the_merges_that_its_ranks_came_from(hub_folder, folder, check):
    lines = [f"{text} {rank}\n" for rank, text in enumerate(ranked_bytes(hub_folder))]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("\n".join(f'r"""{part}""",' for part in KIMI_PARTS))
    added = {"3000": {"content": "[EOS]", "special": True}}
    write_json(folder / "tokenizer_config.json", {"eos_token": "[EOS]", "added_tokens_decoder": added})
    document = json.loads((Path(hub_folder("openai-community/gpt2")) / "tokenizer.json").read_text())["model"]
    vocab = {text: index for text, index in document["vocab"].items() if index < 3000}
    reference = Tokenizer(models.BPE(vocab, [tuple(merge.split()) for merge in document["merges"][: 3000 - 256]]))
    split = pre_tokenizers.Split(Regex("|".join(KIMI_PARTS)), "isolated")
    reference.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    text = without_marks(TEXT).lower()
    check(keys_of(folder, 3008), [*reference.encode(text).ids, 3000], f"{text}[EOS]")
