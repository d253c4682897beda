"""Generate the gRPC code beside each .proto file. With --check, fail if it is not current."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate(into: Path) -> None:
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("[!.]*/proto/*.proto"))
    outputs = [f"--{kind}_out={into}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    plugins = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--mypy_opt=quiet", "--mypy_grpc_opt=quiet"]
    subprocess.run(
        [*protoc, *outputs, *protos],
        cwd=ROOT,
        env=os.environ | {"PATH": plugins},
        check=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        for fresh in Path(scratch).rglob("*.py*"):
            kept = ROOT / fresh.relative_to(scratch)
            if kept.exists() and kept.read_bytes() == fresh.read_bytes():
                continue
            if "--check" in sys.argv:
                sys.exit(f"{kept.relative_to(ROOT)} is out of date: run `make generate`")
            kept.write_bytes(fresh.read_bytes())


if __name__ == "__main__":
    main()
