from pathlib import PurePosixPath

from endosynth.io.file_tree import FileTree
from endosynth.io.path_resolver import PathResolver


class CountingSet(set):
    lookup_count = 0

    def __contains__(self, value):
        self.lookup_count += 1
        return super().__contains__(value)


def test_resolve_does_not_scan_files_with_same_name(tmp_path):
    files = tuple(PurePosixPath(f"p{index}/images/1.png") for index in range(200))
    resolver = PathResolver(FileTree(tmp_path, files))
    candidates = CountingSet(tmp_path / file for file in files)
    for reference in ("P7/images/1", "C:\\study\\p7\\images\\1.png"):
        assert resolver.resolve(reference, PurePosixPath("a.csv"), candidates) == tmp_path / files[7]
    assert candidates.lookup_count < 10
