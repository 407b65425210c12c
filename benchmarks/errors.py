"""Prints the verdict tables of docs/detection.md: `python -m benchmarks.errors MODEL FOLDER...`.

The rows of real tools need Debian's steghide and outguess, and PyPI's stegano and stego-lsb.
"""

import argparse
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

import stegfast
from stegfast.data.images import as_image, as_pixels, colour_planes, list_images, read_picture
from stegfast.data.mixture import grainier, through_jpeg
from stegfast.detection.examination import examine
from stegfast.detection.inputs import InputFile
from stegfast.detection.limits import limits_of
from stegfast.detection.verdicts import decide
from stegfast.embedding import embed_one
from stegfast.models import Detector

from .measure import table

TEXT = Path(__file__).parent.parent.joinpath("LICENSE").read_text(encoding="ascii")
QUALITIES = 70, 75, 80, 85, 90, 95, 98, 100

# An edit takes an image and a random generator, and gives an image.


def then(*edits):
    def edit(image, random):
        for each in edits:
            image = each(image, random)
        return image

    return edit


def jpeg(*qualities):
    return lambda image, random: through_jpeg(image, int(random.choice(qualities)))


def noise(deviation):
    return lambda image, random: as_image(grainier(as_pixels(image), deviation, random))


def embedded(algorithm, payload):
    return lambda image, random: as_image(embed_one(as_pixels(image), algorithm, payload, seed=1))


def replaced(bits=1, share=1.0, rows=1.0, text=False):
    def edit(image, random):
        pixels = np.array(image)
        part = pixels[: round(rows * len(pixels))]
        stream = np.unpackbits(np.frombuffer(TEXT.encode() if text else random.bytes(part.size), np.uint8))
        message = np.resize(stream, (*part.shape, bits)) @ (1 << np.arange(bits, dtype=np.uint8))[::-1]
        np.copyto(part, part >> bits << bits | message, where=random.random(part.shape) < share)
        return Image.fromarray(pixels)

    return edit


def cropped(image, random):
    return image.crop((*random.integers(1, 40, 2).tolist(), image.width - 3, image.height - 5))


def captioned(image, random):
    image, font = image.copy(), ImageFont.load_default(int(random.integers(14, 40)))
    colour = str(random.choice(["white", "black", "gold"]))
    ImageDraw.Draw(image).text((12, image.height - 50), "A day out, in June", colour, font)
    return image


def curved(image, random):
    gamma = 2 ** random.uniform(-0.5, 0.5)
    return image.point(lambda level: round(255 * (level / 255) ** gamma))


def sharpened(image, random):
    radius, percent, threshold = random.uniform(0.7, 2), random.integers(40, 150), random.choice([0, 3])
    return image.filter(ImageFilter.UnsharpMask(radius, int(percent), int(threshold)))


def rescaled(image, random):
    return ImageOps.scale(image, random.uniform(0.72, 1.2), int(random.choice(list(Image.Resampling))))


def dithered(image, random):
    colours = image.convert("RGB")
    return colours.quantize(palette=colours.quantize(int(random.choice([2, 16, 64, 256])))).convert(
        image.mode
    )


def screenshot(image, random):
    """A window of text beside the photograph."""
    page = Image.new(image.mode, (640, 480), str(random.choice(["white", "whitesmoke", "midnightblue"])))
    pen = ImageDraw.Draw(page)
    pen.rectangle((0, 0, 640, 30), "steelblue")
    pen.text((10, 40), TEXT, "dimgray", ImageFont.load_default(int(random.integers(10, 16))))
    page.paste(ImageOps.contain(image, (int(random.integers(100, 400)),) * 2), (230, 60))
    return page


def drawing(image, random):
    """Smoothed shapes over a gradient."""
    sheet = Image.linear_gradient("L").resize((1024, 1024)).convert("RGB")
    for _ in range(int(random.integers(5, 60))):
        colour, corners = tuple(random.integers(256, size=3).tolist()), random.integers(1024, size=6).tolist()
        ImageDraw.Draw(sheet).polygon(corners, colour, "black", 3)
    return sheet.resize((512, 512), Image.Resampling.LANCZOS).convert(image.mode)


def tool(extension, hide):
    """Hides text, a bit for every four pixels. Gray goes in as RGB where the tool needs that."""

    def edit(image, random):
        with tempfile.TemporaryDirectory() as folder:
            cover, message, out = (str(Path(folder, name + extension)) for name in ("in", "text", "out"))
            (image if extension == ".bmp" else image.convert("RGB")).save(cover)
            Path(message).write_text((TEXT * 100)[: image.width * image.height // 32])
            hide(cover, message, out)
            return Image.open(out).convert("RGB")

    return edit


def run(*command):
    if subprocess.run(command, capture_output=True).returncode:
        raise ValueError(f"{command[0]} could not hide the message")


def with_stegano(cover, message, out):
    importlib.import_module("stegano.lsb").hide(cover, Path(message).read_text()).save(out)


def with_stego_lsb(cover, message, out):
    importlib.import_module("stego_lsb.LSBSteg").hide_data(cover, message, out, 2, 1)


ONCE_JPEG = jpeg(*QUALITIES)
CLEAN = {
    "untouched": then(),
    "once a JPEG": ONCE_JPEG,
    "once a JPEG of quality 100": jpeg(100),
    "once a JPEG, cropped": then(ONCE_JPEG, cropped),
    "once a JPEG, captioned": then(ONCE_JPEG, captioned),
    "once a JPEG, tone-curved": then(ONCE_JPEG, curved),
    "once a JPEG, resized": then(ONCE_JPEG, rescaled),
    "tone-curved": curved,
    "contrast stretched": lambda image, random: ImageOps.autocontrast(image, 1),
    "sharpened": sharpened,
    "resized": rescaled,
    "dithered": dithered,
    "posterised": lambda image, random: ImageOps.posterize(image, int(random.integers(3, 8))),
    **{f"noise of deviation {deviation}": noise(deviation) for deviation in (0.3, 0.5, 2)},
    "screenshot": screenshot,
    "drawing": drawing,
}
LOADED = {
    "a quarter of the lowest plane": replaced(share=0.25),
    "1 to 6 planes": lambda image, random: replaced(int(random.integers(1, 7)))(image, random),
    "a fifth of the rows": replaced(rows=0.2),
    "a fifth of the rows, plain text": replaced(rows=0.2, text=True),
    "once a JPEG, a tenth of the rows": then(ONCE_JPEG, replaced(rows=0.1)),
    "once a JPEG, S-UNIWARD 0.2": then(ONCE_JPEG, embedded("s-uniward", 0.2)),
    "S-UNIWARD 0.4": embedded("s-uniward", 0.4),
    "S-UNIWARD 0.2": embedded("s-uniward", 0.2),
    "WOW 0.4": embedded("wow", 0.4),
    "HILL 0.4": embedded("hill", 0.4),
    "LSB matching 0.2": embedded("lsb-matching", 0.2),
}
TOOLS = {
    "steghide": tool(
        ".bmp", lambda c, m, o: run("steghide", "embed", "-Z", "-cf", c, "-ef", m, "-sf", o, "-p", "k")
    ),
    "outguess": tool(".ppm", lambda c, m, o: run("outguess", "-k", "k", "-d", m, c, o)),
    "stegano": tool(".png", with_stegano),
    "stego_lsb": tool(".png", with_stego_lsb),
}
ON_ALL_COVERS = "untouched", "S-UNIWARD 0.4"


class Blind(Detector):
    """Takes no image. A verdict that the other tests give without a score stands with any."""

    min_size = 2**31


def shares(model, covers, edit):
    """The percentage that gets each verdict, less the covers that cannot hold the message."""
    counts, trusting = Counter(), any(limits.same_source for limits in limits_of(model).values())
    for seed, cover in enumerate(covers):
        try:
            file = InputFile(Path(), planes=colour_planes(edit(cover, np.random.default_rng(seed))))
        except ValueError:
            continue
        verdict, decider = decide(examine(file, Blind(), {}).results)
        if decider.test == "network" or (verdict == "inconclusive" and trusting):
            verdict = decide(examine(file, model, limits_of(model)).results)[0]
        counts[verdict] += 1
    found = {
        v: round(100 * counts[v] / max(1, counts.total()), 1) for v in ("stego", "inconclusive", "cover")
    }
    return found | {"files": counts.total()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+", type=Path, help="clean images that nothing was fitted to")
    parser.add_argument("--most", type=int, default=40, help=f"covers of a folder, but for {ON_ALL_COVERS}")
    parser.add_argument("--rows", default="", help="only the rows that match this pattern")
    parser.add_argument("--credit", help="write this and the figures into the model's card")
    arguments = parser.parse_args()

    tools = {
        name: edit for name, edit in TOOLS.items() if shutil.which(name) or importlib.util.find_spec(name)
    }
    rows = {name: edit for name, edit in (CLEAN | LOADED | tools).items() if re.search(arguments.rows, name)}
    model, measured = stegfast.load(arguments.model), {}
    for folder in arguments.folders:
        covers = [as_image(read_picture(path).pixels) for path in list_images(folder).values()]
        measured[folder.name] = {
            name: shares(model, covers if name in ON_ALL_COVERS else covers[: arguments.most], edit)
            for name, edit in rows.items()
        }

    def cells(name):
        return {
            folder: "{stego:.0f} / {inconclusive:.0f}".format(**column[name])
            for folder, column in measured.items()
        }

    for title, names in (("clean", rows.keys() & CLEAN), ("loaded", rows.keys() - CLEAN.keys())):
        print(table([{title: name} | cells(name) for name in rows if name in names]), end="\n\n")
    clean = [column[name] for column in measured.values() for name in rows.keys() & CLEAN]
    alarms, files = round(sum(c["stego"] * c["files"] for c in clean) / 100), sum(c["files"] for c in clean)
    print(f"{alarms} of {files} clean files were called stego")
    if arguments.credit:
        model.card |= {"credit": arguments.credit, "measured": measured}
        stegfast.save(model, arguments.model)


if __name__ == "__main__":
    main()
