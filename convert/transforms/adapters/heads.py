"""Keeps the config true to a classification head that an adapter brings."""

import re

from weightcast.models.config import Config
from weightcast.transforms.adapters.weights import Weights

# For each of peft's tasks that replace the head, the end of the name of transformers' class.
HEAD_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_LAST_LAYERS = ("score", "classifier", "classifier.out_proj", "classification_head.out_proj")
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
# What transformers assumes where a config lists no labels.
_DEFAULT_LABELS = 2


def with_head(config: Config, task_type: str, weights: Weights) -> Config:
    edited = dict(config)
    classes = config.get("architectures")
    if task_type in HEAD_TASKS and isinstance(classes, list):
        edited["architectures"] = [_CLASS_ENDING.sub(HEAD_TASKS[task_type], str(name)) for name in classes]
    for layer in _LAST_LAYERS:
        name, labels = f"{layer}.weight", config.get("id2label")
        if name in weights.changed and len(shape := weights.tensors[name].shape) == 2:
            count = len(labels) if isinstance(labels, dict) else config.get("num_labels", _DEFAULT_LABELS)
            if count != shape[0] and weights.tensors[name].size:
                edited["id2label"] = {str(number): f"LABEL_{number}" for number in range(shape[0])}
                edited["label2id"] = {f"LABEL_{number}": number for number in range(shape[0])}
                edited |= {key: shape[0] for key in ("num_labels", "_num_labels") if key in config}
    return edited
