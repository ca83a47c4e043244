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
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    write_json(folder / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder
