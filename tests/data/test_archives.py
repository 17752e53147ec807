import gzip
import io
import random

import pytest

from tests.data.files import BLUE, GREEN, RED, contents, survey, tar, write

MEMBERS = {"a.png": RED, "a.txt": b"red", "b.png": GREEN, "b.txt": b"green", "c.png": BLUE, "c.txt": b"blue"}
END = 1024 * len(MEMBERS)  # each has a header and one block of content


def assert_refused(folder, name, content):
    with pytest.raises(ValueError, match=f"{name} is truncated, damaged or not a tar shard"):
        survey(write(folder, {name: content}) / name)


def test_a_tar_is_refused_wherever_it_is_cut(tmp_path):
    for size in range(0, END + 512, 128):
        assert_refused(tmp_path, "cut.tar", tar(MEMBERS)[:size])


def test_nothing_is_lost_behind_a_damaged_header_or_an_end_mark(tmp_path):
    whole = tar(MEMBERS)
    assert_refused(tmp_path, "damaged.tar", whole[:4096] + b"?" * 512 + whole[4608:])
    assert_refused(tmp_path, "zeroed.tar", whole[:4096] + bytes(512) + whole[4608:])
    assert_refused(tmp_path, "joined.tar", whole + whole)


@pytest.mark.parametrize("kind", ["gz", "xz", "bz2"])
def test_a_compressed_tar_is_refused_wherever_it_is_damaged(kind, tmp_path):
    whole = tar(MEMBERS, f"w:{kind}")
    for place in range(12, len(whole) - 1, 7):
        assert_refused(tmp_path, f"cut.tar.{kind}", whole[:place])
        assert_refused(tmp_path, f"hit.tar.{kind}", whole[:place] + b"\xff\0\xff\0" + whole[place + 4 :])


def test_an_unsorted_archive_is_unpacked_a_fixed_number_of_times(tmp_path, monkeypatch):
    members = [(f"{i}.png", RED) for i in range(100)] + [(f"{i}.txt", b"red %d" % i) for i in range(100)]
    random.Random(0).shuffle(members)
    packed = gzip.compress(tar(dict(members)), compresslevel=0)
    write(tmp_path, {"0.tar.gz": packed})
    read = []

    class Counting(io.BytesIO):
        def read(self, size=-1):
            read.append(len(content := super().read(size)))
            return content

    monkeypatch.setattr(type(tmp_path), "open", lambda *_: Counting(packed))
    assert [caption for _, caption in contents(tmp_path)] == [f"red {name[:-4]}" for name, c in members if c == RED]
    assert 1 <= sum(read) / len(packed) < 3.5
