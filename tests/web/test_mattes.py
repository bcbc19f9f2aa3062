"""Views, previews, runs and exports."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from otvm_cli import Settings, media
from otvm_cli.inference import prompts
from otvm_cli.pipeline import frame_cache
from otvm_cli.pipeline.frame_cache import FrameCache
from otvm_cli.web.command import join_for_powershell
from tests.pipeline import scenes
from tests.web.harness import (
    BACKDROP_PIXEL,
    BLUE_CENTER,
    FRAME_COUNT,
    RED_CENTER,
    get_pixel,
    wait_until,
)


def test_sequence_is_shown_exactly_under_its_own_frame_numbers(start_server):
    server = start_server(scenes.write_frames("plate", 5, first=1001))
    assert server.request_json("GET", "footage")["numbers"] == [1001, 1002, 1003, 1004, 1005]
    for index in (4, 0, 1, 3, 2):
        assert (server.read_frame(index, "plate")[0] == scenes.draw_frame(index)).all()
    server.post_edit("add_point", 2, point=RED_CENTER)
    assert server.read_saved_entries()[0]["frame"] == 1003


def test_first_frame_number_applies_to_the_annotations_and_the_command(start_server):
    server = start_server(settings=Settings(first_frame_number=86400))
    assert "--first-frame-number 86400" in server.post_edit("mark_absent", 2)["command"]
    assert server.read_saved_entries()[0]["frame"] == 86402


@pytest.mark.parametrize("max_proxy_bytes", [0, 8000, frame_cache.MAX_PROXY_BYTES])
def test_draft_is_the_requested_frame_with_any_proxy_size(tmp_path, monkeypatch, max_proxy_bytes):
    monkeypatch.setattr(frame_cache, "MAX_PROXY_BYTES", max_proxy_bytes)
    source = media.open_source(scenes.write_video(tmp_path / "shot.mp4", 30))
    expected = scenes.decode_video(source.path).astype(int)
    with closing(FrameCache(source, tmp_path)) as frames:
        wait_until(lambda: not frames.is_writing_proxy)
        assert (frames.proxy_frame_count == 30) == (max_proxy_bytes > 8000)
        for index in (29, 0, 13, 1, 14, 20, 11):
            errors = np.abs(expected - frames.read_draft(index).rgb).mean((1, 2, 3))
            assert errors.argmin() == index and errors[index] < 3


def test_click_is_previewed_in_every_view_before_a_run(server):
    plate, _ = server.read_frame(0, "plate")
    assert server.read_frame(0, "overlay")[1] == "missing"
    server.post_edit("add_point", point=RED_CENTER)
    server.update_settings(background="#102030")
    for view, subject, backdrop in (
        ("alpha", 255, 0),
        ("trimap", 255, 0),
        ("composite", get_pixel(plate, RED_CENTER), [16, 32, 48]),
    ):
        image, status = server.read_frame(0, view)
        assert (get_pixel(image, RED_CENTER), get_pixel(image, BLUE_CENTER)) == (subject, backdrop)
        assert status == "preview"
    overlay, _ = server.read_frame(0, "overlay")
    assert get_pixel(overlay, RED_CENTER) == get_pixel(plate, RED_CENTER)
    assert get_pixel(overlay, BACKDROP_PIXEL) != get_pixel(plate, BACKDROP_PIXEL)

    preview, _ = server.read_frame(0, "alpha")
    server.run_task("run")
    computed, status = server.read_frame(0, "alpha")
    assert status == "current" and (computed == preview).all()


def test_clicks_on_one_frame_encode_it_once(server, monkeypatch):
    create_segmenter, segmenters = prompts.Segmenter, []

    def record_segmenter(*arguments):
        segmenters.append(create_segmenter(*arguments))
        return segmenters[-1]

    monkeypatch.setattr(prompts, "Segmenter", record_segmenter)
    assert server.client.post("/api/frames/0/features").status_code == 204
    for point in (RED_CENTER, BLUE_CENTER):
        server.post_edit("add_point", point=point)
        assert get_pixel(server.read_frame(0, "trimap")[0], point) == 255
    assert len(segmenters) == 1


def test_candidates_cycle_and_wrap_around(server, monkeypatch):
    logits = [scenes.draw_disc(*RED_CENTER, radius) - 0.5 for radius in (16, 12, 8)]
    monkeypatch.setattr(prompts, "rank_objects", lambda *_: np.float32(logits))
    server.post_edit("add_point", point=RED_CENTER)
    areas, candidates = [], []
    for _ in range(4):
        areas.append(np.count_nonzero(server.read_frame(0, "trimap")[0]))
        (annotation,) = server.post_edit("cycle_candidate")["annotations"]
        candidates.append((annotation["candidate"], annotation["candidate_count"]))
    assert candidates == [(2, 3), (3, 3), (1, 3), (2, 3)]
    assert areas[3] == areas[0] > areas[1] > areas[2]


def test_run_can_be_watched_edited_canceled_and_resumed(server, fake_model):
    permits = threading.Semaphore(4)
    fake_model.before_step = lambda count: permits.acquire(timeout=60)
    server.post_edit("add_point", point=RED_CENTER)
    server.request_json("POST", "run")
    wait_until(lambda: server.get_state()["current_ranges"] == [[0, 4]])
    alpha, status = server.read_frame(3, "alpha")
    assert status == "current" and scenes.matches_ground_truth(alpha, scenes.draw_red_alpha(3))
    assert server.read_frame(8, "alpha")[1] == "missing"
    assert server.client.post("/api/run", json={}).status_code == 400

    # A preview is computed between two frames of the run.
    server.post_edit("add_point", 2, point=BLUE_CENTER)
    with ThreadPoolExecutor() as pool:
        future = pool.submit(server.read_frame, 2, "trimap")
        while not wait_for_future(future):
            permits.release()
    assert get_pixel(future.result()[0], BLUE_CENTER) == 255
    server.request_json("POST", "undo")

    assert server.request_json("POST", "cancel")["task"]["status"] == "running"
    permits.release(100)
    state = server.wait_for_task()
    ((_, finished_count),) = state["current_ranges"]
    assert state["task"]["status"] == "canceled" and finished_count < FRAME_COUNT
    state = server.run_task("run")
    assert state["task"]["frames_inferred"] == FRAME_COUNT - finished_count
    assert state["current_ranges"] == [[0, FRAME_COUNT]] and not state["exported_files"]


def wait_for_future(future):
    try:
        return future.result(timeout=1)
    except TimeoutError:
        return None


def test_correction_recomputes_only_the_frames_that_it_affects(server):
    server.post_edit("add_point", point=RED_CENTER)
    server.run_task("run")
    state = server.post_edit("set_box", 9, box=[55, 30, 85, 58])
    assert (state["current_ranges"], state["readable_ranges"]) == ([[0, 9]], [[0, FRAME_COUNT]])
    statuses = [server.read_frame(index, "alpha")[1] for index in (8, 9, 10)]
    assert statuses == ["current", "preview", "stale"]
    assert server.run_task("run")["task"]["frames_inferred"] == 3
    assert scenes.matches_ground_truth(
        server.read_frame(10, "alpha")[0], scenes.draw_blue_alpha(10)
    )


def test_subjects_are_shown_together_or_alone(server):
    server.request_json("POST", "subjects/add")
    server.post_edit("add_point", 0, "subject1", point=RED_CENTER)
    server.post_edit("add_point", 0, "subject2", point=BLUE_CENTER)
    server.run_task("run")
    for parameters, expected in (({}, [255, 255]), ({"solo": "subject2"}, [0, 255])):
        for view in ("alpha", "trimap"):
            image, _ = server.read_frame(0, view, **parameters)
            assert [get_pixel(image, point) for point in (RED_CENTER, BLUE_CENTER)] == expected
    plate, _ = server.read_frame(0, "plate")
    together, solo = (server.read_frame(0, "overlay", solo=name)[0] for name in ("", "subject2"))
    tinted = 0.7 * plate[44, 77] + 0.3 * np.array([0xF5, 0x8F, 0x6C])
    assert np.abs(together[44, 77] - tinted).max() <= 1 and (solo[44, 77] == plate[44, 77]).all()


def test_preview_export_and_command_give_the_same_pixels(start_server, otvm):
    name = "-a 'b' $(c) \"d\" <i>é;.mp4"
    server = start_server(Path("shot.mp4").rename(name), "it's $HOME")
    garbage = np.zeros((scenes.HEIGHT, scenes.WIDTH), np.uint8)
    garbage[:20] = 255
    background = scenes.write_video("background.mp4", 7, lambda index: scenes.draw_frame(index * 4))
    server.post_edit("add_point", point=RED_CENTER)
    server.update_settings(
        exports=["alpha:png", "composite:png"],
        choke=-1.5,
        feather=1,
        low=0.05,
        high=0.9,
        despill="green",
        garbage=server.upload_file(scenes.write_image("garbage mask.png", garbage)),
        background=server.upload_file(background),
        end=9,
    )
    state = server.run_task("export")
    assert {"name": "alpha", "is_directory": True} in state["exported_files"]
    directory = server.session.directory
    for index in (9, 2, 3):
        for view in ("alpha", "composite"):
            exported = np.asarray(Image.open(directory / view / f"{index:06d}.png"))
            assert np.abs(server.read_frame(index, view)[0] - exported.astype(int)).max() <= 1
    alphas = scenes.read_alphas(directory)
    assert len(alphas) == 10 and not alphas[:, :20].any() and alphas[0, 24, 26] == 255

    # A real shell splits the command.
    script = f'otvm() {{ printf "%s\\0" "$@"; }}; {state["command"]}'
    arguments = subprocess.check_output(["sh", "-c", script], text=True).split("\0")[:-1]
    assert "up to date" in otvm(*arguments).stderr
    assert otvm(*arguments, "-o", "fresh").code == 0
    assert (scenes.read_alphas("fresh") == alphas).all()


def test_powershell_command_quotes_everything_but_plain_words():
    arguments = ["otvm", "C:\\it's $x\u2019.mp4", "--levels", "0.1,0.9"]
    expected = "otvm 'C:\\it''s $x\u2019\u2019.mp4' --levels '0.1,0.9'"
    assert join_for_powershell(arguments) == expected


def test_export_replaces_files_only_with_overwrite(server):
    server.post_edit("add_point", point=RED_CENTER)
    server.update_settings(exports=["alpha:png"], background="blur")
    server.run_task("export")
    original = scenes.read_alphas("out")
    server.update_settings(invert=True)
    task = server.run_task("export")["task"]
    assert task["needs_overwrite"] and "alpha/" in task["error"]
    assert (scenes.read_alphas("out") == original).all()
    task = server.run_task("export", overwrite=True)["task"]
    assert (task["status"], task["frames_inferred"]) == ("finished", 0)
    assert np.abs(255 - original.astype(int) - scenes.read_alphas("out")).max() <= 1


def test_single_image_is_matted_from_an_uploaded_trimap(start_server):
    server = start_server(scenes.write_image("photo.png", scenes.draw_frame(0)))
    trimap = scenes.write_trimap("trimap@7.png", scenes.draw_red_alpha(0))
    server.post_edit("set_trimap", path=server.upload_file(trimap))
    assert server.read_saved_entries()[0]["trimap"].startswith("uploads/")
    assert (server.read_frame(0, "trimap")[0] == np.asarray(Image.open(trimap))).all()
    preview, _ = server.read_frame(0, "alpha")
    assert server.run_task("export")["settings"]["exports"][0] == "alpha:png"
    assert (scenes.read_alphas("out")[0] == preview).all() and preview[20, 26] == 255


def test_high_bit_depth_footage_has_every_view_as_a_draft(start_server):
    command = ["ffmpeg", "-v", "error", "-i", "shot.mp4", "-c:v", "ffv1", "-pix_fmt", "yuv444p10"]
    subprocess.run([*command, "deep.mkv"], check=True)
    server = start_server("deep.mkv")
    server.post_edit("add_point", point=RED_CENTER)
    server.run_task("run")
    wait_until(lambda: not server.session.frames.is_writing_proxy)
    for view in ("plate", "overlay", "alpha", "trimap", "composite"):
        draft, _ = server.read_frame(9, view, lossless=False)
        assert np.abs(draft - server.read_frame(9, view)[0].astype(int)).mean() < 4
        for index in range(3):  # evicts frame 9, so that the next draft comes from the proxy
            server.read_frame(index, "plate")
