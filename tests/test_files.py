"""Output never becomes input or replaces it, and no file is lost or cut off in silence."""

import shutil
import signal

import pytest

from stegfast import files
from stegfast.data.folders import embed_folder, prepare
from stegfast.data.images import list_images

WOW = "--algorithm wow --payload 0.4"
WRITERS = [
    "prepare {} {} --size 40 --overwrite",
    f"embed {{}} {{}} {WOW} --overwrite",
    f"train {{}} --out {{}} {WOW} --steps 1",
    f"train other --extra {{}} --out {{}} {WOW} --steps 1",
    "train other --stegos {} --out {} --steps 1",
    "reproduce wang {} --out {} --steps 1",
    "reproduce croix other --second {} --out {} --steps 1",
    "detect {} --heatmap {}",
]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("line", WRITERS)
@pytest.mark.parametrize("out", ["in/covers", "in/covers/new/deeper", "in", "link/new", "store"])
def test_an_output_folder_lies_apart_from_the_input(command, covers, tmp_path, line, out):
    inner = shutil.copytree(covers, tmp_path / "in" / "covers")
    covers.rename(tmp_path / "other")
    (tmp_path / "link").symlink_to(inner)
    (tmp_path / "store").mkdir()
    (inner / "0.png").rename(tmp_path / "store" / "1.png")
    (inner / "0.png").symlink_to(tmp_path / "store" / "1.png")
    before = contents(tmp_path)
    assert "write to a place beside it" in command(line.format("in/covers", out), 2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"evaluate default covers {WOW} --overwrite --roc covers/0.png", "holds the input"),
        (f"evaluate default covers {WOW} --roc covers/roc.png", "inside the input"),
        (f"evaluate default covers {WOW} --roc roc", "end its name with .png"),
        (f"evaluate default covers {WOW} --roc roc.txt", "end its name with .png"),
        (f"evaluate default covers {WOW} --roc nowhere/roc.png", "no folder nowhere"),
        ("calibrate default covers --out covers/mine", "inside the input"),
    ],
)
def test_an_unfit_output_file_is_refused_before_the_work(command, covers, tmp_path, line, message):
    before = contents(tmp_path)
    assert message in command(line, 2) and contents(tmp_path) == before


def test_a_link_in_the_output_cannot_lead_back_to_the_input(covers, tmp_path):
    (covers / "a").mkdir()
    shutil.copy(covers / "1.png", covers / "a" / "0.png")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "a").symlink_to(covers)
    with pytest.raises(ValueError, match="holds the input"):
        prepare(covers, tmp_path / "out", 40, overwrite=True)


def test_links_and_other_files_are_reported_and_images_are_taken_under_any_name(covers, tmp_path, capsys):
    (tmp_path / "elsewhere").mkdir()
    (covers / "linked").symlink_to(tmp_path / "elsewhere")
    (covers / "dangling.png").symlink_to("nowhere")
    (covers / "photo.heic").write_text("x")
    (covers / "0.png").rename(covers / "scan.001")
    with pytest.raises(ValueError, match=r"(?s)2 of 22.*dangling link to nowhere.*linked: it is a link to a"):
        prepare(covers, tmp_path / "out", 40)
    assert "photo.heic" in capsys.readouterr().err
    assert list_images(tmp_path / "out").keys() == {"scan.001", *map(str, range(1, 20))}


def test_formats_are_never_mixed_in_one_folder(covers, tmp_path):
    embed_folder(covers, tmp_path / "out", "wow", 0.4)
    with pytest.raises(FileExistsError, match=r"not pgm \(0\.png"):
        embed_folder(covers, tmp_path / "out", "hill", 0.4, format="pgm", overwrite=True)


@pytest.mark.parametrize("format", ["png", "pgm"])
def test_a_full_disk_is_an_error_and_leaves_earlier_files_whole(covers, tmp_path, format):
    resource = pytest.importorskip("resource")
    prepare(covers, out := tmp_path / "out", 48, format=format)
    before, limits = contents(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write past the limit comes up short
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=rf"out/0\.{format}"):
            prepare(covers, out, 40, format=format, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == before


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"a": 1', "\0\0\0\0"])
def test_a_damaged_record_is_named(tmp_path, content):
    (path := tmp_path / "record.json").write_text(content)
    with pytest.raises(ValueError, match=r"record\.json is damaged; mend it"):
        files.read_record(path, ["a"], "mend it")
