"""What a pod's init container does with `spec.code`: unpack it, and install its requirements."""

import hashlib
import io
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zlib
from pathlib import Path, PurePosixPath

from envshard.deploy.packing import MAX_UNPACKED_BYTES

_MAX_FILES = 100_000


def prepare(parts: Path, into: Path, digest: str, requirements: str | None) -> None:
    packed = b"".join(path.read_bytes() for path in sorted(parts.glob("[0-9]*")))
    if hashlib.sha256(packed).hexdigest() != digest:
        raise ValueError("the ConfigMaps do not hold the code of spec.code.digest; deploy again")
    code, environment = into / "code", into / "venv"
    shutil.rmtree(code, ignore_errors=True)  # An earlier attempt of this pod may have left it.
    code.mkdir()
    extract(packed, code)
    _make_environment(environment)
    if requirements:
        pip = environment / "bin/python", "-P", "-m", "pip", "install", "--no-cache-dir"
        quiet = "--disable-pip-version-check", "--no-input", "--progress-bar=off", "--no-compile"
        if subprocess.call([*pip, *quiet, f"--requirement={requirements}"], cwd=code):
            raise ValueError(f"pip could not install {requirements}")


def extract(packed: bytes, folder: Path) -> None:
    """Only plain files and folders are made, so no name can lead outside by way of a link."""
    size = 0
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:gz") as archive:
            for count, member in enumerate(archive):
                name, size = PurePosixPath(member.name), size + member.size
                if name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"the code's file {member.name!r} lies outside its folder")
                if size > MAX_UNPACKED_BYTES or count >= _MAX_FILES:
                    raise ValueError("the code is over 256 MiB or 100,000 files when unpacked")
                if not (member.isreg() or member.isdir()) or member.size < 0:
                    raise ValueError(f"the code's {member.name!r} is no plain file or folder")
                path = folder / name
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if member.isreg() and (content := archive.extractfile(member)):
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file)
                    path.chmod(0o755 if member.mode & 0o100 else 0o644)
    except (tarfile.TarError, EOFError, OverflowError, MemoryError, zlib.error) as error:
        raise ValueError(f"the code is no whole .tar.gz file: {error}") from None


def _make_environment(folder: Path) -> None:
    """Makes a venv that sees the image's packages after its own, even if those are in a venv."""
    venv.create(folder, clear=True, symlinks=True)
    own = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    images = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    lines = (f"import site; site.addsitedir({path!r})\n" for path in images)
    Path(own, "image.pth").write_text("".join(lines))
