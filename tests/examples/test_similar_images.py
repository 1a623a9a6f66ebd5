import ast
import os

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image, ImageEnhance

from examples.similar_images import main


def make_image(seed):
    blobs = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize((640, 480), Image.Resampling.BICUBIC)


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path.resolve() / "pictures"
    (directory / "copies").mkdir(parents=True)
    for seed in range(6):
        make_image(seed).save(directory / f"{seed}.jpg", quality=95)
    return directory


@pytest.fixture
def run_example(path):
    def run_example(*arguments, exit_code=0):
        result = CliRunner().invoke(main, [str(path), *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_example


def parse_matches(result):
    return [os.path.basename(ast.literal_eval(line[3:])) for line in result.stdout.splitlines()]


def test_copies_are_grouped_with_their_originals(run_example, directory):
    copies = directory / "copies"
    make_image(0).resize((120, 90)).save(copies / "0-small.JPG", quality=40)
    ImageEnhance.Brightness(make_image(0)).enhance(0.8).save(copies / "0-dark.bmp")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_image(1).transpose(Image.Transpose.ROTATE_90).save(copies / "1-sideways.jpg", exif=exif)
    greys = np.asarray(make_image(2).convert("L"))
    Image.fromarray(greys.astype(np.uint16) * 257).save(copies / "2-deep.png")
    transparent_image = Image.new("RGBA", (640, 480), "black")
    transparent_image.putalpha(make_image(3).convert("L").point(lambda level: 255 - level))
    transparent_image.save(copies / "3-transparent.png")

    assert run_example("scan", directory).stdout == "11 hashed, 11 in the index\n"
    groups = map(ast.literal_eval, run_example("groups").stdout.splitlines())
    assert sorted(list(map(os.path.basename, group)) for group in groups) == [
        ["0.jpg", "0-dark.bmp", "0-small.JPG"],
        ["1.jpg", "1-sideways.jpg"],
        ["2.jpg", "2-deep.png"],
        ["3.jpg", "3-transparent.png"],
    ]
    make_image(4).save(query := directory.parent / "query.gif")
    assert parse_matches(run_example("find", query)) == ["4.jpg"]
    assert len(parse_matches(run_example("find", query, "--distance", 64))) == 11


def test_a_second_scan_updates_only_its_directory(run_example, directory):
    (other := directory.with_name("pictures too")).mkdir()
    make_image(0).save(other / "elsewhere.jpg")
    run_example("scan", other)
    run_example("scan", directory)
    assert run_example("scan", directory).stdout == "0 hashed, 7 in the index\n"
    (directory / "0.jpg").unlink()
    make_image(3).save(directory / "1.jpg")
    (directory / "2.jpg").write_bytes((directory / "2.jpg").read_bytes()[:900])
    result = run_example("scan", directory)
    assert result.stdout == "1 hashed, 5 in the index\n"
    assert "skipped" in result.stderr and "2.jpg" in result.stderr
    assert parse_matches(run_example("find", other / "elsewhere.jpg")) == ["elsewhere.jpg"]
    assert sorted(parse_matches(run_example("find", directory / "3.jpg"))) == ["1.jpg", "3.jpg"]


def test_a_name_that_is_not_utf8_or_not_printable_is_kept_and_shown_as_text(run_example, directory):
    name = os.fsdecode(b"caf\xe9 \x1b[31m.jpg")
    (directory / "0.jpg").rename(directory / name)
    run_example("scan", directory)
    result = run_example("find", directory / name)
    assert parse_matches(result) == [name] and "\x1b" not in result.stdout


def test_invalid_arguments_are_reported(run_example, directory, path):
    assert "no database" in run_example("groups", exit_code=1).stderr
    assert not path.exists()
    run_example("scan", directory)
    assert "absent.jpg" in run_example("find", directory / "absent.jpg", exit_code=1).stderr
    assert "threshold" in run_example("groups", "--distance", -1, exit_code=1).stderr
