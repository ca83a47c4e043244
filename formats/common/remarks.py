"""Notes and warnings. Each is a record with a stable code, so that no program has to search a message's text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from weightcast.formats.common.wording import without_signatures

# Users name these in --allow, so a released code keeps its meaning.
Code = Literal[
    "adapter-adds-tensors",
    "adapter-dora",
    "adapter-erased",
    "adapter-files-left-out",
    "adapter-files-taken",
    "adapter-keys-left-out",
    "adapter-lacks-tokenizer",
    "adapter-merged",
    "adapter-not-applied",
    "adapter-not-selected",
    "adapter-settings",
    "adapter-training-names",
    "adapter-undoes-earlier",
    "adapter-zero",
    "attributes-lost",
    "averaged",
    "averaged-factors",
    "averaged-integers-differ",
    "averaged-types-differ",
    "base-unwrapped",
    "bf16-guessed",
    "big-endian",
    "block-type-changed",
    "blocks-kept",
    "bytes-without-tokens",
    "chat-template-left-out",
    "checkpoint-copied",
    "compared-in-layout",
    "component-missing",
    "config-changed",
    "config-dtype-kept",
    "config-not-fitted",
    "config-not-written",
    "config-rebuilt",
    "config-unreadable",
    "configs-differ",
    "context-limited",
    "data-left-out",
    "data-shard",
    "dequantized",
    "download-not-kept",
    "dual-chunk-ignored",
    "dynamic-rope-ignored",
    "ema-found",
    "ema-taken",
    "empty-component",
    "end-tokens-lost",
    "experts-split",
    "f64-narrowed",
    "few-tokens",
    "files-copied",
    "files-from-unused",
    "files-left-out",
    "files-without-sums",
    "fitted",
    "flushed",
    "folded",
    "frozen-not-saved",
    "gguf-bare-tensors",
    "imatrix-lacks-tensors",
    "imatrix-unseen-experts",
    "imatrix-used",
    "incidental-tensors",
    "index-wrong",
    "joined",
    "kept-in-f32",
    "key-taken",
    "layers-renamed",
    "layout-changed",
    "layout-converted",
    "leading-dot",
    "left-dense",
    "left-to-caller",
    "local-path-kept",
    "local-paths-removed",
    "longrope-by-context",
    "merges-guessed",
    "metadata-disputed",
    "metadata-kept",
    "metadata-left-out",
    "metadata-lost",
    "mlx-layout",
    "needs-newer-build",
    "no-c-kernels",
    "no-config",
    "no-end-token",
    "not-a-generator",
    "not-folded",
    "not-for-every-reader",
    "not-for-vllm",
    "not-sharded",
    "nothing-to-dequantize",
    "old-sums-removed",
    "opaque-tensors",
    "overflowed",
    "own-code",
    "own-files-preferred",
    "paddle-layout",
    "partial-model",
    "plug-in",
    "pooling-assumed",
    "quantized",
    "rank-count-unknown",
    "rank-file-absent",
    "ranks-differ",
    "ranks-unchecked",
    "read-from-cache",
    "rope-approximated",
    "rope-factor-ignored",
    "scales-left-out",
    "scheme-guessed",
    "scheme-removed",
    "secret-copied",
    "several-labels",
    "shapes-differ",
    "shapes-restored",
    "side-files-differ",
    "side-files-not-compared",
    "special-token-replaced",
    "special-token-unknown",
    "split-into-parts",
    "splitting-approximated",
    "stale-hash",
    "stale-sums",
    "still-quantized",
    "storages-left-out",
    "subclasses-unwrapped",
    "sums-checked",
    "sums-ignored",
    "sums-not-checked",
    "sums-unusable",
    "tensors-left-out",
    "tensors-missing",
    "text-only",
    "tie-lost",
    "ties-copied",
    "ties-recorded",
    "ties-restored",
    "token-ids-disputed",
    "token-matching",
    "token-types-ignored",
    "tokenizer-copied",
    "tokenizer-files-disagree",
    "tokenizer-leading-space",
    "tokenizer-leading-tokens",
    "tokenizer-nfc",
    "tokens-left-out",
    "tokens-without-rows",
    "trailing-bytes",
    "training-wrapper",
    "tuned",
    "unknown-architecture",
    "unknown-fields",
    "unmatched-pattern",
    "unscaled-fp8",
    "untied",
    "values-left-out",
    "variant-absent",
    "variant-not-loaded",
    "vision-part",
    "vocabularies-differ",
    "vocabulary-resized",
    "weights-chosen",
    "weights-only",
    "window-ignored",
    "wrapper-removed",
    "zero-points-disputed",
    "zero-weights",
]
Level = Literal["note", "warning"]


@dataclass(frozen=True)
class Remark:
    """A note says what was done, where the user might not expect it. A warning is for a result that may surprise."""

    level: Level
    code: Code
    text: str
    # What the text is about, such as all the tensors of which it names a few.
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def about(self, subject: str) -> "Remark":
        """The same remark, saying which of several inputs it concerns."""
        return replace(
            self, text=f"{without_signatures(subject)}: {self.text}", fields={**self.fields, "input": subject}
        )


def note(code: Code, text: str, **fields: object) -> Remark:
    return Remark("note", code, without_signatures(text), fields)


def warning(code: Code, text: str, **fields: object) -> Remark:
    return Remark("warning", code, without_signatures(text), fields)


def texts(remarks: Iterable[Remark], level: Level) -> tuple[str, ...]:
    return tuple(remark.text for remark in remarks if remark.level == level)
