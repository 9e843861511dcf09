"""The readers' and the organizer's pages in real Chromium, with simulated readers.

All tests share one browser and one server. The pages run on a fake clock, so no test depends on real time.
Set SCREENSHOTS to a directory to save screenshots of the pages.
"""

import csv
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from endosynth.io.records import read_record
from endosynth.readers import analyze
from endosynth.readers.design import SECRETS_FILE, ReaderStudy, Secrets, get_image_path
from endosynth.readers.server.app import open_application
from endosynth.readers.store import AnswerStore, EventKind

pytestmark = pytest.mark.slow

TOUCH_SCREEN = {"is_mobile": True, "has_touch": True}
DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "portrait": {"viewport": {"width": 375, "height": 600}, **TOUCH_SCREEN},
    "landscape": {"viewport": {"width": 667, "height": 330}, **TOUCH_SCREEN},
}
GRID = {"design": "grid", "per_class": 9, "confidence": True}
RATED = {"design": "three-way", "per_class": 2, "confidence": True, "ratings": ["texture"], "notes": True}
TIMED = {"time_limit": 600}
INPUT_DELAY_MS = 600
REQUEST_TIMEOUT_MS = 12_000
POLL_INTERVAL_MS = 30
MAX_POLL_COUNT = 500
HTML_NOTE = '=<img src=x onerror="document.title=1"> waxy, 3 folds'

# Records when the page schedules the end of its input lock.
INSTRUMENTATION_SCRIPT = f"""
const originalSetTimeout = window.setTimeout;
window.setTimeout = (callback, delay) => {{
  if (delay === {INPUT_DELAY_MS}) window.isUnlockScheduled = true;
  return originalSetTimeout(callback, delay);
}};
"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.fail("Chromium is not on PATH. Install it; on Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def server():
    """A loopback server in a thread. It forwards requests to `server.app`, which each test replaces."""
    with socket.create_server(("127.0.0.1", 0)) as server_socket, ThreadPoolExecutor(1) as pool:
        handle = SimpleNamespace(app=None, url=f"http://127.0.0.1:{server_socket.getsockname()[1]}")

        async def forward_request(scope, receive, send):
            await handle.app(scope, receive, send)

        config = uvicorn.Config(forward_request, lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        uvicorn_server = uvicorn.Server(config)
        pool.submit(uvicorn_server.run, [server_socket])
        yield handle
        uvicorn_server.should_exit = True


class StudyBrowser:
    """One browser profile with one study. It fails the test on a script error or a request to another origin."""

    def __init__(self, context, directory, base_url):
        secrets = read_record(directory / SECRETS_FILE, Secrets)
        self.context = context
        self.directory = directory
        self.study = ReaderStudy.open(directory)
        self.invitation_url = base_url + secrets.invitation_path
        self.organizer_url = base_url + secrets.organizer_path
        self.errors = []
        self.request_urls = []
        context.on("weberror", lambda error: self.errors.append(error.error))
        context.on("request", lambda request: self.request_urls.append(request.url))
        context.clock.install(time=0)
        context.clock.pause_at(3600)
        context.add_init_script(INSTRUMENTATION_SCRIPT)
        self.page = context.new_page()

    def intercept_once(self, pattern, handler):
        self.page.route(pattern, handler, times=1)

    def fill_enrollment_form(self):
        self.page.get_by_label("Surgeon").check()
        self.page.get_by_label("Over 10 years").check()
        self.page.get_by_label("agree to take part").check()

    def enroll(self):
        self.page.goto(self.invitation_url)
        self.fill_enrollment_form()
        self.click("Start")
        self.page.wait_for_url("**/read/*")
        self.wait_for_input()

    def click(self, name):
        self.page.get_by_role("button", name=name).click()

    def wait_for_render(self):
        """Wait until a screen is rendered, and its input is still locked."""
        for _ in range(MAX_POLL_COUNT):  # `wait_for_function` would poll on the paused clock
            if self.page.evaluate("window.isUnlockScheduled"):
                break
            self.page.wait_for_timeout(POLL_INTERVAL_MS)
        else:
            pytest.fail("The page did not render a screen.")
        self.page.evaluate("window.isUnlockScheduled = false")

    def wait_for_input(self):
        self.wait_for_render()
        self.advance_clock(INPUT_DELAY_MS)

    def advance_clock(self, milliseconds):
        self.context.clock.run_for(milliseconds)

    def press(self, key):
        """Press a key that leads to another screen, and wait until that screen accepts input."""
        self.page.keyboard.press(key)
        self.wait_for_input()

    def expect_screen(self, number):
        expect(self.page.locator("#count")).to_contain_text(f" {number} of ")

    def read_records(self):
        with closing(AnswerStore(self.directory, read_only=True)) as store:
            return store.read_records()

    def read_answers(self, field="answers"):
        return [answer[field] for answer in self.read_records()[0].answers]

    def get_truths(self, screen):
        truths = {item.id: item.truth for item in self.study.items}
        return [truths[image_id] for image_id in self.read_records()[0].reader.screens[screen]]

    def save_screenshot(self, name, **options):
        if directory := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(directory) / f"{name}.png", **options)

    def assert_no_horizontal_overflow(self):
        assert self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]


@pytest.fixture
def open_study(browser, server, create_study):
    """A function from a device name and the options of `create` to a `StudyBrowser`."""
    with ExitStack() as stack:
        sessions = []

        def open_browser(device="desktop", **options):
            directory = create_study(**options)
            server.app = stack.enter_context(open_application(directory))
            context = stack.enter_context(browser.new_context(**DEVICES[device]))
            sessions.append(StudyBrowser(context, directory, server.url))
            return sessions[-1]

        yield open_browser
    for session in sessions:
        assert not session.errors
        assert all(url.removeprefix("blob:").startswith((server.url, "data:")) for url in session.request_urls)


def drop_response(route):
    route.fetch()  # the server handles the request
    route.abort("connectionreset")


def stall_request(route):
    pass


def test_binary_study_stores_answers_to_displayed_images(open_study):
    session = open_study()
    page = session.page
    responses = {}
    page.on("response", lambda response: responses.update({response.url.partition("/image/")[2]: response}))
    session.enroll()
    truths = {get_image_path(session.directory, item.id).read_bytes(): item.truth for item in session.study.items}
    for screen in range(6):
        expect(page.locator(".viewport img")).to_be_visible()
        content = page.request.get(responses[f"{screen}/0"].url).body()
        session.press(truths[content][0])
    expect(page.get_by_role("heading", name="Thank you")).to_be_visible()
    assert analyze(session.directory).confusion == [[3, 0], [0, 3]]


def test_rated_study_keeps_note_as_text_in_results_and_download(open_study):
    session = open_study(**RATED)
    page = session.page
    session.enroll()
    for screen in range(6):
        page.keyboard.type(session.get_truths(screen)[0][0] + "42")
        page.get_by_label("What gave it away?").fill(HTML_NOTE)
        page.keyboard.press("Tab")
        session.press("Enter")
    page.goto(session.organizer_url)
    expect(page.locator("q").first).to_have_text(HTML_NOTE)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all answers").click()
    with download.value.path().open(encoding="utf-8-sig") as file:
        rows = [(row["confidence"], row["rating_texture"], row["note"]) for row in csv.DictReader(file)]
    assert rows == [("4", "2", "'" + HTML_NOTE)] * 6


@pytest.mark.parametrize(("device", "options"), [("portrait", {}), ("landscape", {}), ("landscape", GRID)])
def test_images_and_answer_buttons_fit_phone_viewport(open_study, device, options):
    session = open_study(device, **options)
    session.enroll()
    session.save_screenshot(f"{session.study.design.layout}-{device}")
    expect(session.page.locator(".stage")).to_be_in_viewport(ratio=1)
    expect(session.page.get_by_role("button", name="Next" if options else "Synthetic")).to_be_in_viewport(ratio=1)
    session.assert_no_horizontal_overflow()


def test_single_image_can_be_enlarged(open_study):
    session = open_study("portrait")
    session.enroll()
    image = session.page.locator(".viewport img")
    image.tap()
    assert session.page.locator("#zoom img").bounding_box()["width"] > 1.5 * image.bounding_box()["width"]


def test_enlarging_grid_tile_does_not_select_it(open_study):
    session = open_study("portrait", **GRID)
    page = session.page
    session.enroll()
    page.get_by_role("button", name="Enlarge image 5").tap()
    expect(page.locator("#zoom img")).to_have_attribute("src", page.get_by_alt_text("Image 5").get_attribute("src"))
    assert page.locator("#zoom img").bounding_box()["width"] == page.viewport_size["width"]
    session.click("Close")
    expect(page.locator(".tile :checked")).to_have_count(0)


def test_undo_replaces_last_answer(open_study):
    session = open_study()
    session.enroll()
    session.press("r")
    session.press("r")
    session.click("Undo last answer")
    session.wait_for_input()
    session.expect_screen(2)
    expect(session.page.locator("#undo")).to_be_hidden()
    session.press("s")
    assert session.read_answers() == [["real"], ["synthetic"]]


@pytest.mark.parametrize("key", ["r", "Enter"])
def test_second_key_press_does_not_answer_next_screen(open_study, key):
    session = open_study()
    real_button = session.page.get_by_role("button", name="Real")
    session.enroll()
    real_button.press(key)
    session.wait_for_render()
    session.advance_clock(200)
    real_button.press(key)
    session.advance_clock(INPUT_DELAY_MS)
    session.press("s")
    assert session.read_answers() == [["real"], ["synthetic"]]


def test_second_tap_does_not_answer_next_screen(open_study):
    session = open_study("portrait")
    real_button = session.page.get_by_role("button", name="Real")
    session.enroll()
    real_button.tap()
    session.wait_for_render()
    session.advance_clock(450)
    real_button.tap()
    session.advance_clock(INPUT_DELAY_MS)
    session.press("s")
    assert session.read_answers() == [["real"], ["synthetic"]]


def test_empty_grid_requires_confirmation(open_study):
    session = open_study(**GRID)
    session.enroll()
    session.page.get_by_role("radio", name="3").click()
    session.press("Enter")
    session.save_screenshot("empty-grid")
    session.page.keyboard.press("Enter")  # the default is "Go back"
    expect(session.page.locator("#empty-grid")).to_be_hidden()
    assert session.read_answers() == []
    session.press("Enter")
    session.click("None is real")
    session.expect_screen(2)
    assert session.read_answers() == [["synthetic"] * 9]


def test_digit_sets_focused_rating(open_study):
    session = open_study(**RATED)
    session.enroll()
    session.page.locator("[name='rating texture']").first.click()
    session.page.keyboard.type("54")
    expect(session.page.locator("[name='rating texture']:checked")).to_have_value("4")
    expect(session.page.locator("[name='confidence']:checked")).to_have_count(0)


def test_digit_selects_tile_after_confidence_click(open_study):
    session = open_study(**GRID)
    session.enroll()
    session.page.get_by_role("radio", name="5").click()
    session.page.keyboard.type("27")
    session.press("Enter")
    assert session.read_answers("confidence") == [5]
    assert [tile for tile, answer in enumerate(session.read_answers()[0], start=1) if answer == "real"] == [2, 7]


def test_returning_reader_resumes_without_start_button(open_study):
    session = open_study()
    session.enroll()
    session.press("r")
    session.page.goto(session.invitation_url)
    expect(session.page.get_by_role("link", name="Continue")).to_be_visible()
    expect(session.page.get_by_role("button", name="Start")).to_be_hidden()
    session.page.get_by_role("link", name="Continue").click()
    session.expect_screen(2)


def test_different_person_can_enroll_in_same_browser(open_study):
    session = open_study()
    session.enroll()
    session.page.goto(session.invitation_url)
    session.click("I am a different person")
    session.fill_enrollment_form()
    session.click("Start")
    session.expect_screen(1)
    assert len(session.read_records()) == 2


def test_repeated_start_after_lost_response_enrolls_one_reader(open_study):
    session = open_study()
    session.page.goto(session.invitation_url)
    session.fill_enrollment_form()
    session.intercept_once("**/join/*", drop_response)
    session.click("Start")
    expect(session.page.get_by_role("alert")).to_contain_text("cannot be reached")
    session.click("Start")
    session.expect_screen(1)
    assert len(session.read_records()) == 1


@pytest.mark.parametrize(
    ("pattern", "message"), [("**/answer", "not saved yet"), ("**/image/2/0", "The study cannot be reached")]
)
def test_stalled_request_times_out_and_can_be_retried(open_study, pattern, message):
    session = open_study()
    page = session.page
    session.enroll()
    is_image = "image" in pattern
    if not is_image:
        session.press("r")
    session.intercept_once(pattern, stall_request)
    with page.expect_request(pattern):
        if is_image:
            session.press("r")  # starts to preload the third image
        page.keyboard.press("s")
    session.expect_screen(3 if is_image else 2)
    session.advance_clock(REQUEST_TIMEOUT_MS)
    expect(page.get_by_role("alert")).to_contain_text(message)
    session.save_screenshot("timeout")
    session.press("Enter")
    expect(page.locator(".viewport img")).to_be_visible()
    assert session.read_answers() == [["real"], ["synthetic"]]


def test_timed_image_is_hidden_after_time_limit(open_study):
    session = open_study(**TIMED)
    page = session.page
    session.enroll()
    expect(page.locator(".viewport img")).to_have_count(0)
    session.press("Space")
    page.keyboard.press("z")
    expect(page.locator("#zoom img")).to_be_visible()
    session.context.clock.fast_forward(600_000)
    expect(page.get_by_text("Time is up")).to_be_visible()
    expect(page.locator("img[src]")).to_have_count(0)


def test_timed_image_is_revealed_again_after_lost_response(open_study):
    session = open_study(time_limit=0.5)
    page = session.page
    session.enroll()
    session.intercept_once("**/reveal", drop_response)
    page.keyboard.press("Space")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.wait_for_timeout(500)  # the time limit passes on the server
    page.reload()
    session.wait_for_input()
    page.keyboard.press("r")  # ignored, because no image was displayed
    session.click("Show for 0.5 s")
    session.wait_for_render()
    expect(page.locator(".viewport img")).to_be_visible()
    session.advance_clock(INPUT_DELAY_MS)
    session.press("s")
    assert session.read_answers() == [["synthetic"]]
    caveats = analyze(session.directory, include_unfinished=True).caveats
    assert "Timed screens revealed again after an interruption: 1." in caveats


def test_stale_tab_reports_that_its_answer_was_not_counted(open_study):
    session = open_study()
    session.enroll()
    session.page.request.post(f"{session.page.url}/answer", data={"screen": 0, "answers": ["real"]})  # another device
    session.press("s")
    expect(session.page.get_by_role("alert")).to_contain_text("was not counted")
    session.save_screenshot("conflict")
    session.expect_screen(2)
    (record,) = session.read_records()
    assert session.read_answers() == [["real"]]
    assert [event.content["answers"] for event in record.events if event.kind == EventKind.REJECTED] == [["synthetic"]]


def test_reading_time_survives_reload(open_study):
    session = open_study()
    session.enroll()
    session.advance_clock(5000)
    session.page.reload()
    session.wait_for_input()
    session.advance_clock(2000)
    session.press("r")
    assert session.read_answers("seconds") == [pytest.approx(7 + 2 * INPUT_DELAY_MS / 1000, abs=0.1)]


def test_organizer_sees_progress_first_on_phone(open_study):
    session = open_study("portrait")
    session.enroll()
    session.press("r")
    session.page.goto(session.organizer_url)
    card = session.page.get_by_role("region", name="reader-001")
    expect(card).to_be_in_viewport(ratio=1)
    expect(card).to_contain_text("1 of 6")
    expect(card.locator("time")).to_have_count(2)
    session.assert_no_horizontal_overflow()


def test_organizer_excludes_and_readmits_reader_with_reasons(open_study):
    session = open_study("portrait")
    page = session.page
    session.enroll()
    page.goto(session.organizer_url)
    card = page.get_by_role("region", name="reader-001")
    for action, reason, status in [("Exclude", "My trial run", "excluded"), ("Readmit", HTML_NOTE, "unfinished")]:
        card.get_by_text(f"{action}…").tap()
        card.get_by_label("Reason").fill(reason)
        session.click(f"{action} reader-001")
        expect(card.get_by_role("heading")).to_contain_text(status)
    expect(card).to_contain_text("My trial run")
    expect(card).to_contain_text(HTML_NOTE)
