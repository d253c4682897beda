"""Makes Python read a module's bytecode in three system calls. It would take nine, each slow in a sandbox.

This text is added to the default image's `encodings`, which every Python process imports first, even in a
virtual environment. `sitecustomize` would hide the user's own.
"""


def _read_bytecode_directly() -> None:
    import posix
    from _frozen_importlib_external import SourceFileLoader

    usual, piece = SourceFileLoader.get_data, 1 << 16
    open_file, read, close = posix.open, posix.read, posix.close

    def get_data(self: SourceFileLoader, path: str) -> bytes:
        if not str(path).endswith(".pyc"):
            return usual(self, path)
        file = open_file(path, posix.O_RDONLY)
        try:
            pieces = [read(file, piece)]
            while len(pieces[-1]) == piece:
                pieces.append(read(file, piece))
            return b"".join(pieces)
        finally:
            close(file)

    SourceFileLoader.get_data = get_data  # type: ignore[assignment]


_read_bytecode_directly()
