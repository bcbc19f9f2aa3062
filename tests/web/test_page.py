"""The page in Chromium: each control with the fake model, and a whole shot with the real one."""

import io
import json
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.pipeline import scenes
from tests.web.harness import BLUE_CENTER, FRAME_COUNT, RED_CENTER, get_pixel, wait_until

SCENE_SIZE = scenes.WIDTH, scenes.HEIGHT


def project_pixel(page, point, size=SCENE_SIZE):
    """Return the page position of a frame pixel's center, when the frame is fitted."""
    box = page.locator("#viewer").bounding_box()
    origin, extent = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
    offset = (np.add(point, 0.5) - np.divide(size, 2)) * (extent / size).min()
    return tuple((origin + extent / 2 + offset).round().astype(int).tolist())


def drag_pointer(page, start, stop, size=SCENE_SIZE):
    page.mouse.move(*project_pixel(page, start, size))
    page.mouse.down()
    page.mouse.move(*project_pixel(page, stop, size))
    page.mouse.up()


def wait_for_color(page, position, expected):
    """Wait until the screen shows `expected` at the page position."""
    clip = {"x": position[0], "y": position[1], "width": 1, "height": 1}

    def read_color():
        return Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB").getpixel((0, 0))

    wait_until(lambda: list(read_color()) == list(expected))


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_frame_number(page, number):
    expect(page.locator("#frame-number")).to_have_value(str(number))


def test_tools_save_annotations_at_the_pixels_under_the_pointer(server, open_page):
    page = open_page(server.url)
    items = page.locator("#annotation-items li")
    page.mouse.click(*project_pixel(page, RED_CENTER))
    page.mouse.click(*project_pixel(page, BLUE_CENTER), button="right")
    for key, row in (("p", 50), ("e", 55), ("u", 60)):
        press_keys(page, key, "]")
        drag_pointer(page, (5, row), (30, row))
    expect(items).to_have_count(5)
    page.get_by_role("button", name="Add", exact=True).click()
    expect(page.get_by_label("Subject name")).to_have_value("subject2")
    page.get_by_label("Subject name").fill("blue disc")
    press_keys(page, "Enter")
    wait_until(lambda: "blue disc" in server.session.list_subjects())
    press_keys(page, "b")
    drag_pointer(page, (90, 58), (64, 30))
    expect(items).to_have_text([re.compile("Box 64, 30, 90, 58")])

    entries = {entry["subject"]: entry for entry in server.read_saved_entries()}
    assert entries["blue disc"]["box"] == [64, 30, 90, 58]
    first = entries["subject1"]
    assert (first["points"], first["excludes"]) == ([[26, 20]], [[77, 44]])
    assert first["strokes"] == [
        {"label": label, "radius": radius, "points": [[5, row], [30, row]]}
        for label, radius, row in (("foreground", 2, 50), ("background", 3, 55), ("unknown", 4, 60))
    ]
    press_keys(page, "End", "Control+z")
    expect_frame_number(page, 0)
    expect(items).to_have_count(0)
    press_keys(page, "Control+Shift+z")
    expect(items).to_have_count(1)


def test_zoom_shows_single_pixels_and_clicks_follow_the_pan(server, open_page):
    plate, _ = server.read_frame(0, "plate")
    page = open_page(server.url)
    x, y = project_pixel(page, (37, 20))  # on the disc's soft edge
    page.mouse.move(x, y)
    press_keys(page, "1", "+", "+", "+")
    expect(page.locator("#zoom")).to_have_text("6400%")
    for offset in (-1, 0, 1):
        wait_for_color(page, (x + 64 * offset, y), get_pixel(plate, (37 + offset, 20)))
    page.mouse.down(button="middle")
    page.mouse.move(x + 128, y + 64)
    page.mouse.up(button="middle")
    page.mouse.click(x, y)
    expect(page.locator("#annotation-items")).to_contain_text("Add 35, 19")


def test_transport_and_timeline_reach_frames_and_markers(start_server, open_page):
    def draw_two_shots(index):
        return scenes.draw_frame(index, backdrop=scenes.GRAY if index < 8 else (250, 240, 20))

    server = start_server(scenes.write_frames("plate", FRAME_COUNT, 1001, draw_two_shots))
    server.post_edit("add_point", 2, point=RED_CENTER)
    state = server.run_task("run")
    assert state["cuts"] == [8] and state["flags"]
    page = open_page(server.url)
    expect_frame_number(page, 1003)
    for key, number in (("ArrowRight", 1004), ("End", 1012), ("Shift+ArrowLeft", 1002)):
        press_keys(page, key)
        expect_frame_number(page, number)
    for label, number in (
        ("Next: cuts", 1009),
        ("Next: computed", 1012),
        ("Previous: annotations", 1003),
        ("Previous: computed", 1001),
        ("Next: flags", 1001 + state["flags"][0]["index"]),
    ):
        page.get_by_label(label).click()
        expect_frame_number(page, number)
    press_keys(page, "Home", "ArrowDown", "f", "1")
    expect_frame_number(page, 1003)

    timeline = page.locator("#timeline")
    timeline.click(position={"x": timeline.bounding_box()["width"] * 9.5 / FRAME_COUNT, "y": 8})
    expect_frame_number(page, 1010)
    wait_for_color(page, project_pixel(page, (5, 58)), (250, 240, 20))
    press_keys(page, "i")
    expect(page.locator("#frame-range")).to_contain_text(re.compile(r"1010 . 1012"))
    with page.expect_request(re.compile(r"/api/frames/11\?view=plate")):
        press_keys(page, "Space")
    expect(page.get_by_label("Play or pause")).to_have_attribute("aria-pressed", "true")
    press_keys(page, "k", "?")
    expect(page.get_by_role("dialog")).to_contain_text("UndoCtrl+Z")


def test_tabs_share_edits_and_a_reload_keeps_them(server, open_page):
    first, second = open_page(server.url), open_page(server.origin)
    assert "token" not in first.url
    first.mouse.click(*project_pixel(first, RED_CENTER))
    second.mouse.click(*project_pixel(second, BLUE_CENTER))
    for page in (first, second):
        expect(page.locator("#annotation-items li")).to_have_count(2)
    first.reload()
    expect(first.locator("#annotation-items li")).to_have_count(2)
    server.close()
    expect(first.get_by_role("alert")).to_contain_text("The server is not responding")


def test_deliver_panel_previews_exports_and_shows_names_as_text(start_server, open_page):
    name = "<img src=x onerror=alert(1)>&amp;.mp4"
    server = start_server(Path("shot.mp4").rename(name))
    server.post_edit("add_point", point=RED_CENTER)
    page = open_page(server.url)
    expect(page.locator("#footage-name")).to_have_text(name)
    subject, backdrop = project_pixel(page, RED_CENTER), project_pixel(page, BLUE_CENTER)
    press_keys(page, "d", "m")
    page.get_by_label("Magenta").click()
    wait_for_color(page, backdrop, (255, 0, 255))
    background = scenes.write_image("<b>sky.png", np.full((8, 8, 3), (1, 99, 200), np.uint8))
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="File…").click()
    chooser.value.set_files(background)
    wait_for_color(page, backdrop, (1, 99, 200))

    page.get_by_label("Choke", exact=True).fill("999")
    press_keys(page, "Enter")
    expect(page.get_by_role("alert")).to_contain_text("--choke must be from -200 to 200 pixels")
    page.get_by_label("alpha:png", exact=True).click()
    expect(page.locator("#command")).to_contain_text("--export alpha:png")
    page.get_by_role("button", name="Export", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("link", name="composite.mp4").click()
    assert Path(download.value.path()).read_bytes() == Path("out/composite.mp4").read_bytes()

    page.get_by_label("Invert").click()
    wait_for_color(page, subject, (1, 99, 200))
    page.get_by_role("button", name="Export", exact=True).click()
    page.get_by_role("button", name="Replace").click()
    expect(page.get_by_role("status").first).to_contain_text("Exported")
    assert get_pixel(scenes.read_alphas("out")[0], RED_CENTER) == 0
    assert page.locator("img, b:not(.flag b)").count() == 0


@contextmanager
def start_ui_process(footage):
    """Yield the URL that `otvm ui` prints. The process is then killed."""
    command = [sys.executable, "-m", "otvm_cli", "ui", footage, "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Open http://127.0.0.1:"), line + process.stderr.read()
            yield line.split()[1]
        finally:
            process.kill()


def test_shot_is_finished_with_the_real_model_across_a_killed_server(open_page, otvm):
    size, examples = (480, 270), scenes.ROOT / "examples"
    options = ["-v", "error", "-i", examples / "dog.mp4", "-frames:v", "6", "-s", "480x270"]
    subprocess.run(["ffmpeg", *options, "dog.mp4"], check=True)
    trimap = cv2.imread(str(examples / "dog-trimap.png"), cv2.IMREAD_GRAYSCALE)
    trimap = cv2.resize(trimap, size, interpolation=cv2.INTER_NEAREST)
    forehead, paw, wall = (205, 105), (225, 200), (440, 60)

    with start_ui_process("dog.mp4") as url:
        page = open_page(url)
        page.mouse.click(*project_pixel(page, forehead, size))
        press_keys(page, "4", "m")
        wait_for_color(page, project_pixel(page, forehead, size), (255, 255, 255))
        press_keys(page, "Enter")
        expect(page.locator("#task-status")).to_contain_text("Computed 6 frames")
        press_keys(page, "End", "3", "e", *"]" * 8)
        wait_for_color(page, project_pixel(page, wall, size), (0, 0, 0))
        expect(page.locator("#matte-status")).to_be_hidden()
        drag_pointer(page, paw, (230, 205), size)
        expect(page.locator("#annotation-role")).to_contain_text("Corrects the matte")
    page.close()

    with start_ui_process("dog.mp4") as url:
        page = open_page(url)
        press_keys(page, "d")
        for export in ("alpha:png", "alpha:mp4", "foreground:mov"):
            page.get_by_label(export, exact=True).click()
        expect(page.locator("#command")).not_to_contain_text("foreground:mov")
        page.get_by_role("button", name="Export", exact=True).click()
        expect(page.locator("#task-status")).to_contain_text("Exported")
        arguments = shlex.split(page.locator("#command").text_content())[1:]

    saved = json.loads(Path("dog_matte/annotations.json").read_text())["annotations"]
    assert [entry["frame"] for entry in saved] == [0, 5]
    alphas = scenes.read_alphas("dog_matte")
    assert alphas[0][trimap == 255].mean() > 230 and alphas[0][trimap == 0].mean() < 3
    assert (get_pixel(alphas[5], paw), get_pixel(alphas[5], forehead)) == (0, 255)
    assert otvm(*arguments, "-o", "fresh").code == 0
    assert np.abs(scenes.read_alphas("fresh") - alphas.astype(int)).max() <= 1
