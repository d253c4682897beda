import mmap

from substrate.worker.sandbox.gvisor import pages_file


def test_a_preallocated_file_has_whole_pages_of_zeros(tmp_path):
    pages_file.preallocate(tmp_path, 100 * mmap.PAGESIZE + 1)
    assert (tmp_path / pages_file.NAME).read_bytes() == bytes(100 * mmap.PAGESIZE)


def test_a_folder_that_is_gone_is_left_for_the_save_to_report(tmp_path):
    pages_file.preallocate(tmp_path / "gone", mmap.PAGESIZE)
    assert not list(tmp_path.iterdir())
