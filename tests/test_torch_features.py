"""Layers and models work wherever a torch module works."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import stegfast
from stegfast import ConvBlock, ConvStack, FilterBank, JointResiduals, SRMResiduals, filters, models

from .common import BLOCK, photographs, relative, settled
from .test_models import without_dropout

LAYERS = {
    "joint": JointResiduals,
    "trainable": lambda: SRMResiduals("tanh", trainable=True, memory_format=torch.channels_last),
    "bank": lambda: FilterBank(filters.srm(), torch.ones(30), padding="reflect", trainable=True),
    "block": lambda: ConvBlock(1, 6, 5, pool=True),
}
MAIN = [*LAYERS, "wang", "croix"]
BASELINES = ["ye", "xu", "yedroudj", "zhu", "gbras"]
ALL = [*LAYERS, *models.NAMES]


def build(name):
    """The module in eval mode, and images for it."""
    module = LAYERS[name]() if name in LAYERS else without_dropout(models.create(name))
    images = photographs(2, 256, 256) if name == "ye" else photographs(3, 40, 35)
    return settled(module, images.float()), images.float()


def gradient(module, run, images):
    """Of the parameters, or of the images if there are none."""
    images = images.clone()
    inputs = [p for p in module.parameters() if p.requires_grad] or [images.requires_grad_()]
    return torch.cat([g.flatten() for g in torch.autograd.grad(run(images).square().sum(), inputs)])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "stegfast":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


def test_opcheck_on_every_op_as_the_layers_call_it(backend):
    if backend.name not in ("triton", "baseline"):
        pytest.skip("the registration is the same for every instruction set")
    stacks = [
        ConvStack(
            SRMResiduals(padding="reflect", trainable=True),
            ConvBlock(30, 4, pool=True, activation_first=True),
        ),
        ConvStack(SRMResiduals(), ConvBlock(30, 4, separable=True)),
    ]
    x = photographs(2, 6, 5).float().to(backend.device)
    with Recorder() as recorder:
        for stack in stacks[: 1 if backend.interpreted else 2]:
            stack.to(backend.device)(x).sum().backward()
        with torch.no_grad():
            stack.eval()(x)
    names = {op.name().removeprefix("stegfast::") for op, _ in recorder.calls}
    blocks = (
        {"moments", "epilogue", "epilogue_backward"}
        if backend.name == "triton"
        else {"sweep", "sweep_backward"}
    )
    assert names == {"residuals", "residuals_backward", *blocks}
    for op, arguments in recorder.calls:
        differentiable = op.name().endswith(("residuals", "sweep", "epilogue"))
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, on=differentiable: t.detach().requires_grad_(on and t.requires_grad),
            arguments,
        )
        torch.library.opcheck(op, leaves)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN, *BASELINES])
def test_one_dynamic_graph_trains(name):
    module, images = build(name)
    compiled = torch.compile(module.train(), backend="aot_eager", fullgraph=True, dynamic=name != "ye")
    for x in [images] if name == "ye" else [photographs(3, 67, 70).float(), photographs(4, 83, 75).float()]:
        assert relative(gradient(module, compiled, x), gradient(module, module, x)) < BLOCK


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bank", "wang", "croix"])
def test_inductor(name):
    module, images = build(name)
    compiled = torch.compile(twin := copy.deepcopy(module), fullgraph=True)
    with torch.no_grad():
        assert relative(compiled(images), module(images)) < BLOCK
    assert (
        relative(gradient(twin.train(), compiled, images), gradient(module.train(), module, images)) < BLOCK
    )
    assert all(relative(*pair) < BLOCK for pair in zip(twin.buffers(), module.buffers(), strict=True))


def test_compiled_code_follows_the_back_end():
    compiled, x = torch.compile(SRMResiduals(), backend="eager", fullgraph=True), photographs(1, 8, 8)
    for name, fused in (("auto", True), ("reference", False), ("cpu", True)):
        with stegfast.backend(name), torch.profiler.profile() as profile:
            compiled(x)
        assert any(event.name == "stegfast::residuals" for event in profile.events()) == fused


@pytest.mark.parametrize("name", ALL)
def test_export(name):
    module, images = build(name)
    torch.export.save(torch.export.export(module, (images,)), file := io.BytesIO())
    assert relative(torch.export.load(file).module()(images.flip(0)), module(images.flip(0))) < BLOCK


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN, *BASELINES])
def test_onnx(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    module, images = build(name)
    program = torch.onnx.export(module, (images,), dynamo=True, verbose=False, input_names=["x"])
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (found,) = session.run(None, {"x": images.flip(0).numpy()})
    assert relative(torch.from_numpy(found), module(images.flip(0))) < BLOCK


@pytest.mark.parametrize("name", ALL)
def test_copies_modes_and_layouts(name):
    module, images = build(name)
    expected = module(images)
    assert torch.equal(pickle.loads(pickle.dumps(module))(images), expected)
    assert relative(copy.deepcopy(module).to(memory_format=torch.channels_last)(images), expected) < BLOCK
    with torch.inference_mode():
        assert relative(module(images.clone()), expected) < BLOCK
    with torch.autocast("cpu"):
        assert module(images).dtype == torch.bfloat16
        assert gradient(module, module, images).isfinite().all()
    assert copy.deepcopy(module).bfloat16()(images.bfloat16()).dtype == torch.bfloat16
    with torch.device("meta"):
        empty = LAYERS[name]() if name in LAYERS else models.create(name)
    assert empty.to("meta")(images.to("meta")).shape == expected.shape


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(name, reentrant):
    module, images = build(name)
    grads = []
    for run in (module.train(), lambda x: checkpoint(module, x, use_reentrant=reentrant)):
        run(x := images.clone().requires_grad_()).square().sum().backward()
        grads.append(x.grad)
    assert relative(*grads) < BLOCK


@pytest.mark.parametrize("name", MAIN)
def test_threads(name):
    module, images = build(name)
    run = torch.no_grad()(module)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(out, run(images)) for out in pool.map(run, [images] * 12))


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_data_loader_workers():
    images, layer = photographs(4, 64, 64), JointResiduals()
    expected = layer(images)  # so that the thread pool is running before the fork
    loader = torch.utils.data.DataLoader(images, None, num_workers=2, collate_fn=layer, timeout=60)
    assert torch.equal(torch.stack(list(loader)), expected)


@pytest.mark.parametrize("name", ["trainable", "block", "wang"])
def test_higher_derivatives_are_right_or_an_error(name):
    module, images = build(name)

    def transforms():
        loss = lambda x: module(x).square().sum()  # noqa: E731
        with torch.autograd.forward_ad.dual_level():
            dual = module(torch.autograd.forward_ad.make_dual(images, images.sin()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return (
            tangent,
            torch.func.grad(loss)(images),
            torch.func.jvp(module, (images,), (images.sin(),))[1],
            torch.vmap(module)(images),
        )

    found = transforms()
    with stegfast.backend("reference"):
        assert all(relative(*pair) < BLOCK for pair in zip(found, transforms(), strict=True))
    (first,) = torch.autograd.grad(module(images.requires_grad_()).sum(), images, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        first.square().sum().backward()
