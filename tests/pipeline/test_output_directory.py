"""Files in the output directory are never lost, or mixed with another result."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from otvm_cli import storage
from otvm_cli.pipeline.output_directory import list_output_names
from tests.pipeline import scenes
from tests.pipeline.scenes import (
    PNG,
    assert_rejected,
    draw_blue_alpha,
    draw_frame,
    draw_red_alpha,
    read_published_files,
    write_trimap,
)

REVIEW_FILES = ["contact-sheet.jpg", "report.json"]


def modify_in_place(path, keep_mtime=False):
    """Change the last byte, so that the size stays the same. Return the new content."""
    stat, content = path.stat(), path.read_bytes()
    path.write_bytes(content := content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns + (0 if keep_mtime else 10**9)))
    return content


@pytest.mark.parametrize("options", [(), ("--overwrite",)])
def test_same_request_is_up_to_date(matte, fake_model, options):
    matte(*PNG)
    expected = read_published_files("out")
    for path in ("shot.mp4", "out/alpha/000001.png"):
        os.utime(path, (1, 1))
    result = matte(*PNG, *options)
    assert result.code == 0 and "up to date" in result.stderr
    assert read_published_files("out") == expected and fake_model.loads == 1


@pytest.mark.parametrize(
    ("change_input", "options", "changed_key"),
    [
        (lambda: write_trimap("shot.png", draw_blue_alpha(0)), (), "guidance"),
        (lambda: scenes.write_video("shot.mp4", 6, lambda i: draw_frame(i // 2)), (), "input"),
        (lambda: Path("w.bin").write_text("other"), ("--weights", "w.bin"), "weights"),
        (None, ("--end", 3), "range"),
        (None, ("--background", "white"), "background"),
        (None, ("--choke", 1), "choke"),
        (None, ("--precision", "float32"), "precision"),
    ],
)
def test_replacement_requires_overwrite(matte, change_input, options, changed_key):
    matte("--export", "composite")
    original = read_published_files("out")
    if change_input:
        change_input()
    options = ("--export", "composite", *options)
    assert_rejected(matte(*options), f"changed: {changed_key}", "composite.mp4", "--overwrite")
    assert read_published_files("out") == original
    assert "will replace composite.mp4" in matte(*options, "--overwrite").stderr
    assert read_published_files("out") != original and "up to date" in matte(*options).stderr


def test_further_export_is_added_and_the_others_are_kept(matte):
    matte(*PNG, "--export", "composite")
    original = read_published_files("out")
    assert matte("--export", "trimap").code == 0
    assert matte("--export", "composite", "--background", "white", "--overwrite").code == 0
    actual = read_published_files("out")
    assert {name for name in original if actual[name] != original[name]} == {
        "composite.mp4",
        "report.json",
    }
    assert actual.keys() - original.keys() == {f"trimap/00000{index}.png" for index in range(6)}
    exports = scenes.read_report("out")["settings"]["exports"]
    assert sorted(exports) == ["alpha:png", "composite:mp4", "trimap:png"]
    assert list_output_names(Path("out")) >= {"alpha", "trimap", "composite.mp4", ".otvm"}


def test_error_and_run_list_what_is_replaced_removed_and_preserved(matte):
    matte(*PNG, "--export", "trimap", "--export", "composite")
    Path("out/notes.txt").write_text("user's")
    Path("out/alpha/notes.txt").write_text("user's")
    retouched = modify_in_place(Path("out/alpha/000005.png"))
    listing = (
        "replace alpha/ (2 files, 000000.png to 000001.png), contact-sheet.jpg, report.json; "
        "remove alpha/ (3 files, 000002.png to 000004.png), "
        "trimap/ (6 files, 000000.png to 000005.png), composite.mp4; move "
        "alpha/000005.png (modified after otvm wrote it) to replaced/"
    )
    rejected = matte(*PNG, "--end", 1)
    assert_rejected(rejected, listing)
    assert rejected.stderr.index("000005.png (modified") < rejected.stderr.index("--overwrite")
    assert listing in matte(*PNG, "--end", 1, "--overwrite").stderr
    actual = read_published_files("out")
    assert actual.pop("replaced/alpha/000005.png") == retouched
    assert actual.keys() == {
        *("alpha/000000.png", "alpha/000001.png", "alpha/notes.txt", "notes.txt", *REVIEW_FILES)
    }
    assert not Path("out/trimap").exists()


def test_every_modified_version_of_a_file_is_preserved(matte):
    matte(*PNG)
    path = Path("out/alpha/000002.png")
    original, first = path.read_bytes(), modify_in_place(path)
    assert_rejected(matte(*PNG), "modified files", "alpha/000002.png")
    assert "Moved to" in matte(*PNG, "--overwrite").stderr and path.read_bytes() == original
    assert matte(*PNG, "--invert", "--overwrite").code == 0
    second = modify_in_place(path, keep_mtime=True)
    assert matte(*PNG, "--overwrite").code == 0
    assert read_published_files("out/replaced") == {
        "alpha/000002.png": first,
        "alpha/000002 (2).png": second,
    }


def test_file_that_is_modified_during_the_run_is_preserved(matte, fake_model):
    matte("--export", "alpha")
    fake_model.before_step = lambda step: Path("out/alpha.mp4").write_text("user's")
    assert matte("--export", "alpha", "--precision", "float32", "--overwrite").code == 0
    assert Path("out/replaced/alpha.mp4").read_text() == "user's"


@pytest.mark.parametrize("name", ["alpha", "alpha/000003.png", "report.json"])
def test_foreign_file_is_never_replaced(matte, fake_model, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("user's")
    assert_rejected(matte(*PNG, "--overwrite"), name, "did not write")
    assert read_published_files("out") == {name: b"user's"} and fake_model.loads == 0


def test_foreign_file_that_appears_during_the_run_loses_no_work(matte, fake_model):
    fake_model.before_step = lambda step: Path("out/alpha.mp4").write_text("user's")
    assert_rejected(matte("--export", "alpha"), "did not write")
    Path("out/alpha.mp4").rename("moved.mp4")
    assert matte("--export", "alpha").code == 0 and fake_model.steps == 6


def test_earlier_export_that_is_now_an_input_is_kept(matte, otvm):
    matte("--export", "composite", "--export", "trimap")
    original = read_published_files("out")
    command = ("matte", "out/composite.mp4", "-o", "out", "--overwrite")
    assert_rejected(otvm(*command, "--trimap", "shot.png"), "composite.mp4 is an input")
    assert_rejected(otvm(*command, "--trimap", "out/trimap", "--export", "trimap"), "input")
    assert otvm(*command, "--trimap", "out/trimap/000000.png", *PNG).code == 0
    actual = read_published_files("out")
    assert all(actual[name] == original[name] for name in ("composite.mp4", "trimap/000000.png"))


@pytest.mark.parametrize(("plate", "output"), [("plate", "plate"), ("out/alpha", "out")])
def test_output_among_input_frames_is_rejected(otvm, fake_model, plate, output):
    scenes.write_frames(plate, 2)
    trimap = write_trimap("t.png", draw_red_alpha(0))
    assert_rejected(otvm("matte", plate, "--trimap", trimap, "-o", output, *PNG), "run's input")


def test_files_are_distinguished_when_every_inode_number_is_zero(monkeypatch):
    first, second = Path("a"), Path("b")
    first.touch(), second.touch()
    monkeypatch.setattr(Path, "stat", lambda path: os.stat_result([0] * 10))
    assert storage.get_file_id(first) == storage.get_file_id(first.absolute())
    assert storage.get_file_id(first) != storage.get_file_id(second)


def test_deleted_file_is_rendered_again_without_overwrite(matte, fake_model):
    matte(*PNG)
    expected = read_published_files("out/alpha")
    Path("out/alpha/000003.png").unlink()
    assert "Rendered 6 frames" in matte(*PNG).stderr
    assert read_published_files("out/alpha") == expected and fake_model.loads == 1


def test_copied_result_is_up_to_date(matte):
    matte(*PNG)
    shutil.copytree("out", "copy", copy_function=shutil.copy)
    assert "up to date" in matte(*PNG, "-o", "copy").stderr


def test_unfinished_work_of_another_input_requires_overwrite(matte, otvm, fake_model):
    def interrupt(step):
        if step == 4:
            raise KeyboardInterrupt

    fake_model.before_step = interrupt
    assert matte(*PNG).code == 130
    scenes.write_video("other.mp4", 3)
    command = ("matte", "other.mp4", "--trimap", "shot.png", "-o", "out", *PNG)
    assert_rejected(otvm(*command), "unfinished work for", "shot.mp4", "--overwrite")
    shutil.copytree("out", "copy")
    assert "Resuming" in matte(*PNG, "-o", "copy").stderr
    assert otvm(*command, "--overwrite").code == 0 and len(scenes.read_alphas("out")) == 3


def test_record_with_an_outside_path_or_a_newer_version_is_not_trusted(matte):
    matte(*PNG)
    path = Path("out/.otvm/result.json")
    record = json.loads(path.read_text())
    Path("outside").write_text("four")
    record["entries"]["alpha"]["files"]["../outside"] = [4, 0, storage.hash_file(Path("outside"))]
    path.write_text(json.dumps(record))
    assert_rejected(matte(*PNG, "--end", 1, "--overwrite"), "did not write")
    assert Path("outside").exists()
    path.write_text(json.dumps(record | {"format_version": 3}))
    assert_rejected(matte(), "newer otvm")


def test_interruption_at_any_rename_of_a_publication_is_recovered(matte, monkeypatch):
    matte(*PNG, "--export", "alpha:mkv", "-o", "old")
    options = (*PNG, "--export", "alpha:mkv", "--invert", "--overwrite")
    matte(*options, "-o", "new")
    retouched = modify_in_place(Path("old/alpha/000001.png"))
    old, expected_alphas = read_published_files("old"), read_published_files("new/alpha")

    def interrupt_call(function, call_numbers, interrupted_number):
        def call_or_interrupt(*arguments, **keywords):
            if next(call_numbers) == interrupted_number:
                raise KeyboardInterrupt
            function(*arguments, **keywords)

        return call_or_interrupt

    for interrupted_number in count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("old", "out")
        with monkeypatch.context() as patch:
            call_numbers = count()
            for name in ("replace", "rename"):
                function = interrupt_call(getattr(os, name), call_numbers, interrupted_number)
                patch.setattr(os, name, function)
            if matte(*options).code == 0:
                break
        remaining = read_published_files("out")
        if "report.json" in remaining and remaining != old:
            assert read_published_files("out/alpha") == expected_alphas
        assert matte(*options).code == 0
        assert read_published_files("out/alpha") == expected_alphas
        assert scenes.decode_video("out/alpha.mkv")[0, 0, 0, 0] == 255
        assert read_published_files("out/replaced") == {"alpha/000001.png": retouched}
    assert interrupted_number >= 10
