"""What is timed. A case maps each contender's name to a function that builds its timed call."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import resources
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F

import stegfast
from stegfast import filters
from stegfast.data.folders import embed_folder, prepare
from stegfast.data.images import as_image, as_pixels, read_gray, read_picture, write_gray
from stegfast.data.mixture import through_jpeg
from stegfast.data.pairs import Pairs
from stegfast.data.sources import Source
from stegfast.detection import detect
from stegfast.embedding.distortion import COSTS
from stegfast.progress import in_threads
from stegfast.training import recipes
from stegfast.training.loop import Trainer
from stegfast.training.team import Team

from . import networks, peers

OURS, FLOOR = "stegfast", "fill"
GRAPHS = "reduce-overhead"  # the mode in which torch.compile replays CUDA graphs

LAYERS = {
    "104 channels": stegfast.JointResiduals,
    "30 channels, tanh": partial(stegfast.SRMResiduals, "tanh"),
    "30 trainable": lambda **kw: stegfast.FilterBank(filters.srm(), trainable=True, **kw),
    "94 trainable": partial(stegfast.JointResiduals, minmax=False, trainable=True),
    "3 RGB filters": lambda **kw: stegfast.FilterBank(filters.srm()[[20, 25, 10]].repeat(1, 3, 1, 1), **kw),
}
COMMANDS = {
    "prepare": partial(prepare, size=None),
    "embed": partial(embed_folder, algorithm="s-uniward", payload=0.4),
}


@dataclass
class Case:
    name: str
    contenders: dict[str, Callable[[], Callable[[], object]]]


def photographs(count, height, width, planes=1, device="cpu"):
    """Real pixels, since branches and denormals can make noise run at another speed."""
    photo = read_gray(resources.files("stegfast") / "photographs" / "camera.png")
    tiled = photo.repeat(height // 512 + 2, width // 512 + 2)
    crops = [tiled[7 * i % 512 :, 11 * i % 512 :][:height, :width] for i in range(count * planes)]
    return torch.stack(crops).view(count, planes, height, width).to(device)


def _label(shape):
    return "x".join(map(str, shape))


def layer_case(name, shape, backward, device="cpu", dtype=torch.float32, graphs=False):
    """Backward means to the filters if they train, else to the image. Peers compute in float32 too."""
    layer = LAYERS[name](out_dtype=dtype).to(device)
    trainable = any(p.requires_grad for p in layer.parameters())

    def timed(make):
        module = make()
        x = photographs(*shape, getattr(layer, "in_channels", 1), device).float()
        if not backward:
            return torch.no_grad()(lambda: module(x))
        inputs = list(module.parameters()) if trainable else [x.requires_grad_()]
        grad = torch.randn_like(module(x))  # in the contender's own layout
        return lambda: torch.autograd.grad(module(x), inputs, grad)

    def plain():
        module = peers.PlainFrontEnd(layer).to(device)
        return module if dtype == torch.float32 else torch.nn.Sequential(module, _Cast(dtype))

    def fill():
        out = torch.empty(shape[0], layer.out_channels, *shape[1:], device=device, dtype=dtype)
        return lambda: out.fill_(1)

    makers = {
        OURS: lambda: layer,
        "eager": plain,
        "eager, channels last": lambda: peers.channels_last(plain()),
        "compile": lambda: peers.compiled(plain()),
    }
    if graphs:
        makers[GRAPHS] = lambda: peers.compiled(plain(), mode=GRAPHS)
    contenders = {who: partial(timed, make) for who, make in makers.items()}
    kind = "forward + backward" if backward else "forward"
    return Case(f"{name}, {kind}, {_label(shape)}{_suffix(dtype)}", contenders | {FLOOR: fill})


class _Cast(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype)


def _suffix(dtype):
    return "" if dtype == torch.float32 else ", bfloat16"


def model_call(module, parameters, x, training, dtype=torch.float32):
    """Inference, or a training step: forward, cross-entropy, backward and AdamW."""
    autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
    if not training:
        return torch.no_grad()(autocast(lambda: module(x)))
    optimizer = torch.optim.AdamW([p for p in parameters if p.requires_grad], 1e-4, fused=True)
    labels = torch.arange(len(x), device=x.device) % 2

    def step():
        with autocast:
            loss = F.cross_entropy(module(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def accelerate_case(name, shape, training):
    """A plain-torch network under `accelerate`, against eager and compiled torch in both layouts."""
    model = networks.create(name, min(shape[1:])).train(training)

    def timed(layout, wrap):
        twin = layout(model)
        return model_call(wrap(twin), twin.parameters(), photographs(*shape).float(), training)

    def eager(module):
        return module

    compiled = partial(peers.compiled, frozen=not training)
    contenders = {OURS: partial(timed, copy.deepcopy, stegfast.accelerate)}
    for who, wrap in (("eager", eager), ("compile", compiled)):
        contenders[who] = partial(timed, copy.deepcopy, wrap)
        contenders[f"{who}, channels last"] = partial(timed, peers.channels_last, wrap)
    if not training:
        contenders["OpenVINO"] = lambda: peers.openvino(model, photographs(*shape).float(), "f32")
    return Case(f"{name}, {'training' if training else 'inference'}, {_label(shape)}", contenders)


def network_case(name, shape, training, device="cpu", dtype=torch.float32, runtimes=True, graphs=False):
    model = stegfast.models.create(name).to(device).train(training)
    images = partial(photographs, *shape, device=device)

    def timed(make, dtype=dtype):
        module, parameters = make()
        return model_call(
            module, parameters, images() if module is model else images().float(), training, dtype
        )

    def peer(wrap=lambda module: module):
        plain = peers.channels_last(peers.plain_network(model))
        return wrap(plain), plain.parameters()

    compiled = partial(peer, partial(peers.compiled, frozen=not training))
    makers = {OURS: lambda: (model, model.parameters()), "eager": peer, "compile": compiled}
    if graphs:
        makers[GRAPHS] = partial(peer, partial(peers.compiled, frozen=not training, mode=GRAPHS))
    contenders = {who: partial(timed, make) for who, make in makers.items()}
    # Without bfloat16 instructions, those peers fall back to emulation or to float32.
    bfloat16 = device == "cpu" and runtimes and torch.cpu._is_avx512_bf16_supported()
    if bfloat16:
        contenders[f"{OURS}, bfloat16"] = partial(timed, makers[OURS], torch.bfloat16)
        contenders["compile, bfloat16"] = partial(timed, compiled, torch.bfloat16)
    if device == "cpu" and runtimes and not training:
        exported = {"ONNX Runtime": peers.onnx_runtime, "OpenVINO": partial(peers.openvino, precision="f32")}
        if bfloat16:
            exported["OpenVINO, bfloat16"] = partial(peers.openvino, precision="bf16")
        for who, build in exported.items():
            contenders[who] = lambda build=build: build(peers.plain_network(model), images().float())
    return Case(
        f"{name}, {'training' if training else 'inference'}, {_label(shape)}{_suffix(dtype)}", contenders
    )


def embedding_case(algorithm, shape):
    def ours():
        covers = photographs(*shape)
        return lambda: stegfast.embed(covers, algorithm, 0.4, seed=1)

    def peer():
        covers = photographs(*shape)[:, 0].numpy()
        return lambda: [peers.conseal_stego(cover, algorithm, 0.4) for cover in covers]

    return Case(f"{algorithm}, {_label(shape)}", {OURS: ours, "conseal": peer})


def loop_case(name, progress):
    """A turn of the training loop, data included, against its step on a batch that is already there."""

    def build(with_data):
        with tempfile.TemporaryDirectory() as folder:
            for i, cover in enumerate(photographs(32, 256, 256)):
                write_gray(cover[0], Path(folder) / f"{i}.png")
            source = Source(folder, None, "s-uniward", 0.4)
            pairs = Pairs([(source, cover) for cover in source.paths], Path(folder))
        alone = Team(torch.device("cpu"))
        trainer = Trainer(stegfast.models.create(name), recipes.FAST, pairs, None, alone, seed=0)
        trainer.state.progress = progress
        batch = trainer.draw()
        return lambda: trainer.step(trainer.draw() if with_data else batch)

    _, side, count = recipes.FAST.stage(progress)
    return Case(
        f"{name}, {2 * count}x{side}x{side}", {OURS: partial(build, True), "bare step": partial(build, False)}
    )


def on_folder(shape, call, planes=1, quality=None):
    """Builds a timed call that gets a folder of PNG files, and their pixels. They may be once-JPEG."""

    def build():
        keeper, images = tempfile.TemporaryDirectory(), photographs(*shape, planes)
        for i, image in enumerate(images.squeeze(1)):
            pixels = as_pixels(through_jpeg(as_image(image), quality)) if quality else image
            write_gray(pixels, Path(keeper.name) / "in" / f"{i}.png")
        return lambda: call(Path(keeper.name) / "in", images)

    return build


def detection_case(shape, planes, quality):
    """`detect` on a folder, against only reading its files and running the network on them."""

    def scan(folder, images):
        for pixels in in_threads(lambda path: read_picture(path).pixels, list(folder.iterdir()), "", False):
            network = model.for_planes(planes)
            for part in pixels.view(-1, network.planes, *shape[1:]):
                network.scan(part)

    model = stegfast.load("default")
    calls = {OURS: lambda folder, images: list(detect(folder)), "network alone": scan}
    name = f"detect, {_label(shape)}, {'colour' if planes == 3 else 'gray'}{', once a JPEG' * bool(quality)}"
    return Case(name, {who: on_folder(shape, call, planes, quality) for who, call in calls.items()})


def command_case(name, shape):
    """A command against only reading its files and writing them again, on as many threads."""

    def ours(folder, images):
        COMMANDS[name](folder, folder.with_name("out"), overwrite=True)

    def recode(folder, images):
        def copy(path):
            write_gray(read_gray(path), folder.with_name("out") / path.name)

        list(in_threads(copy, list(folder.iterdir()), "copying", shown=False))

    return Case(
        f"{name}, {_label(shape)}", {OURS: on_folder(shape, ours), "coding alone": on_folder(shape, recode)}
    )


def front_end():
    shapes = [(16, 256, 256), (13, 251, 263), (1, 256, 256), (32, 64, 64), (1, 2048, 2048)]
    return [
        layer_case(name, shape, backward)
        for name, sizes in (("104 channels", shapes), ("30 channels, tanh", shapes[:2]))
        for shape in sizes
        for backward in (False, True)
    ]


def banks():
    cases = [layer_case(name, (16, 256, 256), True) for name in ("30 trainable", "94 trainable")]
    cases += [layer_case(name, (1, 32, 32), backward) for name in LAYERS for backward in (False, True)]
    return cases + [layer_case(name, (1, 2048, 2048), True) for name in ("30 trainable", "3 RGB filters")]


def inference():
    shapes = [(1, 256, 256), (16, 256, 256), (1, 417, 503), (1, 1024, 1024)]
    return [network_case(name, shape, False) for name in ("wang", "croix") for shape in shapes]


def training():
    shapes = [(16, 256, 256), (32, 64, 64), (2, 417, 503)]
    return [network_case(name, shape, True) for name in ("wang", "croix") for shape in shapes]


def accelerate():
    shapes = [(8, 256, 256), (32, 64, 64), (3, 301, 277)]
    return [accelerate_case(*case) for case in product(networks.NETWORKS, shapes, (False, True))]


def embedding():
    shapes = [(4, 256, 256), (1, 512, 512)]
    return [embedding_case(algorithm, shape) for algorithm in COSTS for shape in shapes]


def loop():
    return [loop_case(name, progress) for name in ("wang", "croix") for progress in (0.1, 0.7)]


def detection():
    shapes = (32, 256, 256), (8, 512, 512), (1, 2000, 3000)
    return [detection_case(*each) for each in product(shapes, (1, 3), (None, 85))]


def commands():
    return [command_case(name, shape) for name in COMMANDS for shape in [(64, 256, 256), (16, 512, 512)]]


SUITES = {
    suite.__name__.replace("_", "-"): suite
    for suite in (accelerate, front_end, banks, inference, training, embedding, loop, detection, commands)
}
