import json
import shutil
from pathlib import Path

import pytest

from otvm_cli import Box, OtvmError, Point
from otvm_cli.annotations.document import MAX_FILE_BYTES, load_document, save_document
from tests.pipeline.scenes import draw_red_alpha, write_trimap

STROKE = {"label": "unknown", "radius": 2.5, "points": [[5, 5], [40, 9]]}
VERSION_1 = {
    "version": 1,
    "size": [96, 64],
    "subjects": ["dog", "Bär", "unused"],
    "annotations": [
        {"subject": "dog", "frame": 2, "points": [[26, 20]], "edit": True},
        {"subject": "dog", "frame": 5, "points": [[26, 20]], "excludes": [[1, 2]], "candidate": 2},
        {"subject": "dog", "frame": 9, "strokes": [STROKE]},
        {"subject": "dog", "frame": 12, "points": [[26, 20]], "edit": False},
        {"subject": "dog", "frame": 13},
        {"subject": "Bär", "trimap": "masks/t.png"},
        {"subject": "Bär", "frame": 20, "absent": True},
        {"subject": "Bär", "frame": 25, "box": [0, 0, 40, 40]},
    ],
}


def write_entries(*entries):
    Path("a.json").write_text(json.dumps({"version": 1, "annotations": entries}))
    return "a.json"


@pytest.fixture
def path():
    write_trimap("project/masks/t.png", draw_red_alpha(0))
    Path("project/a.json").write_text(json.dumps(VERSION_1))
    return Path("project/a.json")


def test_every_kind_of_entry_is_resolved(load, path):
    result = load(file=path)
    actual = {
        name: {index: (item.role, str(item)) for index, item in subject.annotations.items()}
        for name, subject in result.subjects.items()
    }
    assert actual == {
        "Bär": {
            0: ("define", "t.png"),
            20: ("absent", "absent"),
            25: ("replace", "--box 0,0,40,40"),
        },
        "dog": {
            2: ("edit", "--point 26,20"),
            5: ("define", "--point 26,20 --exclude 1,2 --candidate 2"),
            9: ("edit", "1 stroke"),
            12: ("replace", "--point 26,20"),
        },
    }
    assert [file.name for file in result.files] == ["t.png", "a.json"]


def test_a_saved_file_has_the_same_content_and_can_be_moved(load, path):
    expected = load(file=path).fingerprint
    save_document(path, load_document(path))
    assert json.loads(path.read_text()) == VERSION_1
    shutil.move("project", "moved")
    assert load(file="moved/a.json").fingerprint == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_equivalent(load, path, encoding):
    expected = load(file=path).fingerprint
    text = json.dumps(VERSION_1, indent=1, ensure_ascii=False).replace("masks/", "masks\\\\")
    path.write_text(text, encoding, newline="\r\n")
    assert load(file=path).fingerprint == expected


def test_a_file_equals_the_options_and_combines_with_them(load):
    file = write_entries({"frame": 3, "points": [[1, 2]], "box": [0, 0, 9, 9]})
    expected = load(points=[Point(1, 2, 3)], boxes=[Box(0, 0, 9, 9, 3)], excludes=[Point(5, 5, 8)])
    assert load(file=file, excludes=[Point(5, 5, 8)]).fingerprint == expected.fingerprint


@pytest.mark.parametrize("change", [{"label": "background"}, {"radius": 3}, {"points": [[5, 5]]}])
def test_each_field_of_a_stroke_changes_the_fingerprint(load, change):
    before, after = (
        load(file=write_entries({"points": [[1, 1]], "strokes": [stroke]})).fingerprint
        for stroke in (STROKE, STROKE | change)
    )
    assert before != after


def test_a_correction_does_not_become_the_selection_when_the_range_starts_later(load):
    file = write_entries({"frame": 0, "points": [[26, 20]]}, {"frame": 20, "points": [[9, 9]]})
    with pytest.raises(OtvmError, match="selected on frame 0, which is outside"):
        load(file=file, frame_range=range(10, 30))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"pionts": [[1, 2]]}, r"\.pionts: Unknown key"),
        ({"points": [1, 2]}, r"\.points\[0\]: .*list"),
        ({"points": [[1]]}, r"\.points\[0\]\[1\]: .*missing"),
        ({"points": [[True, 2]]}, r"\.points\[0\]\[0\]: .*number"),
        ({"points": [[float("nan"), 2]]}, r"\.points\[0\]\[0\]: "),
        ({"points": [[96, 2]]}, ": The point 96,2 is outside"),
        ({"frame": 1.5}, r"\.frame: .*1\.5"),
        ({"frame": 30, "points": [[1, 2]]}, ": take9.mp4 has no frame 30"),
        ({"subject": "../x"}, r"\.subject: .*not a valid subject name"),
        ({"strokes": [STROKE | {"label": "fg"}]}, r"\.strokes\[0\]\.label: .*'foreground'"),
        ({"strokes": [STROKE | {"radius": 0}]}, r"\.strokes\[0\]\.radius: "),
        ({"frame": 4, "trimap": "missing.png"}, ": The trimap .*missing.png does not exist"),
        ({"frame": 4, "trimap": "a.json"}, ": .*a.json"),
        ({"absent": True, "points": [[1, 2]]}, ': "absent" cannot'),
        ({"absent": True}, ": Frame 0 is both annotated and marked absent"),
        ({"edit": True, "box": [0, 0, 9, 9]}, ': .*"edit" cannot be true'),
        ({"box": [1, 1, 9, 9]}, ": Frame 0 is given 2 boxes"),
    ],
)
def test_an_invalid_entry_is_named(load, entry, message):
    with pytest.raises(OtvmError, match=r"^a\.json: annotations\[1\]" + message):
        load(file=write_entries({"box": [0, 0, 9, 9]}, entry))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"annotations": [\n{"frame": 1,}]}', "line 2"),
        ("[" * 100_000, "not valid JSON"),
        ('{"annotations": [{"frame": 1, "frame": 2}]}', "'frame' appears twice"),
        ('{"title": "a sidecar of another program"}', 'no "annotations" list'),
        ('{"version": 2, "annotations": [], "layers": []}', "version 2.*Upgrade"),
        ('{"size": [192, 128], "annotations": []}', "192x128.*96x64"),
        ('{"annotations": []}', "No subject is annotated"),
        (" " * (MAX_FILE_BYTES + 1), "limit of 16 MB"),
    ],
    ids=range(9),
)
def test_an_invalid_file_is_rejected(load, text, message):
    Path("a.json").write_text(text)
    with pytest.raises(OtvmError, match=message):
        load(file="a.json")
