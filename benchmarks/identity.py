"""Prints the table of recognised copies in docs/results.md: `python -m benchmarks.identity FOLDER...`."""

import sys
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageOps

from stegfast.data.identity import identify, photographs, recognised
from stegfast.data.images import list_images, open_image
from stegfast.data.mixture import through_jpeg
from stegfast.embedding import embed_one

from .measure import table

BICUBIC, LANCZOS, NEAREST = (Image.Resampling[name] for name in ("BICUBIC", "LANCZOS", "NEAREST"))


def crop(image, side):
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side))


def resize(image, side, kernel=BICUBIC):
    return ImageOps.fit(image, (side, side), kernel)


def embed(image):
    return embed_one(torch.from_numpy(np.array(image)), "lsb-matching", 1.0, seed=0).numpy()


FORMS = {
    "unchanged": lambda image: image,
    "LSB matching at 1 bpp": embed,
    "JPEG of quality 30": partial(through_jpeg, quality=30),
    "Lanczos to 256": partial(resize, side=256, kernel=LANCZOS),
    **{f"bicubic to {side}": partial(resize, side=side) for side in (128, 64, 32)},
    **{f"nearest to {side}": partial(resize, side=side, kernel=NEAREST) for side in (200, 64)},
    **{f"crop of {side}": partial(crop, side=side) for side in (256, 75, 32)},
    "crop of 333, to 100, JPEG 75": lambda image: through_jpeg(resize(crop(image, 333), 100), 75),
}


def main():
    images = [
        open_image(path).convert("L") for folder in sys.argv[1:] for path in list_images(folder).values()
    ]

    def identities(form):
        return [identify(torch.from_numpy(np.array(form(image)))) for image in images]

    cards, rows = [each.stored() for each in identities(FORMS["unchanged"])], []
    for name, form in FORMS.items():
        copies = identities(form)
        found = [recognised([copy], (), card)[0] for copy, card in zip(copies, cards, strict=True)]
        labels = photographs(copies)
        confused = [labels.count(label) > 1 for label in labels]
        shares = {"recognised, %": found, "taken for another, %": confused}
        rows.append({"copy": name} | {title: f"{100 * np.mean(v):.1f}" for title, v in shares.items()})
    print(table(rows))


if __name__ == "__main__":
    main()
