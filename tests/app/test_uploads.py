"""The names, limits and lifetime of uploaded files."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from edge_runtime.core.errors import InputError, OutputError
from spadmap.app.uploads import MAX_FILE_COUNT, DeclaredFile, UploadStore


@pytest.fixture
def store(tmp_path):
    store = UploadStore(tmp_path / "uploads")
    yield store
    store.close()


def declare_files(*paths, size=2):
    return [DeclaredFile(path=path, size=size) for path in paths]


def send_chunks(upload, index, *chunks):
    async def iter_chunks():
        for chunk in chunks:
            yield chunk

    with ThreadPoolExecutor(1) as executor:  # Playwright may have left an event loop in this thread
        executor.submit(asyncio.run, upload.receive_file(index, iter_chunks())).result()


@pytest.mark.parametrize(
    "path", ["../a.tif", "card/../../a.tif", "/a.tif", "card//a.tif", "./a.tif", "a/" * 20 + "a.tif", "é" * 200]
)
def test_path_that_is_not_plain_and_relative_is_refused(store, path):
    with pytest.raises(InputError, match=r"not a relative path|too long"):
        store.create_upload(declare_files(path))


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [
        ("DCIM/0001SET/000/IMG_0001_1.tif", "DCIM/0001SET/000/IMG_0001_1.tif"),
        ("Vuelo 12:30/viña.tif", "Vuelo 12_30/viña.tif"),
        ("C:\\data\\..\\a.tif", "C__data_.._a.tif"),
        ("card./con.csv", "card_/_con.csv"),
    ],
)
def test_file_is_stored_under_a_name_that_every_system_accepts(store, path, expected_path):
    upload = store.create_upload(declare_files(path))
    send_chunks(upload, 0, b"a", b"b")

    assert (upload.directory / expected_path).read_bytes() == b"ab"
    assert not upload.missing_indices


@pytest.mark.parametrize("paths", [("a.tif", "A.TIF"), ("a", "a/b.tif"), ("a/b.tif", "a"), ("a?.tif", "a*.tif")])
def test_colliding_paths_are_refused(store, paths):
    with pytest.raises(InputError, match="two of the chosen files"):
        store.create_upload(declare_files(*paths))


def test_only_usable_files_are_requested(store):
    unused_paths = ("card/a.JPG", "card/b.MP4", "card/._a.tif", "card/.Trashes/a.tif", "card/a.tif.ovr")

    assert list(store.create_upload(declare_files(*unused_paths, "card/a.tif")).files) == [5]
    with pytest.raises(InputError, match="none of the chosen files"):
        store.create_upload(declare_files(*unused_paths))


def test_selection_over_a_limit_is_refused_before_any_data(store):
    with pytest.raises(InputError, match="at most 50,000"):
        store.create_upload(declare_files("a.tif") * (MAX_FILE_COUNT + 1))
    with pytest.raises(OutputError, match="disk has room for"):
        store.create_upload(declare_files("a.tif", size=10**18))


@pytest.mark.parametrize("chunks", [[b"a"], [b"ab", b"c" * 1000]])
def test_file_of_another_size_is_not_received(store, chunks):
    upload = store.create_upload(declare_files("a.tif"))
    with pytest.raises(InputError, match="expected 2 bytes"):
        send_chunks(upload, 0, *chunks)

    assert upload.missing_indices == {0}
    assert (upload.directory / "a.tif").stat().st_size <= 2


def test_stalled_upload_is_removed_but_not_one_that_awaits_an_answer(store):
    stalled = store.create_upload(declare_files("a.tif", "b.tif"))
    complete = store.create_upload(declare_files("a.tif"))
    for upload in (stalled, complete):
        send_chunks(upload, 0, b"ab")
        upload.received_at -= 3600
    store.remove_abandoned_uploads()

    assert not stalled.directory.exists()
    assert complete.directory.exists()


def test_new_store_removes_a_killed_servers_files_but_not_a_running_ones(store, tmp_path):
    upload = store.create_upload(declare_files("a.tif"))
    send_chunks(upload, 0, b"ab")
    killed_directory = tmp_path / "uploads" / "killed"
    (killed_directory / "upload").mkdir(parents=True)
    killed_directory.with_suffix(".lock").touch()
    UploadStore(tmp_path / "uploads").close()

    assert not killed_directory.exists()
    assert (upload.directory / "a.tif").exists()
    store.close()
    assert not (tmp_path / "uploads").exists()
