"""The fuzzing targets for side files: cleaning them, and reading an adapter's settings, configs and vocabularies."""

import json
from types import SimpleNamespace
from unittest import mock

from support import fuzzing_tokenizers
from support.embedders import PAIR_TEMPLATE
from weightcast.families.family import Spec
from weightcast.families.inventory import blanks
from weightcast.models.access_tokens import token_in_text
from weightcast.models.config import parse_config
from weightcast.models.config_fields import differences, with_rope_of
from weightcast.models.model import Model
from weightcast.models.model_card import card_entries
from weightcast.models.tokenizers.vocabularies import VOCABULARY_FILES, conflicts, read_sound_tokens
from weightcast.places.base import InMemory
from weightcast.places.local import LocalPlace
from weightcast.runtimes.llama_cpp.embedders.rerank_template import plain_template
from weightcast.runtimes.llama_cpp.embedders.sentence_modules import module_files, read_modules
from weightcast.transforms.adapters.diffusion_keys import SETTINGS_KEY, read_patches, settings_in
from weightcast.transforms.adapters.mlx_lm import is_mlx_lms, read_trained
from weightcast.transforms.adapters.settings import parse_settings
from weightcast.transforms.side_files.local_paths import metadata_without_local_paths, without_local_paths

NAMES = ("README.md", "adapter_config.json", "tokenizer_config.json")


class Text:
    def __init__(self, data):
        self.data = data

    def parse(self):
        token_in_text(self.data)
        card_entries(InMemory("README.md", self.data), ("license", "base_model"))
        metadata = {"general.name": self.data.decode(errors="replace")}
        model = Model({}, metadata, None, LocalPlace(""), files=dict.fromkeys(NAMES, self.data))
        metadata_without_local_paths(model, metadata, mock.Mock())
        cleaned = without_local_paths(model, SimpleNamespace(publishes=False))
        return cleaned.files if self.data.startswith(b"---") else parse_config(cleaned.files["adapter_config.json"])


def seeds():
    cached = "/home/a/models--o--m/snapshots/0"
    return [
        f"---\nbase_model:\n- {cached}\n- '/home/a/b'\ntags:\n- base_model:adapter:/home/a/b\n---\nhf_ sk-".encode(),
        json.dumps({"base_model_name_or_path": "/home/a", "x": [{"_name_or_path": cached, "a_file": "~/a"}]}).encode(),
    ]


MODULE = "model.layers.0.q_proj"
ADAPTER = {
    "peft_type": "LORA",
    "peft_version": "0.22.0",
    "r": 2,
    "lora_alpha": 4,
    "init_lora_weights": True,
    "rank_pattern": {"^a\\.b": 1, "(q|k)_proj": 3},
    "alpha_pattern": {"0.q_proj": 2},
    "modules_to_save": ["a"],
    "target_modules": ["q_proj"],
    "exclude_modules": ".*k_proj",
    "target_parameters": ["experts.up"],
    "layers_to_transform": [0],
    "layers_pattern": "layers",
    "trainable_token_indices": {"embed": [1]},
    "unsloth_fused_expert_lora": {"parameters": {"experts.up": {"lora_B_layout": "rank_major"}}},
}
MLX_ADAPTER = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": {"rank": 2, "scale": 20.0, "alpha": 4}}
MLX_FACTORS = blanks([Spec("x.lora_a", (4, 2), None), Spec("x.lora_b", (2, 4), None)])
OLDER_CONFIG = {"model_type": "a", "rope_theta": 5e5, "rope_scaling": {"type": "yarn"}, "layer_types": ["mamba"]}
ROPES = {"full_attention": {"rope_type": "linear", "rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}
NEWER_CONFIG = {"model_type": "a", "text_config": {"rope_parameters": ROPES, "use_sliding_window": False}}


class AdapterSettings(Text):
    def parse(self):
        if is_mlx_lms(config := parse_config(self.data)[0]):
            return read_trained({each.name: each for each in MLX_FACTORS}, config)
        settings = parse_settings(config)
        targets = settings.targets
        return settings.scale(MODULE), targets.has_module(MODULE), targets.has_parameter("layers.0.experts.up")


LORA_KEYS = (
    '{"unet.r": 2, "unet.lora_alpha": 4}\0unet.a.lora_A.weight\0unet.a.lora_B.weight\0lora_te1_b.lokr_w1'
    "\0lora_te1_b.lokr_w2\0lora_te1_b.alpha\0lora_te1_b.dora_scale\0diffusion_model.c.diff_b"
)


class LoraKeys(Text):
    """Zero bytes separate diffusers' settings and the keys."""

    def parse(self):
        settings, *keys = self.data.decode(errors="replace").split("\0")
        tensors = blanks([Spec(key, (2, 2), None) for key in keys])
        return read_patches({each.name: each for each in tensors}, settings_in({SETTINGS_KEY: settings}))


class ComparedConfig(Text):
    def parse(self):
        config, _ = parse_config(self.data)
        pairs = [pair for other in (OLDER_CONFIG, NEWER_CONFIG) for pair in ((config, other), (other, config))]
        return [(with_rope_of(*pair), list(map(str, differences(*pair)))) for pair in pairs]


class Vocabulary(Text):
    """The first byte chooses the file's name."""

    def parse(self):
        name = VOCABULARY_FILES[sum(self.data[:1]) % len(VOCABULARY_FILES)]
        tokens = read_sound_tokens({name: fuzzing_tokenizers.MemoryFile(name, self.data[1:])})
        return tokens and (tokens, conflicts(tokens, tokens._replace(added={"a": 0})))


def vocabulary_seeds():
    unigram = {"model": {"vocab": [["a", 0], ["b", -1]]}, "added_tokens": [{"id": 2, "content": "<s>"}]}
    files = [
        ("tokenizer.json", json.dumps(unigram).encode()),
        ("tokenizer.json", fuzzing_tokenizers.json_choices()[0]["tokenizer.json"]),
        ("vocab.json", b'{"a": 0, "b": 1}'),
        ("vocab.txt", b"[PAD]\na\n##b\n"),
    ]
    return [bytes([VOCABULARY_FILES.index(name)]) + data for name, data in files]


class SentenceModules(Text):
    """Zero bytes separate the files."""

    def parse(self):
        files = {
            name: fuzzing_tokenizers.MemoryFile(name, data)
            for name, data in zip(MODULE_FILES, self.data.split(b"\0"), strict=False)
        }
        modules = read_modules(files)
        return modules.default_prompt, module_files(modules, 8)


class RerankTemplate(Text):
    def parse(self):
        return plain_template(self.data.decode(errors="replace"), "")


_FOLDERS = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
MODULE_FILES = {
    "modules.json": [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in _FOLDERS.items()],
    "1_Pooling/config.json": {"pooling_mode": ["mean"], "include_prompt": True},
    "2_Dense/config.json": {
        "in_features": 8,
        "out_features": 8,
        "bias": False,
        "activation_function": "torch.nn.Identity",
    },
    "sentence_bert_config.json": {"max_seq_length": 9, "modality_config": {"text": {}}, "model_args": {"dtype": 1}},
    "config_sentence_transformers.json": {"prompts": {"a": "b"}, "default_prompt_name": "a"},
}
TARGETS = {
    "sentence-modules": (lambda: ["\0".join(map(json.dumps, MODULE_FILES.values())).encode()], SentenceModules),
    "rerank-template": (lambda: [PAIR_TEMPLATE.encode()], RerankTemplate),
    "side-files": (seeds, Text),
    "adapter-settings": (lambda: [json.dumps(each).encode() for each in (ADAPTER, MLX_ADAPTER)], AdapterSettings),
    "lora-keys": (lambda: [LORA_KEYS.encode()], LoraKeys),
    "compared-configs": (lambda: [json.dumps(each).encode() for each in (OLDER_CONFIG, NEWER_CONFIG)], ComparedConfig),
    "vocabularies": (vocabulary_seeds, Vocabulary),
}
