"""`make gpu-sweep`: times each kind of Triton kernel at each tile size. It takes `make gpu`'s options."""

from .gpu import on_triton, start  # isort: skip (it turns on the interpreter before Triton is imported)

import torch

from stegfast.kernels.triton.launch import TILES, Tile

from .cases import OURS, layer_case, network_case
from .measure import seconds, table

CANDIDATES = {
    "fixed": [Tile(64, 2), Tile(128, 4), Tile(256, 8), Tile(256, 4)],
    "dense": [Tile(32, 4), Tile(32, 2), Tile(64, 4), Tile(64, 8), Tile(128, 8)],
    "dense backward": [Tile(32, 4), Tile(32, 8), Tile(64, 4), Tile(64, 8)],
    "gather": [Tile(128, 4), Tile(256, 4), Tile(512, 8)],
    "normalization": [Tile(1024, 4), Tile(2048, 4), Tile(2048, 8), Tile(4096, 8)],
}


def cases(device):
    shape, batch = ((1, 8, 8), (2, 32, 32)) if device == "cpu" else ((64, 256, 256), (32, 256, 256))
    for backward in (False, True):
        yield "fixed", layer_case("104 channels", shape, backward, device)
        yield "dense backward" if backward else "dense", layer_case("30 trainable", shape, backward, device)
        yield "normalization", network_case("wang", batch, backward, device, torch.bfloat16, False)
    yield "gather", layer_case("30 channels, tanh", shape, True, device)


if __name__ == "__main__":
    arguments, rows = start(__doc__), []
    for kind, case in cases(arguments.device):
        if arguments.only not in case.name:
            continue
        call, shipped = on_triton(case).contenders[OURS](), TILES[kind]
        for candidate in CANDIDATES[kind]:
            TILES[kind] = candidate
            call()  # compiles
            time = seconds(call, 1 if arguments.toy else 20)
            tile = f"{candidate}{' (shipped)' * (candidate == shipped)}"
            rows.append({"case": case.name, "kernels": kind, "tile": tile, "ms": f"{1e3 * time:.3f}"})
        TILES[kind] = shipped
    print(table(rows))
