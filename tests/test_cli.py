"""The commands, as a user runs them."""

import json

from stegfast.data.images import write_gray

from .common import cover_and_stego


def test_from_photographs_to_figures(command, covers, tmp_path):
    assert "20 covers" in command("prepare covers small --size 40")
    assert "20 stegos" in command("embed small stegos --algorithm wow --payload 0.4 --seed 1")
    assert "no faults" in command("check small stegos")
    assert json.loads(command("check small small --json", 1))["faults"]["identical pairs"]
    assert "validation accuracy" in command("train small --out run --stegos stegos --steps 2 --split 6:2:2")
    result = json.loads(command("evaluate run/model.safetensors small --stegos stegos --json --roc roc.png"))
    assert (result["pairs"], result["left_out"]) == (4, 16) and (tmp_path / "roc.png").exists()
    assert result["intervals"]["auc"][0] <= result["auc"] <= result["intervals"]["auc"][1]
    assert "20 pairs" in command(
        "evaluate run/model.safetensors small --algorithm hill --payload 0.2 --include-seen"
    )
    assert "| xu | wow 0.2 |" in command("reproduce wang small --out grid --rows xu_wow_0.2 --steps 1")


def test_errors_are_one_line_and_status_2(command, covers):
    assert command("prepare nowhere out", 2) == "error: there is no folder nowhere\n"
    assert "got 40" in command("embed covers out --algorithm wow --payload 40", 2)
    assert "not a safetensors file" in command(
        "evaluate covers/0.png covers --algorithm wow --payload 0.4", 2
    )


def test_detect_prints_a_line_a_file_and_its_status_tells_what_happened(command, tmp_path):
    for name, pixels in zip(("cover", "stego"), cover_and_stego(), strict=True):
        write_gray(pixels, tmp_path / f"{name}.png")
    assert command("detect cover.png").startswith("cover ")
    assert command("detect stego.png", 1).startswith("stego ")
    assert command("detect missing.png", 2).startswith("error ")
    lines = command(
        "detect cover.png stego.png missing.png --json --model wang --heatmap maps", 3
    ).splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["cover", "stego", "error"]
    assert "not a safetensors file" in command("detect . --model cover.png", 2)


def test_mixed_training_and_calibration(command, covers):
    train = "train covers --out run --algorithm wow --payload 0.4 --steps 1 --init default --recipe long"
    assert "such as wow:0.2" in command(f"{train} --mix hill", 2)
    assert "such as 8:1:1" in command(f"{train} --split 8,1,1", 2)
    assert "such as 256,512" in command(f"{train} --sizes 40-44", 2)
    assert "validation accuracy" in command(f"{train} --sizes 40,44 --mix hill:.2 --vary 0.5")
    assert "from 20 covers" in command("calibrate croix covers --out mine --sizes 40,48")


def test_info(command):
    assert "native" in command("info")
