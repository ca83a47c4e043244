"""What torch saves during training is warned of, and the advice gives a state dict that the plain model loads."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict

from support.remedies import flags_in, succeed, warning


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def trained(kind=torch.optim.AdamW, **settings):
    model = network()
    optimizer = kind(model.parameters(), **settings)
    loss = model(torch.randn(5, 3)).square().sum()
    loss.backward()
    optimizer.step()
    return model, optimizer, loss.detach()


def assert_the_advice_gives(model, source):
    output = source.with_name("out.safetensors")
    message = warning("convert", source, output, "--dry-run")
    named = [flag for flag in ("--key", "--exclude", "--strip-prefix", "--rename") if flag in message]
    succeed("convert", source, output, *(word for flag in named for word in flags_in(message, flag)))
    torch.testing.assert_close(load_file(output), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adafactor", "ASGD", "Rprop"])
def test_each_optimizers_state_is_known_under_any_key(tmp_path, name):
    model, optimizer, _ = trained(getattr(torch.optim, name), **{"momentum": 0.9} if name == "SGD" else {})
    torch.save({**model.state_dict(), "solver": optimizer.state_dict()}, tmp_path / "in.pt")
    assert_the_advice_gives(model, tmp_path / "in.pt")


def test_the_checkpoint_of_torchs_tutorial(tmp_path):
    model, optimizer, loss = trained()
    saved = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict(), "loss": loss}
    torch.save(saved, tmp_path / "in.pt")
    assert_the_advice_gives(model, tmp_path / "in.pt")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_application_state_in_a_distributed_checkpoint(tmp_path):
    model, optimizer, _ = trained()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.save({"app": state}, checkpoint_id=tmp_path / "in", no_dist=True)
    assert_the_advice_gives(model, tmp_path / "in")


def test_a_compiled_model_inside_data_parallel(tmp_path):
    model = network()
    torch.save(nn.DataParallel(torch.compile(model, backend="eager")).state_dict(), tmp_path / "in.pt")
    assert_the_advice_gives(model, tmp_path / "in.pt")


def test_the_parameters_of_a_checkpointed_layer(tmp_path):
    model = network()
    torch.save(dict(nn.Sequential(checkpoint_wrapper(model[0])).named_parameters()), tmp_path / "in.pt")
    assert_the_advice_gives(nn.Sequential(model[0]), tmp_path / "in.pt")


def test_an_averaged_model(tmp_path):
    model = network()
    torch.save(torch.optim.swa_utils.AveragedModel(model).state_dict(), tmp_path / "in.pt")
    assert_the_advice_gives(model, tmp_path / "in.pt")
