"""The same layers and networks without stegfast, written and configured as an expert would."""

import copy
import io
import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import stegfast
from stegfast import filters


class PlainFrontEnd(nn.Module):
    """One convolution, then min/max maps and the activation."""

    def __init__(self, layer, distinct=False):
        super().__init__()
        self.minmax = getattr(layer, "minmax", False)
        self.activation, self.threshold = layer.activation, layer.threshold
        weight = layer.weight
        if weight is None:
            weight = torch.cat(
                [filters.srm(), filters.dct(distinct=distinct)] if layer.dct else [filters.srm()]
            )
        count, depth, size, _ = weight.shape
        self.conv = nn.Conv2d(depth, count, size, padding=size // 2, padding_mode=layer.padding, bias=False)
        self.conv.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)

    def forward(self, x):
        out = self.conv(x)
        if self.minmax:
            groups = out[:, :30].split(filters.GROUP_SIZES, 1)
            out = torch.cat(
                [out, *(f(g, 1, keepdim=True) for g in groups for f in (torch.amin, torch.amax))], 1
            )
        if self.activation == "tanh":
            return self.threshold * out.tanh()
        return F.hardtanh(out, -self.threshold, self.threshold, inplace=not out.requires_grad)


def _plain_layers(layer):
    if isinstance(layer, stegfast.JointResiduals):
        return [PlainFrontEnd(layer, distinct=True)]
    if not isinstance(layer, stegfast.ConvBlock):
        return [layer]
    if layer.activation_first:
        middle = [nn.LeakyReLU(layer.negative_slope), layer.norm]
    else:
        middle = [layer.norm, nn.Hardtanh(0, layer.threshold, inplace=True)]
    dropout = layer.dropout if layer.dropout.p else None
    parts = [dropout, layer.depthwise, layer.conv, *middle, nn.AvgPool2d(2) if layer.pool else None]
    return [part for part in parts if part is not None]


def plain_network(model):
    """Wang-Net or Croix-Net as ordinary modules, with the same results. Wang-Net's gets the fold too."""
    model = copy.deepcopy(model)
    if model.features[0].dct:
        first = model.features[1].conv
        first.weight = nn.Parameter(filters.fold(first.weight.detach(), filters.SRM_CHANNELS))
        first.in_channels = first.weight.shape[1]
    layers = [part for layer in model.features for part in _plain_layers(layer)]
    return nn.Sequential(*layers, model.pool, model.head).train(model.training)


def channels_last(module):
    return copy.deepcopy(module).to(memory_format=torch.channels_last)


def compiled(module, frozen=False, mode=None):
    """Specialised to one shape. Freezing lets Inductor fold BatchNorm and pack the weights."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    inner = torch.compile(module, dynamic=False, mode=mode)

    def run(x):
        with torch._inductor.config.patch(freezing=frozen):
            return inner(x)

    return run if frozen else inner


def _onnx(network, images):
    """For one image: both runtimes are faster an image at a time than on a batch."""
    file = io.BytesIO()
    program = torch.onnx.export(network, (images[:1],), dynamo=True, verbose=False)
    file.write(program.model_proto.SerializeToString())
    return file.getvalue()


def onnx_runtime(network, images):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        _onnx(network, images), options, providers=["CPUExecutionProvider"]
    )
    name, batch = session.get_inputs()[0].name, images.numpy()
    return lambda: np.concatenate([session.run(None, {name: image[None]})[0] for image in batch])


def openvino(network, images, precision):
    os.environ.setdefault("CI", "true")  # turns off OpenVINO's usage reports
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "THROUGHPUT" if len(images) > 1 else "LATENCY",
    }
    model = core.compile_model(core.read_model(_onnx(network, images)), "CPU", settings)
    batch = images.numpy()
    if len(images) == 1:
        request = model.create_infer_request()
        return lambda: request.infer(batch, share_inputs=True)
    queue = openvino.AsyncInferQueue(model)

    def run():
        for image in batch:
            queue.start_async(image[None], share_inputs=True)
        queue.wait_all()

    return run


def conseal_stego(cover, algorithm, payload):
    """On conseal's fastest back end: WOW's and HILL's costs have one in Rust."""
    import conseal

    module = getattr(conseal, algorithm.replace("-", ""))
    with conseal.BACKEND_RUST:
        if algorithm != "wow":
            return module.simulate_single_channel(cover, alpha=payload, seed=1)
        # WOW's own simulator fails on this back end.
        cost = np.minimum(module._costmap.compute_cost(cover), 1e10)
    rhos = np.where(cover == 255, 1e10, cost), np.where(cover == 0, 1e10, cost)
    return cover + conseal.simulate.ternary(rhos=rhos, alpha=payload, n=cover.size, seed=1).astype(np.uint8)
