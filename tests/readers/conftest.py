"""Studies of phantom images, and simulated readers who look up the ground truth in the study directory."""

import shutil
from contextlib import ExitStack

import cv2
import pytest
from fastapi.testclient import TestClient

from endosynth import readers
from endosynth.data.dataset import Dataset, DatasetInfo, write_png
from endosynth.data.phantom import write_phantom
from endosynth.io.records import read_record
from endosynth.readers.design import GRID_TILE_COUNT, SECRETS_FILE, ReaderStudy, Secrets, get_image_path
from endosynth.readers.server.app import open_application


@pytest.fixture(scope="session")
def write_generated_set(tmp_path_factory, phantom):
    """A function that writes other phantom patients as a generator's output, with a different size and border."""
    others = write_phantom(tmp_path_factory.mktemp("others") / "data", patients=20, frames=2, size=96, seed=1)

    def write_images(directory, generator="diffusion", trained_on=None, origin="synthetic", source="", lineage=()):
        for index, name in enumerate(others.table["file_name"]):
            frame = cv2.resize(others.read_image(index), (80, 80), interpolation=cv2.INTER_AREA)[6:-6]
            frame[-18:, :18] = 0  # a scope-position inset
            write_png(directory / name, frame)
        if trained_on is None:
            trained_on = phantom.split("train").get_fingerprints()
        info = DatasetInfo(
            classes=others.info.classes, trained_on=trained_on, lineage=lineage, made_by={"generator": generator}
        )
        table = others.table.assign(origin=origin, source=source, mask_file_name="")
        return Dataset.create(directory, info, table).root

    return write_images


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory, write_generated_set):
    return write_generated_set(tmp_path_factory.mktemp("generated"))


@pytest.fixture(scope="session")
def study_templates():
    """The directories of unanswered studies, by their options."""
    return {}


@pytest.fixture
def create_study(tmp_path, tmp_path_factory, study_templates, phantom, synthetic):
    """A function from the options of `create` to a new study directory. Each study is built once, and then copied."""

    def copy_study(per_class=3, **options):
        key = repr((per_class, sorted(options.items())))
        if key not in study_templates:
            directory = tmp_path_factory.mktemp("template") / "study"
            readers.create(phantom.root, directory, synthetic=synthetic, per_class=per_class, **options)
            study_templates[key] = directory
        return shutil.copytree(study_templates[key], tmp_path / "study")

    return copy_study


class ServedStudy:
    """An HTTP client of a study that is served in this process."""

    def __init__(self, directory, client):
        self.directory = directory
        self.client = client
        self.study = ReaderStudy.open(directory)
        self.secrets = read_record(directory / SECRETS_FILE, Secrets)
        self.items_by_content = {get_image_path(directory, item.id).read_bytes(): item for item in self.study.items}

    def enroll_reader(self, experience="Under 5 years", role="Other"):
        enrollment = {"consent": True, "role": role, "experience": experience}
        return "/read/" + self.client.post(self.secrets.invitation_path, json=enrollment).json()["token"]

    def get_state(self, link):
        return self.client.get(f"{link}/state").json()

    def get_items(self, link, screen):
        tiles = range(GRID_TILE_COUNT if self.study.design.layout == "grid" else 1)
        return [self.items_by_content[self.client.get(f"{link}/image/{screen}/{tile}").content] for tile in tiles]

    def get_organizer_page(self):
        return self.client.get(self.secrets.organizer_path).text

    def download_answers(self):
        return self.client.get(f"{self.secrets.organizer_path}/answers.csv").content

    def answer_screens(self, link, choose_answer=lambda item: item.truth, stop=None, **fields):
        """Answer every open screen before the index `stop`, and return the items on them."""
        state = self.get_state(link)
        answered_items = []
        for screen in range(state["screen"], stop or state["screens"]):
            items = self.get_items(link, screen)
            answer = {"screen": screen, "answers": [choose_answer(item) for item in items], **fields}
            self.client.post(f"{link}/answer", json=answer).raise_for_status()
            answered_items += items
        return answered_items


@pytest.fixture
def serve_study():
    """A function from a study directory to a `ServedStudy`."""
    with ExitStack() as stack:

        def open_client(directory):
            app = stack.enter_context(open_application(directory))
            return ServedStudy(directory, stack.enter_context(TestClient(app)))

        yield open_client
