"""Models with tokenizers. Beside each, NAME.json has what its libraries say that its GGUF file must hold."""

import io
import json
import tempfile
from pathlib import Path

import gguf
import sentencepiece
import tokenizers
import torch
import transformers
from models import seeded
from torch_maker import describe_tensors

TEXT = ["the rain in spain stays mainly in the plain", "a tin roof at noon", "naïve café, 12 345"]
TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"


def save_keys(folder: Path, tokenizer: transformers.PreTrainedTokenizerBase, keys: dict) -> None:
    ids = {gguf.Keys.Tokenizer.BOS_ID: tokenizer.bos_token_id, gguf.Keys.Tokenizer.EOS_ID: tokenizer.eos_token_id}
    facts = {"tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))), "keys": ids | keys}
    folder.with_suffix(".json").write_text(json.dumps(facts) + "\n")


def with_model(case: dict, tokenizer: transformers.PreTrainedTokenizerBase) -> dict:
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    seeded(case, vocab_size=len(tokenizer), **ids).save_pretrained(case["name"])
    return describe_tensors(transformers.AutoModelForCausalLM.from_pretrained(case["name"]).state_dict())


def byte_level(case: dict) -> dict:
    trained, folder = tokenizers.ByteLevelBPETokenizer(), Path(case["name"])
    trained.train_from_iterator(TEXT, vocab_size=264, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    special = gguf.SpecialVocab(folder, load_merges=True)
    keys = {gguf.Keys.Tokenizer.MERGES: special.merges, gguf.Keys.Tokenizer.CHAT_TEMPLATE: special.chat_template}
    save_keys(folder, tokenizer, keys | {gguf.Keys.Tokenizer.LIST: list(map(trained.id_to_token, range(264)))})
    return with_model(case, tokenizer)


def pieces(case: dict) -> dict:
    """The folder has only SentencePiece's own file."""
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "vocab_size": 296, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT), model_writer=(data := io.BytesIO()), **settings
    )
    (folder := Path(case["name"])).mkdir(parents=True)
    (folder / "tokenizer.model").write_bytes(data.getvalue())
    columns = zip(*gguf.vocab.SentencePieceVocab(folder).all_tokens(), strict=True)
    tokens, scores, types = map(list, columns)
    keys = {
        gguf.Keys.Tokenizer.LIST: [token.decode() for token in tokens],
        gguf.Keys.Tokenizer.SCORES: scores,
        gguf.Keys.Tokenizer.TOKEN_TYPE: types,
    }
    save_keys(folder, tokenizer := transformers.LlamaTokenizer.from_pretrained(folder), keys)
    return with_model(case, tokenizer)


def embedder(case: dict) -> dict:
    """Its WordPiece vocabulary is listed, since the trainer numbers the pieces differently in each run."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "rain", "in", "sp", "##ain", "##s", ","]
    tokenizer, folder = (
        transformers.BertTokenizer(dict(zip(tokens, range(len(tokens)), strict=True))),
        Path(case["name"]),
    )
    model = seeded(case, transformers.AutoModel, vocab_size=len(tokens))
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        modules = [Transformer(scratch), Pooling(model.config.hidden_size, "cls"), Normalize()]
        SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    # The suffix names torch's build, which differs between machines.
    versions = folder / "config_sentence_transformers.json"
    versions.write_text(versions.read_text().replace(torch.__version__, torch.__version__.partition("+")[0]))
    keys = {
        gguf.Keys.Tokenizer.BOS_ID: tokenizer.cls_token_id,
        gguf.Keys.Tokenizer.EOS_ID: tokenizer.sep_token_id,
        gguf.Keys.LLM.POOLING_TYPE.format(arch="bert"): gguf.PoolingType.CLS,
    }
    save_keys(folder, tokenizer, keys)
    return describe_tensors(SentenceTransformer(str(folder), device="cpu")[0].auto_model.state_dict())
