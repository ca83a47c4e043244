"""The side files of tiny embedders and rerankers."""

from support.tokenizer_files import byte_level_document, template, write_json

PAIR_TEMPLATE = """\
{%- set task = messages | selectattr("role", "eq", "system") | map(attribute="content") | first | default("a b") -%}
{% set question = messages | selectattr("role", "eq", "query") | map(attribute="content") | first %}
<s>Task: {{ task }}
Query: {{ question }}
Document: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}</s>

"""


def write_framing_tokenizer(folder):
    """It puts a token before and after each text, and has no chat template."""
    frame = template("<s>", "$A", "</s>")
    frame["pair"] = [*frame["single"], {"Sequence": {"id": "B", "type_id": 0}}, frame["single"][-1]]
    write_json(folder / "tokenizer.json", byte_level_document() | {"post_processor": frame})
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "pad_token": "<unk>",
        "sep_token": "</s>",
    }
    write_json(folder / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder


def write_modules(folder, *modules):
    """Each module after the transformer is its class's name and its config."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        entries.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / entries[-1]["path"]).mkdir(exist_ok=True)
            write_json(folder / entries[-1]["path"] / "config.json", config)
    write_json(folder / "modules.json", entries)
    return folder
