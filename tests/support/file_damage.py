"""Functions that corrupt a file as a power cut, a failing card or an interrupted copy does."""


def truncate_to_empty(path):
    path.write_bytes(b"")


def truncate_to_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


def truncate_end(path):
    path.write_bytes(path.read_bytes()[:-9])


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def zero_middle(path):
    content = bytearray(path.read_bytes())
    start = len(content) // 4
    stop = len(content) // 2
    content[start:stop] = bytes(stop - start)
    path.write_bytes(content)


CORRUPTION_FUNCTIONS = [truncate_to_empty, truncate_to_half, truncate_end, zero_file, zero_second_half]
