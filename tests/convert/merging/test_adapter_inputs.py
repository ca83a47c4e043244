"""An adapter is an input like the source, and composes with the other options."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import weightcast
from released import scenes
from support import GOLDEN, contents, described, flip_bit, listing, normal
from support import torch_files as pt
from support.adapters import embedding_lora, lora, save_adapter, save_model, with_prefix
from support.mock_hub import MockHub
from support.remedies import refusal, succeed
from weightcast.formats import native

W = normal(5, 18)
(Q_KEYS, Q_DELTA), (K_KEYS, K_DELTA) = lora("q", 5, 18), lora("k", 5, 18, seed=1)
MERGED = {"q.weight": W + Q_DELTA, "k.weight": W + K_DELTA}


@pytest.fixture
def base(tmp_path):
    return save_model(tmp_path / "base", {"q.weight": W, "k.weight": W})


@pytest.fixture
def adapter(tmp_path):
    return save_adapter(tmp_path / "lora", Q_KEYS | K_KEYS)


@pytest.mark.parametrize("file", ["", "adapter_model.safetensors", "adapter_config.json"])
def test_it_is_named_by_its_folder_or_either_file(tmp_path, base, adapter, file):
    succeed("convert", base, tmp_path / "out", "--adapter", adapter / file)
    assert contents(tmp_path / "out") == described(MERGED)


def test_as_the_source_it_is_converted_alone(tmp_path, adapter):
    weightcast.convert(adapter, tmp_path / "out")
    assert contents(tmp_path / "out") == described(with_prefix(Q_KEYS | K_KEYS))


def test_several_are_applied_in_order_and_rounded_once(tmp_path, base, adapter):
    second = save_adapter(tmp_path / "second", lora("q", 5, 18, seed=1)[0])
    succeed("convert", base, tmp_path / "out", "--adapter", adapter, "--adapter", second, "--dtype", "bf16")
    expected = MERGED | {"q.weight": W + Q_DELTA + K_DELTA}
    assert contents(tmp_path / "out") == described(
        {name: each.astype(ml_dtypes.bfloat16) for name, each in expected.items()}
    )


def test_a_later_adapter_that_undoes_an_earlier_one_is_warned_of(tmp_path, base, adapter):
    second = save_adapter(tmp_path / "second", {"q.weight": -W}, modules_to_save=["q"])
    report = weightcast.convert(base, tmp_path / "out", adapter=[adapter, second])
    assert contents(tmp_path / "out") == described(MERGED | {"q.weight": -W})
    assert "holds 'q.weight' whole, which undoes" in report.warnings[0]


def test_the_mean_is_taken_before_it(tmp_path, base, adapter):
    other = save_model(tmp_path / "other", {"q.weight": -W, "k.weight": W})
    weightcast.convert(base, tmp_path / "out", adapter=adapter, average=other)
    assert contents(tmp_path / "out") == described(MERGED | {"q.weight": Q_DELTA})


def test_key_include_keep_and_rename_see_the_names_of_the_source(tmp_path, adapter):
    half = W.astype(np.float16)
    source = pt.save(
        tmp_path / "in.pt", {"ema": pt.tensors({"q.weight": half, "k.weight": half}), "model": pt.tensors({"x": W})}
    )
    options = {"key": "ema", "include": "q.*", "dtype": "bf16", "keep": "q.weight", "rename": {"^q": "query"}}
    report = weightcast.convert(source, tmp_path / "out.zt", adapter=adapter, **options)
    assert contents(tmp_path / "out.zt") == described({"query.weight": (half + Q_DELTA).astype(np.float16)})
    assert report.tensors[0].source_name == "q.weight"


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_patterns_apply_to_a_head_that_the_merge_adds(tmp_path, option):
    base = save_model(tmp_path / "tied", {"embed_tokens.weight": W}, tie_word_embeddings=True)
    keys, delta = embedding_lora("embed_tokens", 5, 18)
    report = weightcast.convert(
        base, tmp_path / "out", adapter=save_adapter(tmp_path / "a", keys), **{option: "lm_head.*"}
    )
    expected = {"lm_head.weight": W} if option == "include" else {"embed_tokens.weight": W + delta}
    assert contents(tmp_path / "out") == described(expected)
    assert [count.matches for count in report.patterns] == [1]


@pytest.mark.parametrize("folder", ["", "lora"])
def test_one_inside_the_source_is_not_copied_to_be_applied_again(tmp_path, base, folder):
    weightcast.convert(base, tmp_path / "out", adapter=save_adapter(base / folder, Q_KEYS | K_KEYS))
    assert listing(tmp_path / "out") == ["config.json", "model.safetensors"]
    assert contents(tmp_path / "out") == described(MERGED)


def test_the_destination_may_lie_in_its_folder_but_not_replace_it(base, adapter):
    weightcast.convert(base, adapter / "merged", adapter=adapter)
    assert contents(adapter / "merged") == described(MERGED)
    with pytest.raises(weightcast.UnsupportedError, match="the destination is"):
        weightcast.convert(base, adapter, adapter=adapter, overwrite=True)


def test_it_finds_its_component_of_a_pipeline(tmp_path, adapter):
    save_model(tmp_path / "pipeline/text", {"q.weight": W})
    save_model(tmp_path / "pipeline/unet", {"q.weight": W, "k.weight": W})
    weightcast.convert(tmp_path / "pipeline", tmp_path / "out", adapter=adapter)
    assert contents(tmp_path / "out") == described(
        {"text/q.weight": W} | {f"unet/{name}": MERGED[name] for name in MERGED}
    )
    ambiguous = save_adapter(tmp_path / "ambiguous", Q_KEYS)
    assert "several components" in refusal("convert", tmp_path / "pipeline", tmp_path / "x", "--adapter", ambiguous)


def test_it_is_checksummed(tmp_path, base, adapter):
    (adapter / "adapter_model.safetensors").unlink()
    file = pt.save(adapter / "adapter_model.bin", pt.tensors(with_prefix(Q_KEYS)))
    report = weightcast.convert(base, tmp_path / "out", adapter=adapter)
    assert report.checked_bytes == sum(array.nbytes for array in Q_KEYS.values())
    flip_bit(file, file.read_bytes().index(Q_KEYS["q.lora_A.weight"].tobytes()))
    with pytest.raises(weightcast.DamagedError, match=r"adapter_model\.bin.*CRC-32"):
        weightcast.convert(base, tmp_path / "again", adapter=adapter)


def test_it_and_an_averaged_input_may_be_remote(tmp_path, base, adapter, monkeypatch):
    with MockHub() as hub:
        hub.point_client_here(monkeypatch, tmp_path / "hf")
        for file in (*adapter.iterdir(), *base.iterdir()):
            hub.put(f"{file.parent.name}/{file.name}", file.read_bytes())
        weightcast.convert(base, tmp_path / "out", adapter="hf://owner/model/lora", average="hf://owner/model/base")
    assert contents(tmp_path / "out") == described(MERGED)


def test_a_batch_redoes_its_job_when_the_weights_or_the_config_change(tmp_path, base, adapter):
    jobs = tmp_path / "jobs.toml"
    jobs.write_text('[[job]]\nsource = "base"\ndestination = "out"\nadapter = "lora"\n')

    def statuses():
        with ThreadPoolExecutor(1) as executor:
            return [weightcast.batch(jobs, executor).jobs[0].status for _ in range(2)]

    assert statuses() == ["converted", "skipped"]
    (adapter / "training.log").write_text("This is no input.")
    assert statuses() == ["skipped", "skipped"]
    shutil.copy(save_adapter(tmp_path / "new", Q_KEYS, lora_alpha=6) / "adapter_model.safetensors", adapter)
    assert statuses() == ["converted", "skipped"]
    shutil.copy(tmp_path / "new/adapter_config.json", adapter)
    assert statuses() == ["converted", "skipped"]
    assert contents(tmp_path / "out") == described({"q.weight": W + 2 * Q_DELTA, "k.weight": W})


def test_a_batch_follows_the_tokenizer_of_an_adapter_as_it_comes_and_goes(tmp_path):
    base = save_model(tmp_path / "base", {"wte.weight": W[:4]}, vocab_size=4)
    adapter = save_adapter(tmp_path / "lora", {"wte.weight": W})

    def files_after_batch():
        with ThreadPoolExecutor(1) as executor:
            job = {"source": base, "destination": tmp_path / "out", "adapter": adapter}
            assert weightcast.batch([job], executor, state=tmp_path / "state").converted == 1
        return listing(tmp_path / "out")

    without = files_after_batch()
    (adapter / "tokenizer_config.json").write_text("{}")
    assert files_after_batch() == [*without, "tokenizer_config.json"]
    (adapter / "tokenizer_config.json").unlink()
    (tmp_path / "out/tokenizer_config.json").unlink()
    assert files_after_batch() == without


def test_exclude_files_covers_its_tokenizer(tmp_path):
    base, adapter = (
        save_model(tmp_path / "base", {"wte.weight": W[:4]}),
        save_adapter(tmp_path / "a", {"wte.weight": W}),
    )
    for folder in (base, adapter):
        (folder / "tokenizer.json").write_text("{}")
    weightcast.convert(base, tmp_path / "out", adapter=adapter, exclude_files="tokenizer*")
    assert listing(tmp_path / "out") == ["config.json", "model.safetensors"]


def frozen_jobs(folder):
    save_model(folder / "base", {"q.weight": np.ones((2, 3), "f4")})
    save_model(folder / "other", {"q.weight": np.zeros((2, 3), "f4")})
    save_adapter(folder / "lora", {"q.lora_A.weight": np.ones((2, 3), "f4"), "q.lora_B.weight": np.ones((2, 2), "f4")})
    (folder / "jobs.toml").write_text(
        '[[job]]\nsource = "base"\ndestination = "merged"\nadapter = "lora"\n\n'
        '[[job]]\nsource = "base"\ndestination = "mean.safetensors"\naverage = ["other"]\n'
    )
    return folder / "jobs.toml"


def test_a_batch_resumes_from_the_frozen_state_file_with_other_inputs(tmp_path):
    jobs = frozen_jobs(tmp_path)
    assert scenes.run_batch(jobs, tmp_path / "unused-state") == ["converted"] * 2
    state = shutil.copy(GOLDEN / "frozen/batch-state-1-other-inputs.jsonl", tmp_path / "state")
    assert scenes.run_batch(jobs, state) == ["skipped"] * 2
    with open(tmp_path / "lora/adapter_config.json", "a") as config:
        config.write("\n")
    assert scenes.run_batch(jobs, state) == ["converted", "skipped"]


def job_with_a_warning(folder):
    jobs = frozen_jobs(folder)
    jobs.write_text('[[job]]\nsource = "lora"\ndestination = "mean.safetensors"\naverage = ["lora"]\n')
    return jobs


def test_a_batch_resumes_from_the_frozen_state_file_with_warning_codes(tmp_path):
    jobs = job_with_a_warning(tmp_path)
    assert scenes.run_batch(jobs, tmp_path / "unused-state") == ["converted"]
    state = shutil.copy(GOLDEN / "frozen/batch-state-1-warning-codes.jsonl", tmp_path / "state")
    with scenes.fixed_file_times():
        (job,) = weightcast.batch(jobs, state=state).jobs
    assert (job.status, [remark.code for remark in job.remarks]) == ("skipped", ["averaged-factors"])


def modules_loaded_by(*paths, **options):
    code = f"import sys, weightcast; weightcast.convert(*{list(map(str, paths))}, **{options}); print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_an_ordinary_conversion_loads_none_of_the_merging_code(tmp_path, base):
    loaded = modules_loaded_by(base, tmp_path / "out")
    assert [name for name in loaded if name.endswith(("adapters", "average", "low_rank"))] == []


@pytest.mark.skipif(not native.enabled(), reason="numpy does the arithmetic where there are no C kernels")
def test_merging_into_linear_layers_does_not_load_numpy(tmp_path, base):
    adapter = save_adapter(tmp_path / "dora", Q_KEYS | {"q.lora_magnitude_vector": W[:, 0].copy()}, use_dora=True)
    assert "numpy" not in modules_loaded_by(
        base, tmp_path / "out", adapter=str(adapter), average=str(base), dtype="bf16"
    )
