"""What is timed. In a command, `<name` is an input, and `>name` an output that is deleted before each run."""

from typing import NamedTuple


class Target(NamedTuple):
    """`ours` must be at least `speedup` times as fast as `peer`."""

    peer: str
    speedup: float
    ours: str = "weightcast"


class Case(NamedTuple):
    title: str
    commands: dict[str, str]
    targets: tuple[Target, ...] = ()
    most_mib: int | None = None
    cold: bool = False
    # The commands print their own time, from after their imports.
    self_timed: bool = False
    runs: int = 5


def ours(source: str, options: str, output: str = "out.safetensors") -> str:
    return f"weightcast convert <{source} >{output} --no-fsync {options}"


def cast(title: str, source: str, dtype: str, speedup: float, most_mib: int, *, beside_cp: bool = False) -> Case:
    commands = {
        "weightcast": ours(source, f"--dtype {dtype}"),
        "torch": f"peer torch_convert <{source} >out.safetensors {dtype}",
    }
    targets = [Target("torch", speedup)]
    if beside_cp:
        commands["cp"] = f"cp <{source} >copy"
        targets.append(Target("cp", 1 / 1.1))
    return Case(title, commands, tuple(targets), most_mib)


def planes(threads: int) -> Case:
    commands = {
        "weightcast packs": f"peer weightcast_in_process <distilgpt2.safetensors >packed.zt {threads} planes",
        "weightcast unpacks": f"peer weightcast_in_process packed.zt >out.safetensors {threads}",
        "ZipNN packs": f"peer zipnn compress <distilgpt2.safetensors >packed.znn {threads}",
        "ZipNN unpacks": f"peer zipnn decompress packed.znn >out.safetensors {threads}",
    }
    targets = tuple(Target(f"ZipNN {way}", 1, f"weightcast {way}") for way in ("packs", "unpacks"))
    return Case(
        f"planes on distilgpt2 as BF16, {threads} thread{'s' * (threads > 1)}", commands, targets, self_timed=True
    )


def difference(title: str, other: str, rtol: float) -> Case:
    commands = {
        "weightcast": f"weightcast diff <f32.pt <{other} --rtol {rtol}",
        "torch": f"peer torch_allclose <f32.pt <{other} {rtol}",
    }
    return Case(title, commands, (Target("torch", 1),), 160)


HEADLINE = cast("1.5 GB, F32 to BF16", "f32.pt", "bfloat16", 5, 64, beside_cp=True)
MANY = cast("50,000 tensors of 10 KB", "50000.pt", "bfloat16", 2, 160)

CASES = {
    "bf16": HEADLINE,
    "f16": cast("1.5 GB, F32 to F16", "f32.pt", "float16", 5, 64, beside_cp=True),
    "bf16-f16": cast("1.5 GB, BF16 to F16", "bf16.pt", "float16", 5, 64),
    "f16-bf16": cast("1.5 GB, F16 to BF16", "f16.pt", "bfloat16", 5, 64),
    "zt": Case(
        "1.5 GB, .pt to .zt",
        {"weightcast": ours("f32.pt", "", "out.zt"), "ztensor": "peer ztensor_convert <f32.pt >out.zt"},
        (Target("ztensor", 1),),
        64,
    ),
    "fp8": cast("1.5 GB, BF16 to FP8", "bf16.pt", "float8_e4m3fn", 3, 96),
    "dequantize": Case(
        "0.8 GB, block FP8 to BF16",
        {
            "weightcast": ours("block-fp8.pt", "--dequantize --dtype bf16"),
            "torch": "peer torch_dequantise <block-fp8.pt >out.safetensors",
        },
        (Target("torch", 3),),
        96,
    ),
    "transposed": cast("1.5 GB, all transposed", "transposed.pt", "bfloat16", 4, 160),
    "one-transposed": cast("One transposed tensor of 1.6 GB", "one-transposed.pt", "bfloat16", 4, 160),
    "many": MANY._replace(commands=MANY.commands | {"weightcast, 5,000": ours("5000.pt", "--dtype bf16")}, runs=3),
    "threads": Case(
        "One tensor of 1.6 GB",
        {f"weightcast, --threads {n}": ours("one-tensor.pt", f"--dtype bf16 --threads {n}") for n in (1, 2)},
    ),
    "start": Case(
        "Start-up",
        {
            "weightcast inspect": "weightcast inspect <f32.pt",
            "weightcast --help": "weightcast --help",
            "import torch": "python -c 'import torch'",
        },
        (Target("import torch", 10, "weightcast inspect"), Target("import torch", 10, "weightcast --help")),
    ),
    "arrays": Case(
        "Open 1.5 GB as arrays and touch each page",
        {
            "weightcast .safetensors": "peer touch_with_weightcast <f32.safetensors unchecked",
            "safetensors": "peer touch_with_safetensors <f32.safetensors",
            "weightcast .zt": "peer touch_with_weightcast <f32.zt unchecked",
            "ztensor": "peer touch_with_ztensor <f32.zt",
            "weightcast .zt, checked": "peer touch_with_weightcast <f32.zt checked",
        },
        (Target("safetensors", 1, "weightcast .safetensors"), Target("ztensor", 1, "weightcast .zt")),
        self_timed=True,
    ),
    "diff": difference("diff of 1.5 GB, the same values", "f32.safetensors", 0),
    "diff-cast": difference("diff of 1.5 GB with its BF16 cast", "f32-as-bf16.safetensors", 0.004),
    "planes-1": planes(1),
    "planes-2": planes(2),
    "cold": HEADLINE._replace(title="1.5 GB, F32 to BF16, cold cache", targets=(), cold=True, runs=3),
    "fsync": Case(
        "1.5 GB, F32 to BF16, synced",
        {
            "weightcast": "weightcast convert <f32.pt >out.safetensors --dtype bf16",
            "torch": "peer torch_convert <f32.pt >out.safetensors bfloat16 synced",
            "cp": "sh -c 'cp $0 $1 && sync $1' <f32.pt >copy",
        },
        runs=3,
    ),
    "15gb": Case(
        "15 GB, F32 to BF16",
        {"weightcast": ours("15gb.pt", "--dtype bf16"), "cp": "cp <15gb.pt >copy"},
        (Target("cp", 1 / 1.3),),
        64,
        runs=2,
    ),
}
