import os
import stat

import pytest

from opweld import OpweldError
from opweld.support.files import writing
from tests.helpers import posix_only


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), OpweldError)],
)
def test_a_write_that_stops_leaves_the_old_file_and_nothing_else(tmp_path, error, raised):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(raised), writing(path) as file:
        file.write(b"half")
        raise error
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@posix_only
def test_links_and_permissions_stay(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    with writing(link) as file:
        file.write(b"new")
    assert link.is_symlink() and path.read_text() == "new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@posix_only
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with writing(pipe) as file:
            file.write(b"new")
        assert reader.read() == b"new" and pipe.is_fifo()


@pytest.mark.parametrize("name", [".", "missing/file"])
def test_a_place_that_takes_no_file(tmp_path, name):
    with pytest.raises(OpweldError, match="cannot write it"), writing(tmp_path / name):
        pass
