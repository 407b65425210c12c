"""What only a real GPU can show. The parity suite runs there too, through the `backend` fixture."""

import copy

import pytest
import torch

import stegfast
from stegfast import JointResiduals, SRMResiduals, models
from stegfast.data.pairs import Pairs
from stegfast.data.sources import Source
from stegfast.training import recipes
from stegfast.training.loop import Trainer
from stegfast.training.team import Team

from .common import assert_within, photographs, pixels, relative, settled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("trainable", [False, True])
def test_outputs_past_2_to_the_31_elements(layout, trainable):
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB")
    layer = JointResiduals(trainable=trainable, out_dtype=torch.bfloat16, memory_format=layout).cuda()
    x = pixels(80, 1, 512, 512).cuda().float().requires_grad_()
    out, last = layer(x), x[-1:].detach().requires_grad_()
    assert out.numel() > 2**31 and torch.equal(out[-1:], alone := layer(last))
    assert torch.equal(torch.autograd.grad(out, x, out)[0][-1:], torch.autograd.grad(alone, last, alone)[0])


def test_more_than_65535_images():
    x, layer = pixels(70_000, 1, 4, 4), SRMResiduals()
    assert_within(layer(x.cuda()), layer(x.double()))


def test_a_side_stream():
    x, layer, stream = pixels(8, 1, 256, 256).cuda(), JointResiduals(), torch.cuda.Stream()
    expected, late = layer(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on another stream would now read zeros
        found = layer(late.copy_(x))
    stream.synchronize()
    assert torch.equal(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = pixels(2, 1, 40, 40)
    assert_within(JointResiduals()(x.to("cuda:1")), JointResiduals()(x.double()))


@pytest.mark.parametrize("name", ["wang", "croix"])
@torch.no_grad()
def test_graph_capture(name):
    images = photographs(4, 64, 64).cuda()
    model, graph = settled(models.create(name).cuda(), images), torch.cuda.CUDAGraph()
    expected, x = model(images), torch.zeros_like(images)
    with torch.cuda.graph(graph):
        found = model(x)
    x.copy_(images)
    graph.replay()
    assert relative(found, expected.cpu()) < 1e-5


@pytest.mark.parametrize("name", ["wang", "croix"])
@torch.no_grad()
def test_autocast_is_as_accurate_as_plain_torch(name):
    images = photographs(8, 64, 64).cuda()
    model = settled(models.create(name).cuda(), images)
    exact = copy.deepcopy(model).double()(images).cpu()
    with torch.autocast("cuda", torch.bfloat16):
        found = model(images)
        with stegfast.backend("reference"):
            assert relative(found, exact) < 2 * relative(model(images), exact)


@pytest.mark.parametrize("name", ["wang", "croix"])
def test_a_training_step_does_not_wait(name, covers):
    source = Source(covers, None, "wow", 0.4)
    pairs = Pairs([(source, cover) for cover in source.paths], covers.parent)
    trainer = Trainer(models.create(name), recipes.FAST, pairs, None, Team(torch.device("cuda")), seed=0)
    trainer.step(trainer.draw())  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(40):
            trainer.step(trainer.draw())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(trainer.state.losses).isfinite().all()
