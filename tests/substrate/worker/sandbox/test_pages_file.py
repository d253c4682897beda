import mmap
import os

from substrate.worker.sandbox.gvisor import pages_file


def test_a_preallocated_file_has_whole_pages_of_zeros(tmp_path):
    pages_file.preallocate(tmp_path, 100 * mmap.PAGESIZE + 1)
    assert (tmp_path / pages_file.NAME).read_bytes() == bytes(100 * mmap.PAGESIZE)


def test_a_folder_that_is_gone_is_left_for_the_save_to_report(tmp_path):
    pages_file.preallocate(tmp_path / "gone", mmap.PAGESIZE)
    assert not list(tmp_path.iterdir())


def test_the_zeros_that_follow_the_pages_do_not_count_as_written(tmp_path):
    pages_file.preallocate(tmp_path, 64 << 20)
    with open(tmp_path / pages_file.NAME, "r+b") as file:
        file.write(os.urandom(1 << 20))
    assert 0 < pages_file.written_bytes(tmp_path) < 8 << 20 < pages_file.size(tmp_path)
