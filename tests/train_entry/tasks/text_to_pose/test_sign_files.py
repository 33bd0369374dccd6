import io
import json
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pose_format import Pose
from pose_format.numpy import NumPyPoseBody
from pose_format.pose_header import PoseHeader, PoseHeaderComponent, PoseHeaderDimensions

from train_entry import InputError
from train_entry.storage import Location
from train_entry.tasks.text_to_pose.frames import parse_skeletons
from train_entry.tasks.text_to_pose.reading import Reader
from train_entry.tasks.text_to_pose.spec import PoseData

ROWS = [{"text": "a b", "gloss": "A", "pose": [[1, 2], [3, 4]]}, {"text": "é", "gloss": "É", "pose": [[5, 6]]}]
EXPECTED = [(row["text"].split(), [row["gloss"]], row["pose"]) for row in ROWS]


def reader(wanted=("gloss", "pose"), labelled=True, **keys):
    return Reader(PoseData(train="unused", **keys), list(wanted), labelled, None)


def parallel(folder, wanted=("pose",), **names):
    return list(reader(wanted).read({field: Location(f"{folder}/{name}") for field, name in names.items()}))


def contents(examples):
    return [(each.words, each.glosses, each.pose.tolist()) for each in examples]


def pose_bytes(points, confidence=None, names=None):
    """`points` is (frames, people, points, 2)."""
    points = np.array(points, np.float32)
    confidence = np.ones(points.shape[:3]) if confidence is None else np.array(confidence, np.float32)
    names = names or [f"p{n}" for n in range(points.shape[2])]
    header = PoseHeader(0.2, PoseHeaderDimensions(9, 9), [PoseHeaderComponent("hand", names, [], [], "XYC")])
    Pose(header, NumPyPoseBody(25, points, confidence)).write(file := io.BytesIO())
    return file.getvalue()


def write_poses(folder, names):
    for value, name in enumerate(names):
        Location(f"{folder}/{name}.pose").write(pose_bytes([[[[value, 0]]]]))


def read_one(folder, content):
    (folder / "text").write_text("a")
    (folder / "a.pose").write_bytes(content)
    return parallel(folder, text="text", pose="a.pose")[0].pose.tolist()


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_files_as_people_save_them(tmp_path, encoding, end):
    lines = {"text": ["a b ", "é"], "gloss": ["A", "É\t"], "pose": ["1 2 0\t3 4 0.5 ", "5.0 6e0 0"]}
    for name, each in (lines | {"all": map(json.dumps, ROWS)}).items():
        (tmp_path / name).write_bytes(end.join([*each, " ", "", ""]).encode(encoding))
    assert contents(reader(pose_dim=2).read({name: Location(f"{tmp_path}/{name}") for name in lines})) == EXPECTED
    assert contents(reader().read(Location(f"{tmp_path}/all"))) == EXPECTED


def test_parquet_and_json_arrays(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "b.json").write_text(json.dumps(ROWS, indent=2), "utf-8-sig")
    assert contents(reader().read(Location(f"{tmp_path}/*"))) == 2 * EXPECTED


def test_blank_lines_keep_their_places_only_for_predictions(tmp_path):
    (tmp_path / "text").write_text("a\n\n\nb\n\n")
    paths = dict.fromkeys(("text", "gloss"), Location(f"{tmp_path}/text"))
    assert [each.row.line for each in reader(["gloss"]).read(paths)] == [1, 4]
    assert [each.words for each in reader(labelled=False).read(paths["text"])] == [["a"], [], [], ["b"]]


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        (tmp_path / "a.jsonl").write_text(rows * (json.dumps(ROWS[0] | {"note": 20_000 * "x"}) + "\n"))
        tracemalloc.start()
        try:
            assert sum(1 for _ in reader().read(Location(f"{tmp_path}/a.jsonl"))) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) + 2_000_000 > peak(1000)


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-(2.0**100), 2.0**100, width=32)),
    st.sampled_from([" ", "  ", "\t"]),
    st.sampled_from(["{!r}", "{:.9e}", "{:+.9G}"]),
)
def test_skeletons_are_read_back_however_their_numbers_are_written(pose, space, style):
    numbers = [value for index, frame in enumerate(pose.tolist()) for value in (*frame, index / len(pose))]
    line = space.join(map(style.format, numbers)) + space
    np.testing.assert_array_equal(parse_skeletons(line, pose.shape[1], "f:1"), pose)


@given(st.lists(st.sampled_from(["0", "1", ".5", "-2", "1e99", "nan", "inf", "1,5", "x"]), max_size=6))
def test_any_line_gives_its_own_finite_numbers_or_a_message(words):
    try:
        pose = parse_skeletons(" ".join(words), 1, "f:1")
    except InputError as error:
        assert str(error).startswith("f:1: ")
    else:
        assert np.isfinite(pose).all() and pose[:, 0].tolist() == list(map(float, words[::2]))


@pytest.mark.parametrize("names", [["a", "b", "c"], [f"clip{n}" for n in range(1, 12)], ["007", "012", "100"]])
def test_pose_files_follow_the_lines(tmp_path, names):
    write_poses(tmp_path, names)
    (tmp_path / "text").write_text("\n".join(names))
    found = contents(parallel(tmp_path, text="text", pose="*.pose"))
    assert found == [([name], None, [[value, 0]]) for value, name in enumerate(names)]


def test_an_unclear_order_is_refused_unless_each_text_has_a_file_of_the_same_name(tmp_path):
    write_poses(tmp_path, ["9", "20"])
    for name, text in {"text": "a\nb", "9.txt": "nine", "20.txt": "twenty"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"20\.pose comes before 9\.pose as text"):
        parallel(tmp_path, text="text", pose="*.pose")
    found = contents(parallel(tmp_path, text="*.txt", pose="*.pose"))
    assert found == [(["twenty"], None, [[1, 0]]), (["nine"], None, [[0, 0]])]


@pytest.mark.parametrize(("text", "message"), [("a", r"b\.pose: this file has no"), ("a\nb\nc", "has only 2 files")])
def test_a_count_of_files_that_differs_is_refused(tmp_path, text, message):
    write_poses(tmp_path, "ab")
    (tmp_path / "text").write_text(text)
    with pytest.raises(InputError, match=message):
        parallel(tmp_path, text="text", pose="*.pose")


def test_a_table_names_its_pose_files(tmp_path):
    write_poses(tmp_path, ["x/a", "y/a", "y/7", "y/unused"])
    (tmp_path / "t.csv").write_text("text,gloss,pose\nb,B,7\nc,C,poses\\y\\a.pose\nd,D,x/a\n")
    found = contents(parallel(tmp_path, ["gloss", "pose"], text="t.csv", pose="*/*.pose"))
    assert found == [(["b"], ["B"], [[2, 0]]), (["c"], ["C"], [[1, 0]]), (["d"], ["D"], [[0, 0]])]
    for name, message in {"a": "Write its folder too", "z.pose": r"t\.jsonl:1: .* matches no file 'z\.pose'"}.items():
        (tmp_path / "t.jsonl").write_text(json.dumps({"text": "a", "pose": name}))
        with pytest.raises(InputError, match=message):
            parallel(tmp_path, text="t.jsonl", pose="*/*.pose")
    with pytest.raises(InputError, match=r"Name those files too"):
        list(reader(["pose"]).read(Location(f"{tmp_path}/t.jsonl")))


def test_missing_points_are_interpolated(tmp_path, messages):
    points = [[[[0, 0], [7, 7]]], [[[2, 4], [7, 7]]], [[[np.nan, 0], [7, 7]]], [[[4, 8], [7, 7]]]]
    found = read_one(tmp_path, pose_bytes(points, [[[0, 0]], [[1, 0]], [[1, 0]], [[0.1, 0]]]))
    assert found == [[2, 4, 0, 0], [2, 4, 0, 0], [3, 6, 0, 0], [4, 8, 0, 0]]
    assert "has missing points" in messages.text
    with pytest.raises(InputError, match="no point was detected"):
        read_one(tmp_path, pose_bytes(points, np.zeros((4, 1, 2))))


def test_of_several_people_the_clearest_is_read(tmp_path, messages):
    assert read_one(tmp_path, pose_bytes([[[[1, 1]], [[2, 2]]]], [[[0.2], [0.9]]])) == [[2, 2]]
    assert "has several people" in messages.text


def test_files_with_other_points_are_refused(tmp_path):
    (tmp_path / "text").write_text("a\nb")
    for name in ("nose", "wrist"):
        (tmp_path / f"{name}.pose").write_bytes(pose_bytes([[[[1, 1]]]], names=[name]))
    with pytest.raises(InputError, match=r"wrist\.pose has other points than .*nose\.pose"):
        parallel(tmp_path, text="text", pose="*.pose")


@pytest.mark.parametrize("version", [0.1, 0.2])
def test_a_pose_file_cut_anywhere_is_refused(tmp_path, version):
    content = pose_bytes([[[[1, 2]]], [[[3, 4]]]])
    if version == 0.1:
        content = struct.pack("<f", 0.1) + content[4:-34] + struct.pack("<HHH", 25, 2, 1) + content[-24:]
    assert read_one(tmp_path, content) == [[1, 2], [3, 4]]
    for size in range(len(content)):
        with pytest.raises(InputError, match=r"a\.pose is not a whole \.pose file"):
            read_one(tmp_path, content[:size])


@pytest.mark.parametrize(
    ("frames", "people", "message"), [(2**32 - 1, 1, "4,294,967,295 frames"), (10_000, 65_535, "not a whole")]
)
def test_a_header_that_claims_a_huge_size_is_refused(tmp_path, frames, people, message):
    content = pose_bytes([[[[1, 2]]]])
    with pytest.raises(InputError, match=message):
        read_one(tmp_path, content[:-18] + struct.pack("<IH", frames, people) + content[-12:])


def test_pose_files_need_the_extra_and_no_framework(tmp_path, monkeypatch):
    read_one(tmp_path, pose_bytes([[[[1, 2]]]]))
    script = (
        "import sys; from train_entry.storage import Location;"
        "from train_entry.tasks.text_to_pose.pose_files import PoseFileReader;"
        "PoseFileReader().read(Location(sys.argv[1])); print({'torch', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.pose"], text=True) == "set()\n"
    monkeypatch.setitem(sys.modules, "pose_format", None)
    with pytest.raises(InputError, match=r"\.\[pose\]"):
        parallel(tmp_path, text="text", pose="a.pose")
