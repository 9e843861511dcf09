import errno
from pathlib import Path

import pytest

from endosynth.io.dicom import DicomFile, is_dicom
from endosynth.io.images import InvalidFileError


class UnreadablePath(Path):
    """File permissions do not apply to the root user, who may run the tests."""

    def open(self, *args, **kwargs):
        raise PermissionError(errno.EACCES, "Permission denied")


def test_unreadable_file_without_suffix_is_reported_as_invalid(tmp_path):
    path = tmp_path / "00001"
    path.touch()
    assert not is_dicom(path)
    assert is_dicom(UnreadablePath(path))
    with pytest.raises(InvalidFileError, match=r"00001 cannot be read \(Permission denied\)"):
        DicomFile(UnreadablePath(path), path.name)
