"""Which of a folder's other files belong in a release. The rules go by name alone, so `diff` can apply them too.

Loaders need files of every imaginable name, and a missing one often changes the model without an error. So everything
is copied unless a rule here names it.
"""

import re
from collections.abc import Mapping
from enum import Enum

from weightcast.models import file_names


class LeftOut(Enum):
    """Why a file is not copied. The value completes the words "Left out"."""

    SECRETS = "files that may hold secrets"
    LOGS = "logs"
    CLUTTER = "caches and editors' files"
    TRAINING = "training state"
    HASHES = "hashes and signatures of the source's files"
    WEIGHTS = "other weights, which would be stale"


# For each reason, the names of whole folders and then those of files. Case is ignored.
_RULES = {
    LeftOut.SECRETS: (
        r"\.(ssh|aws|azure|gcloud|gnupg|kube|docker|kaggle|huggingface|config)|\.?secrets",
        r"\.env([._-].*|rc)?|.*\.(env|pem|key|p12|pfx|keytab)|[._]netrc|\.(git-credentials|pypirc|npmrc|s3cfg|boto)"
        r"|\.\w+_history|id_(rsa|dsa|ecdsa|ed25519).*|stored_tokens|kaggle\.json|rclone\.conf|\.comet\.config"
        r"|\.?((hf|huggingface|wandb|github|access|api|auth)[_-])?token(\.txt)?"
        r"|\.?(\w+[_-])?(api[_-]?keys?|secrets?|credentials|service[_-]account[\w-]*)(\.(txt|json|ya?ml|toml|ini))?",
    ),
    LeftOut.LOGS: (
        r"wandb|runs|logs?|mlruns|lightning_logs|tensorboard(_logs?)?|tb(_logs?)?|swanlog|\.(aim|neptune|hydra)",
        r".*\.tfevents\..*|.*\.(log(\.\d+)?|wandb|out|err)|((train|trainer|training|running)_)?log(s|ging)?\.(txt|jsonl)"
        r"|wandb-(metadata|summary|history|events)\.jsonl?",
    ),
    LeftOut.CLUTTER: (
        r"__pycache__|__MACOSX|\.(ipynb_checkpoints|idea|vscode|venv|mypy_cache|ruff_cache|pytest_cache)",
        r"\.DS_Store|Thumbs\.db|\.git|\._.*|\.nfs[0-9a-f]+|.*(~|\.(pyc|swp|incomplete))",
    ),
    LeftOut.TRAINING: (
        r"(optimizer|pytorch_model_fsdp)_\d+",
        r"latest(_universal|_checkpointed_iteration\.txt)?|(zero_to_fp32|ds_to_universal)\.py"
        r"|(ds|deepspeed|fsdp)_config[\w.-]*\.(json|ya?ml)|.*_(optim|model)_states\.pt"
        r"|(optim|extra_state)_world_size_\d+_rank_\d+\.pt|(dl_state_dict|custom_checkpoint)(_\d+)?\.(bin|pkl)"
        r"|model_world_size_\d+_rank_\d+\.pt|optimizer(_\d+)?_rank\d+\.bin|shard-\d+-model-\d+-of-\d+\.safetensors"
        r"|(last(-v\d+)?|epoch=\d+.*)\.ckpt"
        r"|(optim(izer)?([_-]state(_dict|s)?)?|lr_scheduler|train(ing|er)?_state)([_-]\d+)?\.(pt|pth|bin|ckpt)",
    ),
    LeftOut.HASHES: (
        r"",
        r"(.*[._-])?((sha\d+|md5|b2|b3|crc32)(sums?)?|checksums?|hash(es)?)(\.(txt|json))?"
        r"|.*\.(chk|sfv|sig|asc|sigstore(\.json)?|civitai\.info|cm-info\.json)",
    ),
}
# A hash of one of these files stays true, since the file is copied as it is.
_HASH_OF_A_COPY = r"(tokenizer|vocab|merges|spiece)[\w-]*\.\w+\.\w+"
_TOKENIZER = (
    r"(tokenizer|vocab|merges|spiece|sentencepiece|tekken)[\w.-]*|[\w.-]+\.(spm|tiktoken)"
    r"|(special_tokens_map|added_tokens)\.json|chat_template\.(jinja|json)"
)


def reason_to_leave_out(path: str, stems: Mapping[str, str]) -> LeftOut | None:
    """Why a conversion leaves out this file by default, if it does. `stems` has each component's folder and stem."""
    folder, slash, file = path.rpartition("/")
    # A component may itself lie in a folder with a name such as `runs`.
    inner_folders = path.removeprefix(component_of(path, stems)).split("/")[:-1]
    for reason, (folders, files) in _RULES.items():
        if any(_is(folders, name) for name in inner_folders) or (_is(files, file) and not _is(_HASH_OF_A_COPY, file)):
            return reason
    if file_names.is_training_state(path) or path.endswith(file_names.STATE_SUFFIX):
        return LeftOut.TRAINING
    # An adapter beside its base model is not another copy of the same weights.
    if file.startswith(file_names.ADAPTER_STEM) and stems.get(folder + slash) != file_names.ADAPTER_STEM:
        return None
    return LeftOut.WEIGHTS if file_names.is_weights(path) else None


def component_of(path: str, folders: Mapping[str, object]) -> str:
    """The folder of the innermost component that holds this file, or "" if none does."""
    return max((folder for folder in folders if path.startswith(folder)), default="")


def is_tokenizer_file(file: str) -> bool:
    return _is(_TOKENIZER, file)


def _is(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, name, re.IGNORECASE))
