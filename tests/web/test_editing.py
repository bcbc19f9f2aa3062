"""Edits, their file, and what survives a restart."""

import json
from pathlib import Path

import pytest

from otvm_cli import Controls, OtvmError, Settings
from tests.pipeline.scenes import assert_rejected, draw_red_alpha, write_image, write_trimap
from tests.pipeline.scenes import draw_frame as draw_scene
from tests.web.harness import BLUE_CENTER, FRAME_COUNT, RED_CENTER

STROKE = {"label": "unknown", "radius": 3, "points": [[5, 5], [20, 5]]}


def test_each_edit_is_saved_and_can_be_undone_and_redone(server):
    edits = [
        ("add_point", 3, {"point": RED_CENTER}),
        ("add_exclude", 3, {"point": BLUE_CENTER}),
        ("add_stroke", 1, {"stroke": STROKE}),
        ("set_box", 6, {"box": [20, 5, 50, 35]}),
        ("mark_absent", 9, {}),
    ]
    history = [[]]
    for operation, index, arguments in edits:
        state = server.post_edit(operation, index, **arguments)
        history.append(server.read_saved_entries())
    assert history[-1] == [
        {"frame": 1, "strokes": [STROKE], "edit": True},
        {"frame": 3, "points": [[26, 20]], "excludes": [[77, 44]], "edit": False},
        {"frame": 6, "box": [20, 5, 50, 35], "edit": False},
        {"frame": 9, "edit": False, "absent": True},
    ]
    assert [item["role"] for item in state["annotations"]] == [
        "edit",
        "define",
        "replace",
        "absent",
    ]
    for expected in history[-2::-1]:
        state = server.request_json("POST", "undo")
        assert server.read_saved_entries() == expected
    assert (state["can_undo"], state["can_redo"]) == (False, True)
    for expected in history[1:]:
        server.request_json("POST", "redo")
        assert server.read_saved_entries() == expected


def test_removing_items_and_clearing_a_frame(server):
    for point in ((25, 20), (26, 20), (27, 20)):
        server.post_edit("add_point", point=point)
    server.post_edit("remove_item", field="points", position=1)
    server.post_edit("add_exclude", point=(27, 20))
    assert server.read_saved_entries() == [
        {"frame": 0, "points": [[25, 20]], "excludes": [[27, 20]], "edit": False}
    ]
    assert server.post_edit("clear_frame")["annotations"] == server.read_saved_entries() == []


def test_second_subject_names_the_first_and_keeps_its_matte_visible(server):
    server.post_edit("add_point", point=RED_CENTER)
    server.run_task("run")
    expected, _ = server.read_frame(5, "alpha")
    server.request_json("POST", "subjects/add")
    state = server.request_json("POST", "subjects/rename", subject="subject1", name="red disc")
    assert [subject["name"] for subject in state["subjects"]] == ["red disc", "subject2"]
    assert server.read_saved_entries()[0]["subject"] == "red disc"
    assert (server.read_frame(5, "alpha")[0] == expected).all()
    state = server.request_json("POST", "subjects/remove", subject="red disc")
    assert (state["annotations"], len(state["subjects"])) == ([], 1)


@pytest.mark.parametrize("name", ["../x", "<b>x</b>", "alpha", "subject2", "SUBJECT2", ""])
def test_invalid_subject_name_changes_nothing(server, name):
    server.request_json("POST", "subjects/add")
    before = server.session.annotations_path.read_bytes()
    body = {"subject": "subject1", "name": name}
    assert server.client.post("/api/subjects/rename", json=body).status_code == 400
    assert server.session.annotations_path.read_bytes() == before


def test_errors_are_the_command_lines(server, otvm):
    edit = {"operation": "add_point", "subject": None, "index": 0, "point": [500, 2]}
    for response, options in (
        (server.client.post("/api/edits", json=edit), ["--point", "500,2"]),
        (server.client.patch("/api/settings", json={"low": 1}), ["--levels", "1,1"]),
        (server.client.patch("/api/settings", json={"end": 99}), ["--end", "99"]),
    ):
        assert response.status_code == 400
        assert_rejected(otvm("matte", "shot.mp4", *options), response.text)
    state = server.post_edit("add_exclude", point=BLUE_CENTER)
    assert_rejected(otvm("matte", "shot.mp4", "--exclude", "77,44"), state["annotation_error"])
    assert server.run_task("run")["task"]["error"] == state["annotation_error"]


def test_file_changed_by_another_program_is_loaded_and_never_overwritten(server):
    server.post_edit("add_point", point=RED_CENTER)
    path = server.session.annotations_path
    path.write_text(json.dumps({"version": 1, "annotations": [{"frame": 2, "points": [[9, 9]]}]}))
    server.post_edit("add_point", 4, point=RED_CENTER)
    assert [entry["frame"] for entry in server.read_saved_entries()] == [2, 4]

    path.write_text("{")
    assert server.client.post("/api/undo").status_code == 400
    assert "annotations.json is not valid JSON" in server.get_state()["annotation_error"]
    assert path.read_text() == "{"


def test_restart_restores_annotations_settings_and_mattes(start_server):
    server = start_server()
    server.post_edit("add_point", point=RED_CENTER)
    server.update_settings(choke=1.5, low=0.1, exports=["alpha:png"], background="blur", end=9)
    before = server.run_task("run")
    server.close()
    after = start_server().get_state()
    for key in ("annotations", "settings", "current_ranges", "command"):
        assert after[key] == before[key]
    assert after["current_ranges"] == [[0, 10]]


def test_option_overrides_its_saved_setting_and_a_missing_file_is_noted(start_server):
    garbage = write_trimap("garbage.png", draw_red_alpha(0))
    server = start_server(settings=Settings(controls=Controls(garbage=garbage)))
    server.update_settings(background="blur", feather=2)
    server.close()
    garbage.unlink()
    state = start_server(settings=Settings(background="white")).get_state()
    settings = state["settings"]
    assert (settings["background"], settings["feather"], settings["garbage"]) == (
        "#ffffff",
        2,
        None,
    )
    assert "garbage.png" in state["notes"][0]


def test_result_of_the_command_line_opens_with_its_annotations(start_server, otvm):
    write_trimap("trimap.png", draw_red_alpha(0))
    options = ["--trimap", "trimap.png", "--exclude", "77,44@4", "--feather", "2"]
    assert otvm("matte", "shot.mp4", *options, "--export", "alpha:png", "-o", "out").code == 0
    server = start_server()
    state = server.get_state()
    assert [(item["index"], item["role"]) for item in state["annotations"]] == [
        (0, "define"),
        (4, "edit"),
    ]
    assert (state["current_ranges"], state["settings"]["feather"]) == ([[0, FRAME_COUNT]], 2)
    task = server.run_task("export")["task"]
    assert (task["status"], task["frames_inferred"]) == ("finished", 0)


def test_directory_of_another_server_or_frame_size_is_rejected(start_server):
    server = start_server()
    server.post_edit("add_point", point=RED_CENTER)
    with pytest.raises(OtvmError, match="Another otvm ui"):
        start_server()
    server.close()
    with pytest.raises(OtvmError, match="is not for a 96x32 clip"):
        start_server(write_image("small.png", draw_scene(0)[:32]))


def test_bad_input_or_busy_port_is_one_line_and_writes_nothing(server, otvm):
    assert_rejected(otvm("ui", "missing.mp4", "--no-browser"), "missing.mp4")
    port = server.credentials.port
    assert_rejected(otvm("ui", "shot.mp4", "--port", port, "--no-browser"), f"port {port}")
    assert not list(Path().glob("*_matte"))
