import pytest

from endosynth import InputError, annotate
from endosynth.annotation.prompt_table import PromptTable
from endosynth.annotation.prompts import Prompt
from endosynth.data.dataset import Dataset

MULTI_OBJECT_TABLE = """\
file,label,object_id,left,top,right,bottom,x,y
0000,tool,1,24,24,48,48,,
0000,tool,1,,,,,36,36
0000,polyp,,0,0,72,72,,
0000,background,,,,,,96,0
0001,normal,,,,,,,
0002,polyp,,,,,,,
"""


@pytest.mark.parametrize(
    "text",
    [
        "file,label,xmin,ymin,xmax,ymax\n0000.png,polyp,12,24,48,72\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\nimages/0000.png,96,96,polyp,12,24,48,72\n",
        "\ufeffMy boxes;;\r\n\r\nImage;Top (px);Left (px);Bottom;Right;Class\r\n0000.PNG;24,0;12,0;72;48; polyp \r\n",
        "file\tlabel\tx1\ty1\tx2\ty2\n0000\tpolyp\t0.125\t0.25\t0.5\t0.75\n",
    ],
)
def test_prompt_table_reads_common_formats(write_unmasked, tmp_path, text):
    (tmp_path / "boxes.csv").write_text(text, encoding="utf-8")
    prompts = PromptTable.read(tmp_path / "boxes.csv").get_prompts(write_unmasked({}), None)
    assert prompts == {0: [Prompt("polyp", (0.125, 0.25, 0.5, 0.75))]}


@pytest.fixture
def multi_object_dataset(write_unmasked, sam_prompts, tmp_path):
    (tmp_path / "prompts.csv").write_text(MULTI_OBJECT_TABLE)
    result = annotate(write_unmasked({}, {}, {}).root, tmp_path / "out", prompts=tmp_path / "prompts.csv")
    return Dataset.open(result.path)


@pytest.mark.usefixtures("multi_object_dataset")
def test_prompt_table_merges_rows_by_object_and_shares_background_points(sam_prompts):
    assert [prompt.points for prompt in sam_prompts] == [((0.375, 0.375, True), (1, 0, False)), ((1, 0, False),)]


def test_small_objects_cover_large_objects(multi_object_dataset):
    assert multi_object_dataset.info.mask_classes == ("background", "tool", "polyp")
    assert list(multi_object_dataset.read_mask(0).diagonal()[[30, 60, 90]]) == [1, 2, 0]


def test_row_without_coordinates_gives_empty_mask_only_for_negative_label(multi_object_dataset):
    assert list(multi_object_dataset.table["mask_origin"]) == ["model-labelled", "from-label", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x,y,w,h\n0000,1,2,3,4", "needs a column `file`"),
        ("a,b\n1,2", "needs a column `file`"),
        ("file,x,y", "contains no box or point"),
        ("file,x,y\n0000,nan,2\n0000,3,", "(?s)line 2: the x coordinate is 'nan'.*line 3: the y coordinate is ''"),
        ("file,x,y\n0009,5,5\n0000,500,5", "(?s)line 2: there is no image.*line 3: .* outside 0000, which is 96x96"),
        ("file,xmin,ymin,xmax,ymax\n0000,50,50,20,20", "ends before it starts"),
        ("file,label,x,y\n0000,a,5,5\n0000,b,9,9\n0000,,7,7", "has no label"),
    ],
)
def test_annotate_rejects_invalid_prompt_table(write_unmasked, tmp_path, text, message):
    (tmp_path / "prompts.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        annotate(write_unmasked({}).root, tmp_path / "out", prompts=tmp_path / "prompts.csv")
