"""WordPiece, unigram, Gemma 4's kind and vocabularies without merges. tests/interop checks them against llama.cpp."""

import base64
import json

import pytest

from support import tokenizer_files as tiny
from support.language_models import metadata_in, save_language_model
from support.remedies import follow, refusal, succeed
from support.tokenizer_files import Remarks, added_token, keys_of, rebuild, write_json
from weightcast import DamagedError, UnsupportedError
from weightcast.runtimes.llama_cpp.tokenizers.steps import SPLITTINGS

WORDPIECE, UNIGRAM = tiny.wordpiece_document, tiny.unigram_document
METASPACE = {"type": "Metaspace", "replacement": "▁"}
SHORTEN = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
RANKER = {"architectures": ["BertForSequenceClassification"]}


def with_model(document, **changes):
    return document | {"model": document["model"] | changes}


def precompiled(data):
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(data).decode()}


def split_by(patterns):
    splits = [{"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated"} for each in patterns]
    members = [*splits, tiny.byte_level_step(use_regex=False)]
    return tiny.byte_level_document() | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": members}}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def short_keys(folder, files, **arguments):
    keys = keys_of(write(folder, files), **arguments)
    return {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}


def model_with(tmp_path, files):
    source = save_language_model(tmp_path / "model")
    for path in source.glob("tokenizer*"):
        path.unlink()
    return write(source, files)


def test_wordpiece_marks_the_start_of_a_word_and_comes_back(tmp_path):
    keys = keys_of(write(tmp_path, {"tokenizer.json": WORDPIECE()}))
    assert keys["tokenizer.ggml.tokens"][59:66] == ["▁the", "ing", "▁#", "▁##", "#", "▁▁", "##▁a"]
    back = json.loads((rebuild(keys, tmp_path / "back") / "tokenizer.json").read_text())
    assert (back["model"], back["normalizer"]) == (WORDPIECE()["model"], WORDPIECE()["normalizer"])


@pytest.mark.parametrize(
    "options", [{"lowercase": False}, {"strip_accents": False}, {"lowercase": False, "strip_accents": True}]
)
def test_a_wordpiece_that_keeps_capitals_or_accents_is_only_for_a_newer_build(tmp_path, options):
    source, model = model_with(tmp_path, {"tokenizer.json": WORDPIECE(**options)}), tmp_path / "model.gguf"
    assert "build 9222 removes them" in refusal("convert", source, model)
    follow("--metadata", "convert", source, model)
    succeed("convert", model, f"{tmp_path}/back/")
    assert (
        json.loads((tmp_path / "back/tokenizer.json").read_text())["normalizer"] == WORDPIECE(**options)["normalizer"]
    )


@pytest.mark.parametrize(
    "files", [{"tokenizer.json": WORDPIECE()}, {"tokenizer.json": UNIGRAM()}, tiny.word_list_files()]
)
def test_the_original_files_are_known_to_fit_the_gguf_file(tmp_path, files):
    source, model = model_with(tmp_path, files), tmp_path / "model.gguf"
    succeed("convert", source, model)
    succeed("convert", model, f"{tmp_path}/back/", "--files-from", source)
    assert {path.name for path in (tmp_path / "back").glob("*") if path.name in ("tokenizer.json", "vocab.txt")} <= set(
        files
    )


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (WORDPIECE(handle_chinese_chars=False), "'handle_chinese_chars' off"),
        (WORDPIECE() | {"normalizer": None}, "exactly one 'BertNormalizer'"),
        (WORDPIECE() | {"pre_tokenizer": {"type": "Whitespace"}}, "pre_tokenizer 'Whitespace'"),
        (WORDPIECE() | {"post_processor": None}, "a token at each end"),
        (WORDPIECE() | {"added_tokens": [added_token(66, "covid", False, normalized=True)]}, "'covid' only as written"),
        (with_model(WORDPIECE(), continuing_subword_prefix="@@"), "prefix '@@'"),
        (with_model(WORDPIECE(), max_input_chars_per_word=20), "below 100"),
        (with_model(UNIGRAM(), byte_fallback=True), "option 'byte_fallback'"),
        (with_model(UNIGRAM(), unk_id=None), "no unk_id"),
        (with_model(UNIGRAM(), vocab=[["<unk>", 0], ["a▁b", -1]]), "splits at spaces.*'a▁b'"),
        (UNIGRAM() | {"normalizer": {"type": "NFKC"}}, "normalizer 'NFKC'"),
        (UNIGRAM() | {"normalizer": None}, "line breaks into spaces"),
        (UNIGRAM() | {"normalizer": precompiled(tiny.character_map(b"\t"))}, "line breaks into spaces"),
        (UNIGRAM() | {"pre_tokenizer": None}, "no last pre_tokenizer"),
        (
            UNIGRAM() | {"normalizer": SHORTEN, "pre_tokenizer": METASPACE | {"prepend_scheme": "never"}},
            "no space before",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_llama_cpp_would_do_otherwise_is_refused_by_name(tmp_path, document, cause):
    with pytest.raises(UnsupportedError, match=cause):
        short_keys(tmp_path, {"tokenizer.json": document})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": with_model(UNIGRAM(), vocab=[["a", "b"]])}, "not a text with its score"),
        ({"tokenizer.json": with_model(UNIGRAM(), vocab=[["a", 1e300]])}, "not a text with its score"),
        ({"tokenizer.json": UNIGRAM() | {"normalizer": precompiled(tiny.character_map()[:500])}}, "map .* not whole"),
        ({"tokenizer.json": with_model(WORDPIECE(), unk_token="?")}, "unk_token '\\?' is not in"),
        (tiny.word_list_files() | {"vocab.txt": b"[UNK]\na\n"}, "lacks the cls_token"),
        (tiny.kimi_files() | {"tiktoken.model": b"IQ==\n"}, "not a token in Base64"),
        ({"tekken.json": tiny.tekken_document() | {"special_tokens": [{"rank": 9, "token_str": "a"}]}}, "don't fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, files, cause):
    with pytest.raises(DamagedError, match=cause):
        short_keys(tmp_path, files)


def test_a_word_list_from_another_editor_is_the_same(tmp_path):
    files = tiny.word_list_files()
    expected = short_keys(tmp_path, files)
    assert expected["tokens"][:9] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "▁a", "b", "▁the", "[PAD8]"]
    assert (
        short_keys(tmp_path, {"vocab.txt": b"\xef\xbb\xbf" + files["vocab.txt"].replace(b"\n", b" \r\n") + b"\r\n"})
        == expected
    )


def test_a_word_in_added_tokens_json_is_matched_in_any_case_and_so_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="'covid' only as written"):
        short_keys(tmp_path, tiny.word_list_files() | {"added_tokens.json": {"covid": 8}})


def test_only_a_ranker_needs_a_template_for_pairs_that_llama_cpp_has(tmp_path):
    document = WORDPIECE() | {"post_processor": tiny.template("<s>", "$A", "</s>")}
    files = {"tokenizer.json": document, "tokenizer_config.json": {"sep_token": "</s>"}}
    assert short_keys(tmp_path, files)["add_sep_token"] is False
    with pytest.raises(UnsupportedError, match="template for pairs"):
        short_keys(tmp_path, files, config=RANKER)
    assert short_keys(tmp_path, {"tokenizer.json": UNIGRAM()}, config=RANKER)["add_sep_token"] is True


def test_two_leading_tokens_are_left_to_a_chat_template_that_has_them(tmp_path):
    document = tiny.byte_level_document() | {"post_processor": tiny.template("<unk>", "<s>", "$A")}
    files = {"tokenizer.json": document, "chat_template.jinja": b"<unk><s>{{ messages }}"}
    assert short_keys(tmp_path, files, remarks=(remarks := Remarks()))["add_bos_token"] is False
    assert ["'<unk><s>' before each text" in note for note in remarks.notes] == [True]


def test_deepseeks_disagreement_on_bos_is_a_note_since_its_template_adds_it(tmp_path):
    settings = {"bos_token": "<s>", "add_bos_token": True, "chat_template": "{{ bos_token }}"}
    short_keys(
        tmp_path,
        {"tokenizer.json": tiny.byte_level_document(), "tokenizer_config.json": settings},
        remarks=(remarks := Remarks()),
    )
    assert (remarks.warnings, ["disagree on add_bos_token" in note for note in remarks.notes]) == ([], [True])


@pytest.mark.parametrize(("template", "warnings"), [("</s>", 0), ("{{ eos_token }}", 1)])
def test_another_last_token_is_warned_of_where_the_chat_template_would_get_it(tmp_path, template, warnings):
    document = tiny.byte_level_document() | {"post_processor": tiny.template("$A", "<unk>")}
    files = {"tokenizer.json": document, "tokenizer_config.json": {"eos_token": "</s>", "chat_template": template}}
    assert short_keys(tmp_path, files, remarks=(remarks := Remarks()))["eos_token_id"] == 0
    assert len(remarks.warnings) == warnings


def test_seeds_rule_as_it_is_published(tmp_path):
    pattern = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+"
    pattern += "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
    assert short_keys(tmp_path, {"tokenizer.json": split_by([pattern])})["pre"] == "seed-coder"


@pytest.mark.parametrize(("further", "kind"), [({}, "gemma4"), ({".\n": 305}, "llama")])
def test_gemma4s_kind_is_taken_unless_a_token_spans_a_line_feed(tmp_path, further, kind):
    document = tiny.byte_fallback_document() | {"post_processor": None}
    document["normalizer"] = document["normalizer"]["normalizers"][1]
    document["model"]["vocab"] |= {"<bos>": 302, "<|turn>": 303, "<turn|>": 304} | further
    files = {"tokenizer.json": document, "tokenizer_config.json": {"eos_token": "<turn|>"}}
    keys = short_keys(tmp_path, files)
    assert (keys["model"], keys["add_bos_token"]) == (kind, kind == "gemma4")


def test_falcon_h1s_rule_is_refused_where_merges_cross_punctuation(tmp_path):
    document = split_by(SPLITTINGS["falcon-h1"].patterns)
    assert short_keys(tmp_path, {"tokenizer.json": document})["pre"] == "tekken"
    document["model"]["vocab"]["Ġ("] = 273
    document["model"]["merges"].append(["Ġ", "("])
    with pytest.raises(UnsupportedError, match="splits at punctuation, but also the merge"):
        short_keys(tmp_path, {"tokenizer.json": document})


@pytest.mark.parametrize(
    ("files", "pre", "index"),
    [(tiny.kimi_files(), "kimi-k2", 258), ({"tekken.json": tiny.tekken_document()}, "tekken", 262)],
)
def test_a_model_with_only_ranked_bytes(tmp_path, files, pre, index):
    succeed("convert", model_with(tmp_path, files), tmp_path / "model.gguf", "--strict")
    metadata = metadata_in(tmp_path / "model.gguf")
    assert (metadata["tokenizer.ggml.pre"], metadata["tokenizer.ggml.tokens"][index]) == (pre, "Ġthe")
    assert metadata["tokenizer.ggml.merges"][:3] == ["Ġ t", "h e", "Ġt he"]


@pytest.mark.parametrize(
    "files",
    [
        tiny.kimi_files() | {"tokenization_kimi.py": b"pattern = None"},
        {"tekken.json": tiny.tekken_document() | {"special_tokens": None}},
        {"vocab.txt": b"a\n"},
        {"sentencepiece.bpe.model": tiny.sentencepiece_model()},
    ],
)
def test_files_that_do_not_say_enough_give_way_to_a_tokenizer_json(tmp_path, files):
    source, model = model_with(tmp_path, files), tmp_path / "model.gguf"
    assert "tokenizer.json beside it" in refusal("convert", source, model)
    write_json(source / "tokenizer.json", UNIGRAM())
    write_json(source / "tokenizer_config.json", {})
    succeed("convert", source, model)
    assert metadata_in(model)["tokenizer.ggml.model"] == "t5"
