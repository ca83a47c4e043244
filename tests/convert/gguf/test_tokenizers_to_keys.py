"""A tokenizer's files become GGUF keys. tests/interop checks those keys against llama.cpp."""

import json
import random
from contextlib import suppress

import pytest

from support import tokenizer_files as tiny
from support.tokenizer_files import Remarks, added_token, keys_of, write_tokenizer
from weightcast import DamagedError, Error, UnsupportedError
from weightcast.formats.gguf.metadata import F32, I32, U32, encode_value
from weightcast.models.tokenizers import sliced_json
from weightcast.places import place_at

# The tiny byte-level tokenizer has this many tokens.
COUNT = 273
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)"
    r"|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
TO_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
BYTE_LEVEL, FALLBACK = tiny.byte_level_document, tiny.byte_fallback_document


def split(pattern, **options):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False, **options}
    return {"type": "Sequence", "pretokenizers": [step, tiny.byte_level_step(use_regex=False)]}


def edited(make=BYTE_LEVEL, model=(), vocab=(), added=(), **parts):
    document = make() | parts
    document["model"].update(model)
    document["model"]["vocab"].update(vocab)
    document["added_tokens"] += added
    return document


class Keys(dict):
    """The keys without their prefixes, and the warnings and the notes, each as one text."""

    warnings = notes = ""

    def entry(self, index):
        return self["tokens"][index], self["token_type"][index]


@pytest.fixture
def convert(tmp_path):
    def run(document=None, settings=None, files=None, **arguments):
        """The document is that of tokenizer.json, or the bytes of tokenizer.model."""
        main = "tokenizer.model" if isinstance(document, bytes) else "tokenizer.json"
        settings = {"bos_token": "<s>", "eos_token": "</s>"} | (settings or {})
        given = {main: document or edited(), "tokenizer_config.json": settings} | (files or {})
        for name, content in given.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            if content is not None:
                (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        remarks = Remarks()
        found = keys_of(tmp_path, remarks=remarks, **arguments)
        keys = Keys({key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in found.items()})
        keys.warnings, keys.notes = "\n".join(remarks.warnings), "\n".join(remarks.notes)
        return keys

    return run


def test_a_byte_level_tokenizer(convert):
    keys = convert()
    assert (keys["model"], keys["pre"], keys.warnings) == ("gpt2", "gpt-2", "")
    assert [keys.entry(index) for index in (2, 3, 259, 319)] == [("</s>", 3), ("!", 1), ("Ġt", 1), ("[PAD319]", 5)]
    assert keys["merges"][:3] == ["Ġ t", "h e", "Ġt he"]
    assert [keys[key] for key in ("bos_token_id", "eos_token_id", "add_bos_token")] == [1, 2, False]
    assert (type(keys["bos_token_id"]), keys["token_type"].item_type) == (U32, I32)


def test_a_sentencepiece_model(convert):
    keys = convert(tiny.sentencepiece_model())
    assert (keys["model"], keys["scores"].item_type, keys.warnings) == ("llama", F32, "")
    assert list(zip(keys["tokens"], keys["scores"], keys["token_type"], strict=True))[:302] == tiny.pieces()
    assert [keys[key] for key in ("add_bos_token", "add_eos_token", "add_space_prefix")] == [True, False, True]


def test_scores_follow_the_first_merge_that_yields_a_token(convert):
    document = edited(FALLBACK, vocab={"▁th": 302})
    document["model"]["merges"] += [["▁t", "h"], ["▁th", "e"]]
    keys = convert(document)
    scores = dict(zip(keys["tokens"], keys["scores"], strict=True))
    assert [scores[text] for text in ("▁t", "▁the", "▁th", "a")] == [0, -2, -14, -16]
    assert keys["token_type"][:302] == [kind for _, _, kind in tiny.pieces()]


def test_no_tokenizer_names_the_flag(tmp_path):
    with pytest.raises(UnsupportedError, match=r"(?s)no tokenizer\.json.*--files-from"):
        keys_of(tmp_path)


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "pre"),
    [
        (split(LLAMA3), True, "llama-bpe"),
        (split(LLAMA3), False, "dbrx"),
        (split(LLAMA3, behavior="Removed", invert=True), False, "dbrx"),
        (split(QWEN2.replace(r"\r\n", "\r\n")), False, "qwen2"),
        (split(LLAMA3.replace("{1,3}", "{1}")), False, "qwen2"),
        # The merges arrive at every token, so that the option changes nothing.
        (split(QWEN2), True, "qwen2"),
    ],
)
def test_the_splitting_rule_follows_from_the_structure(convert, pre_tokenizer, ignore_merges, pre):
    assert convert(edited(pre_tokenizer=pre_tokenizer, model={"ignore_merges": ignore_merges}))["pre"] == pre


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (edited(model={"type": "WordLevel"}), "type 'WordLevel'"),
        (edited(model={"dropout": 0.1}), "option 'dropout'"),
        (edited(model={"end_of_word_suffix": "</w>"}), "option 'end_of_word_suffix'"),
        (edited(model={"invented": 1}), "option 'invented'"),
        (edited(normalizer={"type": "NFKC"}), "normalizer 'NFKC'"),
        (edited(decoder={"type": "WordPiece"}), "decoder 'WordPiece'"),
        (edited(post_processor={"type": "Invented"}), "post_processor 'Invented'"),
        (edited(post_processor=tiny.template("<s>", "</s>", "$A")), "2 tokens before"),
        (edited(post_processor=tiny.template("$A", "$A")), "exactly once"),
        (edited(pre_tokenizer=tiny.byte_level_step(add_prefix_space=True)), "add_prefix_space"),
        (edited(pre_tokenizer=tiny.byte_level_step(use_regex=False)), "none at all"),
        (edited(pre_tokenizer=split(LLAMA3.replace("1,3", "1,2"))), "splitting rule"),
        (edited(pre_tokenizer=split(LLAMA3, behavior="Removed")), "behavior 'Removed'"),
        (edited(pre_tokenizer=split(QWEN2), model={"ignore_merges": True}, vocab={"xyz": COUNT}), "arrive at 'xyz'"),
        (edited(vocab={"far": 320}), "ids up to 320, but the embedding has only 320 rows"),
        (edited(FALLBACK, model={"byte_fallback": False}), "nor byte_fallback"),
        (edited(FALLBACK, model={"ignore_merges": True}), "ignore_merges"),
        (edited(FALLBACK, normalizer=None), "no step that turns"),
        (edited(FALLBACK, normalizer=TO_MARKS | {"content": "_"}), "normalizer 'Replace' .*'content': '_'"),
        (edited(FALLBACK, pre_tokenizer={"type": "Whitespace"}), "pre_tokenizer 'Whitespace'"),
        (edited(FALLBACK, pre_tokenizer=METASPACE | {"split": True}, vocab={"▁▁": 302}), "splits at spaces.*'▁▁'"),
        (tiny.sentencepiece_model(trainer={3: 1}), "type 'unigram'"),
        (tiny.sentencepiece_model(trainer={35: 0}), "no byte_fallback"),
        (tiny.sentencepiece_model(trainer={24: 1}), "treat_whitespace_as_suffix"),
        (tiny.sentencepiece_model(normalizer={1: "nmt_nfkc", 2: b"map"}), "normalizer 'nmt_nfkc'"),
        (tiny.sentencepiece_model([each for each in tiny.pieces() if each[0] != "<0xE2>"]), "bytes '<0xE2>'"),
        (tiny.sentencepiece_model(tiny.pieces() * 2), "ids up to 603"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_llama_cpp_would_do_otherwise_is_refused_by_name(convert, document, cause):
    with pytest.raises(UnsupportedError, match=rf"tokenizer\.(json|model): .*{cause}"):
        convert(document)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (edited(vocab={"twin": 5}), "'#' and 'twin' both have the id 5"),
        (edited(vocab={"below": -1}), "whole number from 0"),
        (edited(vocab={"\ud800": COUNT}), "not valid Unicode"),
        (edited(vocab={"a\0b": COUNT}), "'a' has more than one id"),
        (edited(added=[added_token(5, "<new>")]), "'#' and '<new>' both have the id 5"),
        (edited(added=[added_token(COUNT, "he")]), "'he' has the ids 260 and 273"),
        (edited(added=[added_token(COUNT, "<a>"), added_token(COUNT, "<b>")]), "both have the id 273"),
        (edited(added=[added_token(COUNT, "<a>"), added_token(COUNT + 1, "<a>")]), "'<a>' has more than one id"),
        (edited(model={"merges": [["x", "y"]]}), "yields 'xy'"),
        (edited(model={"merges": ["he"]}), "not a pair"),
        (edited(FALLBACK, model={"merges": [["x", "y"]]}), "yields 'xy'"),
        (tiny.sentencepiece_model([*tiny.pieces(), ("a", 0.0, 1)]), "'a' has more than one id"),
        (tiny.sentencepiece_model()[:3000], "not a whole SentencePiece model"),
        (b"IQ== 0\nIg== 1\n", "not a whole SentencePiece model"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_refused(convert, document, cause):
    with pytest.raises(DamagedError, match=cause):
        convert(document)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (edited(added=[added_token(COUNT, "<a>", lstrip=True)]), "whitespace before '<a>'"),
        (edited(added=[added_token(COUNT, "<a>", rstrip=True)]), "whitespace after '<a>'"),
        (edited(added=[added_token(COUNT, "<a>", single_word=True)]), "'<a>' inside a word"),
        (edited(FALLBACK, added=[added_token(302, "<a>", normalized=True)]), "only after a space"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_difference_is_a_warning(convert, document, words):
    assert words in convert(document).warnings


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (edited(normalizer={"type": "NFC"}), "(NFC)"),
        (edited(FALLBACK, normalizer=None, pre_tokenizer=METASPACE), "after each special token"),
        (edited(FALLBACK, added_tokens=[added_token(1, "<s>", normalized=True)]), "only after a space"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_true_of_published_tokenizers_is_a_note(convert, document, words):
    keys = convert(document)
    assert words in keys.notes
    assert keys.warnings == ""


def without_token(text, **model):
    document = edited(model=model)
    document["model"]["vocab"]["unused"] = document["model"]["vocab"].pop(text)
    return document


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (edited(added=[added_token(300, "<a>")]), "has the id 300, but transformers .* gives it 273"),
        (edited(FALLBACK, vocab={"▁th": 302}), "leave '▁th' in two parts"),
        (edited(FALLBACK, model={"merges": ["h e", "▁ t", "t h", "▁t h"]}, vocab={"th": 302, "▁th": 303}), "two parts"),
        (tiny.sentencepiece_model(normalizer={4: 1}), "shortens each run of spaces"),
        (edited(added=[added_token(COUNT, "word", special=False, lstrip=True)]), "whitespace before 'word'"),
        (edited(FALLBACK, added=[added_token(302, "word", special=False, normalized=True)]), "only after a space"),
        (without_token("Q", unk_token="<unk>"), "no token for 'Q'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_ids_for_plain_text_are_refused(convert, document, cause):
    with pytest.raises(UnsupportedError, match=cause):
        convert(document)


def test_a_pair_that_no_text_arrives_at_needs_no_merge(convert):
    """`h e` always comes first, so `▁th` is never followed by `e`."""
    merges = [*FALLBACK()["model"]["merges"], ["▁t", "h"]]
    assert convert(edited(FALLBACK, vocab={"▁th": 302}, model={"merges": merges})).warnings == ""


def test_an_added_word_without_a_row_is_refused(convert):
    with pytest.raises(UnsupportedError, match="no row for the added tokens 'word'"):
        convert(edited(added=[added_token(COUNT, "word", special=False)]), rows=COUNT)


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer", "expected"),
    [
        (None, METASPACE, True),
        (None, METASPACE | {"prepend_scheme": "never"}, False),
        (None, {"type": "Metaspace", "replacement": "▁", "add_prefix_space": False}, False),
        (TO_MARKS, None, False),
        (TO_MARKS, {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}, False),
    ],
)
def test_the_space_before_a_text(convert, normalizer, pre_tokenizer, expected):
    assert convert(edited(FALLBACK, normalizer=normalizer, pre_tokenizer=pre_tokenizer))["add_space_prefix"] is expected


def test_holes_get_fillers_that_no_token_has(convert):
    keys = convert(edited(vocab={"[PAD274]": COUNT, "last": 276}), rows=277)
    assert list(map(keys.entry, range(COUNT, 277))) == [("[PAD274]", 1), ("[PAD274]_", 5), ("[PAD275]", 5), ("last", 1)]


def test_an_added_token_without_a_row_is_left_out(convert):
    keys = convert(edited(added=[added_token(COUNT, "<image>")]), {"pad_token": "<image>"}, rows=COUNT)
    assert len(keys["tokens"]) == COUNT
    assert "padding_token_id" not in keys
    assert "no row: '<image>'" in keys.warnings


def test_a_repeated_merge_has_its_last_rank(convert):
    assert convert(edited(model={"merges": ["h e", "i n", "h e"]}))["merges"] == ["i n", "h e"]


def test_the_settings_add_tokens_but_tokenizer_json_decides(convert):
    listed = {"5": {"content": "<stale>"}, "273": {"content": "<think>"}, "274": {"content": "<x>", "special": True}}
    keys = convert(settings={"added_tokens_decoder": listed})
    assert list(map(keys.entry, (5, 273, 274))) == [("#", 1), ("<think>", 4), ("<x>", 3)]
    assert "disagree on the ids of '<stale>'" in keys.warnings


def test_the_older_files_add_and_rename_pieces(convert):
    files = {
        "added_tokens.json": {"<|im_end|>": 302, "<renamed>": 301},
        "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}},
    }
    keys = convert(tiny.sentencepiece_model(), files=files)
    assert [keys.entry(301), keys.entry(302), keys["eos_token_id"]] == [("<renamed>", 4), ("<|im_end|>", 3), 302]


def test_runs_of_spaces_are_spelt_so_that_llama_cpp_prints_spaces(convert, tmp_path):
    settings = {"added_tokens_decoder": {"302": {"content": "▁▁"}}}
    assert convert(tiny.sentencepiece_model([*tiny.pieces(), ("▁▁", 0.0, 4)]), settings).entry(302) == ("  ", 4)
    document = edited(FALLBACK, vocab={"▁▁": 302}, added=[added_token(302, "▁▁", special=False)])
    document["model"]["merges"].insert(0, ["▁", "▁"])
    assert convert(document, settings).entry(302) == ("▁▁", 1)


def test_an_ordinary_token_that_pads_stays_ordinary(convert):
    keys = convert(settings={"pad_token": "!"})
    assert keys.entry(keys["padding_token_id"]) == ("!", 1)


def test_the_config_gives_the_ids_that_the_settings_lack(convert):
    config = {"bos_token_id": 50256, "eos_token_id": [2, 1], "pad_token_id": -1}
    keys = convert(files={"tokenizer_config.json": None}, config=config)
    assert {key: keys[key] for key in keys if key.endswith("_id")} == {"eos_token_id": 2, "eot_token_id": 1}


@pytest.mark.parametrize("ids", ["2", [2, 1.0]])
def test_an_id_that_is_no_whole_number_is_refused(convert, ids):
    with pytest.raises(DamagedError, match=r"eos_token_id in generation_config\.json is not a whole number"):
        convert(files={"generation_config.json": {"eos_token_id": ids}})


def test_no_end_token_is_a_warning_where_llama_cpp_has_the_usual_one(convert):
    assert "token that ends a text" in convert(edited(FALLBACK), files={"tokenizer_config.json": None}).warnings


@pytest.mark.parametrize(
    ("ends", "expected", "lost"),
    [
        (["<end_of_turn>"], ["<end_of_turn>", None], False),
        (["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], ["<|eot_id|>", "<|eom_id|>"], False),
        (["<|endoftext|>", "<|assistant|>", "<|end|>"], ["<|end|>", "<|assistant|>"], False),
        (["<|end|>", "<a>", "<b>", "<c>"], ["<b>", "<a>"], True),
    ],
)
def test_further_end_tokens(convert, ends, expected, lost):
    added = [added_token(index, text) for index, text in enumerate(ends, COUNT)]
    generation = {"eos_token_id": [2, *(token["id"] for token in added)]}
    keys = convert(edited(added=added), files={"generation_config.json": generation})
    assert [keys["tokens"][keys[key]] if key in keys else None for key in ("eot_token_id", "eom_token_id")] == expected
    assert ("end tokens '<c>'" in keys.warnings) == lost


def test_the_post_processor_decides_what_is_added(convert):
    keys = convert(edited(post_processor=tiny.template("<s>", "$A", "<unk>")), {"add_bos_token": False})
    assert [keys[key] for key in ("add_bos_token", "add_eos_token", "eos_token_id", "eot_token_id")] == [1, 1, 0, 2]
    assert "disagree on add_bos_token" in keys.warnings
    assert "replaces '</s>' as the eos_token" in keys.warnings


@pytest.mark.parametrize("setting", [None, False, True])
@pytest.mark.parametrize(("document", "adds"), [(tiny.byte_level_document, False), (tiny.byte_fallback_document, True)])
def test_a_space_prefix_on_which_the_files_disagree_is_warned_of(convert, document, adds, setting):
    keys = convert(document(), {"add_prefix_space": setting})
    assert keys.get("add_space_prefix", False) == adds
    assert ("disagree on add_prefix_space" in keys.warnings) == (setting == (not adds))


def test_the_settings_decide_without_tokenizer_json(convert):
    settings = {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": False}
    keys = convert(tiny.sentencepiece_model(), settings)
    assert [keys[key] for key in ("add_bos_token", "add_eos_token", "add_space_prefix")] == [False, True, False]


@pytest.mark.parametrize(
    ("name", "strips", "expected"),
    [("phi3 14B", False, "phi 14B"), ("phi3 4B", True, None), ("llama", True, "llama (Phi-3 tokenizer)")],
)
def test_the_name_mentions_phi3_only_for_its_tokenizer(convert, name, strips, expected):
    document = edited(added=[added_token(COUNT, "<|endoftext|>"), added_token(COUNT + 1, "<|end|>", rstrip=strips)])
    document["added_tokens"][2]["rstrip"] = strips
    keys = convert(document, name=name)
    assert (keys.get("general.name"), keys.warnings) == (expected, "")


def test_vocab_and_merges(convert):
    model = edited()["model"]
    merges = "\r\n".join(["#version: 0.2", *map(" ".join, model["merges"]), ""]).encode("utf-8-sig")
    files = {"tokenizer.json": None, "vocab.json": model["vocab"], "merges.txt": merges}
    with pytest.raises(UnsupportedError, match="how 'llama' splits text"):
        convert(files=files, config={"model_type": "llama"})
    keys = convert(settings={"tokenizer_class": "Qwen2TokenizerFast"}, files=files)
    assert (keys["pre"], keys.entry(2), keys["merges"][-1]) == ("qwen2", ("</s>", 3), "he ll")


NAMED = [{"name": "default", "template": "a"}, {"name": "tool use", "template": "b"}]


@pytest.mark.parametrize(
    ("in_settings", "files", "expected"),
    [
        (None, {}, {}),
        ("a", {}, {"": "a"}),
        (NAMED, {}, {"": "a", ".tool_use": "b", "s": ["tool_use"]}),
        ("a", {"chat_template.json": {"chat_template": "b"}}, {"": "b"}),
        ("a", {"chat_template.jinja": "é\r\n".encode("utf-8-sig")}, {"": "é\n"}),
        ("a", {"additional_chat_templates/rag.jinja": b"b"}, {"": "a", ".rag": "b", "s": ["rag"]}),
    ],
)
def test_chat_templates(convert, in_settings, files, expected):
    keys = convert(settings={"chat_template": in_settings}, files=files)
    assert {key.removeprefix("chat_template"): keys[key] for key in keys if "chat_template" in key} == expected


@pytest.mark.parametrize("as_texts", [False, True])
@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}, {"sort_keys": True}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_merges_are_the_same_however_they_are_sliced(convert, monkeypatch, as_texts, layout, encoding):
    """Some of these merges look like the place between two merges."""
    pairs = [['"', ","], ['",', '"'], ['"', "],["], [",", ","], ["\\", '"'], ['"', '"],["'], ["]", "}}"]]
    vocab = {"".join(pair): index for index, pair in enumerate(pairs, COUNT)}
    expected = list(map(" ".join, pairs))
    document = edited(vocab=vocab, model={"merges": expected if as_texts else pairs})
    for size in range(1, 40, 2):
        monkeypatch.setattr(sliced_json, "_SLICE_BYTES", size)
        monkeypatch.setattr(sliced_json, "_READ_BYTES", 30 * size)
        assert convert(files={"tokenizer.json": json.dumps(document, **layout).encode(encoding)})["merges"] == expected


def test_the_usual_layout_is_not_parsed_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(sliced_json, "_SLICE_BYTES", 1)
    place = place_at(write_tokenizer(tmp_path) / "tokenizer.json")
    assert sliced_json.parse_tokenizer(place, lambda _, batches: list(map(len, batches))) == [1] * 14


def test_a_list_after_the_merges_is_no_part_of_them(convert):
    assert len(convert(edited() | {"extra": {"list": [["a", "b"]]}})["merges"]) == 14


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_an_oversized_file_is_refused_unread(tmp_path, name):
    with (write_tokenizer(tmp_path) / name).open("wb") as file:
        file.truncate(100_000_001)
    with pytest.raises(UnsupportedError, match=f"{name}: the size of a tokenizer's .* over the limit"):
        keys_of(tmp_path)


def test_too_many_rows_are_refused(convert):
    with pytest.raises(UnsupportedError, match=r"number of tokens .* over the limit"):
        convert(rows=2**40)


def slots(value):
    """Each place in a document, with only the first few of a long collection."""
    for key in list(value if isinstance(value, dict) else range(len(value)))[: 12 if len(value) < 13 else 2]:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def test_no_value_of_the_wrong_kind_gives_a_traceback(convert):
    chance = random.Random(0)
    settings = {"added_tokens_decoder": {"2": {"content": "</s>"}}, "chat_template": NAMED, "add_bos_token": True}
    settings |= {"additional_special_tokens": ["<s>"], "pad_token": {"content": "<s>"}}
    documents = [edited(FALLBACK, pre_tokenizer=dict(METASPACE)), edited(pre_tokenizer=split(LLAMA3))]
    for document in documents:
        for holder, key in [*slots(document), *slots(settings)]:
            original = holder[key]
            for holder[key] in chance.sample([None, -1, 10**30, 0.5, True, "", "\ud800", [], [[]], {}, {"a": []}], 4):
                with suppress(Error):
                    for value in convert(document, settings).values():
                        encode_value(value)
            holder[key] = original


def test_no_damage_to_a_sentencepiece_model_gives_a_traceback(convert):
    chance = random.Random(0)
    for _ in range(300):
        data = bytearray(tiny.sentencepiece_model())
        data[chance.choice([chance.randrange(60), -chance.randrange(1, 60)])] = chance.randrange(256)
        with suppress(Error):
            for value in convert(bytes(data)).values():
                encode_value(value)
