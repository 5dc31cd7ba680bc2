"""Packs a folder as a .tar.gz file. The same names and contents give the same bytes."""

import gzip
import hashlib
import io
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from envshard.deploy import credentials

MAX_PACKED_BYTES, MAX_UNPACKED_BYTES = 8 * 2**20, 256 * 2**20
_PART_BYTES = 900 * 2**10  # A ConfigMap holds at most 1 MiB.
_NEVER = ".git", "__pycache__", ".venv"
_MARKS_OF_A_VENV = "pyvenv.cfg", "conda-meta"
_OUTSIDE_REQUIREMENTS = ".envshard-requirements.txt"

_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]
"""The rules of each ignore file, with the folder that they apply to, the outermost first."""


@dataclass(frozen=True)
class Package:
    data: bytes
    files: list[str]
    requirements: str | None
    # By file: the secret that it seems to hold.
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def parts(self) -> list[bytes]:
        return [self.data[at : at + _PART_BYTES] for at in range(0, len(self.data), _PART_BYTES)]


def pack(folder: Path, requirements: Path | None = None, include: Sequence[str] = ()) -> Package:
    """`include` has patterns, as in .gitignore, of files to pack although they look secret."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is no folder")
    root = folder.resolve()
    found = _walk(root, root, _outer_rules(root), (root,))
    files = {path.relative_to(root).as_posix(): path for path in found}
    name = "requirements.txt" if (root / "requirements.txt").is_file() else None
    if requirements:
        if not requirements.is_file():
            raise ValueError(f"--requirements {requirements} is no file")
        path = requirements.parent.resolve() / requirements.name
        is_inside = path.is_relative_to(root)
        name = path.relative_to(root).as_posix() if is_inside else _OUTSIDE_REQUIREMENTS
    if name:
        files[name] = requirements or root / name  # Even if it is ignored.

    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) > MAX_UNPACKED_BYTES:
        raise _too_large(folder, "256 MiB unpacked", sizes)
    data, left_out = _archive(root, files, _included(include, files))
    if name in left_out:
        raise ValueError(f"{name} holds {left_out[name]}; remove that, or pass --include {name}")
    if len(data) > MAX_PACKED_BYTES:
        raise _too_large(folder, "8 MiB packed", sizes)
    return Package(data, sorted(files.keys() - left_out.keys()), name, left_out)


def _archive(
    root: Path, files: dict[str, Path], included: GitIgnoreSpec
) -> tuple[bytes, dict[str, str]]:
    """The archive, which is cut short once it is too large, and the secrets that it leaves out."""
    buffer, left_out = io.BytesIO(), {}
    with (
        gzip.GzipFile("", "wb", 6, buffer, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, path in sorted(files.items()):
            is_checked = not included.match_file(name)
            if is_checked and (kind := _secret_by_name(root, name, path)):
                left_out[name] = kind
                continue
            content = path.read_bytes()  # Read once, so that what is packed is what was checked.
            if is_checked and (kind := credentials.by_content(content)):
                left_out[name] = kind
                continue
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755 if path.stat().st_mode & 0o100 else 0o644
            archive.addfile(member, io.BytesIO(content))
            if buffer.tell() > MAX_PACKED_BYTES:
                break
    return buffer.getvalue(), left_out


def _included(include: Sequence[str], files: dict[str, Path]) -> GitIgnoreSpec:
    for pattern in include:
        is_valid = _is_a_pattern(pattern)
        if not (is_valid and any(map(GitIgnoreSpec.from_lines([pattern]).match_file, files))):
            raise ValueError(f"--include {pattern} matches no file, or only what .gitignore names")
    return GitIgnoreSpec.from_lines(include)


def _secret_by_name(root: Path, name: str, path: Path) -> str | None:
    """A link is judged by its own name, and by the name of the file that it leads to."""
    kind, real = credentials.by_name(Path(name)), path.resolve()
    if kind is None and real.is_relative_to(root):
        return credentials.by_name(real.relative_to(root))
    return kind


def _walk(root: Path, folder: Path, rules: _Rules, above: tuple[Path, ...]) -> Iterator[Path]:
    """A link is packed as a copy of what it leads to. `above` holds the folders' real paths."""
    rules += _rules_in(folder, folder / ".gitignore")
    for path in folder.iterdir():
        if _is_never_packed(path) or _is_ignored(path, rules):
            continue
        real = above[-1] / path.name
        if path.is_symlink():
            real = path.resolve() if path.exists() else path
            if real == path or real in above or not real.is_relative_to(root):
                raise ValueError(
                    f"the link {path.relative_to(root)} leads outside the folder, in a circle or "
                    "nowhere; put a copy in its place, or name it in .gitignore"
                )
            if any(_is_never_packed(p) for p in (real, *real.parents) if root in p.parents):
                continue
        if path.is_dir():
            yield from _walk(root, path, rules, (*above, real))
        elif path.is_file():
            yield path


def _is_never_packed(path: Path) -> bool:
    is_venv = path.is_dir() and any((path / mark).exists() for mark in _MARKS_OF_A_VENV)
    return is_venv or path.name in _NEVER


def _is_ignored(path: Path, rules: _Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + slash).include
        if verdict is not None:
            return verdict
    return False


def _outer_rules(root: Path) -> _Rules:
    """The ignore rules from above the folder, in the git repository that holds it."""
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
    rules = _rules_in(top, top / ".git/info/exclude")
    for folder in reversed([each for each in root.parents if each.is_relative_to(top)]):
        rules += _rules_in(folder, folder / ".gitignore")
    # A folder that is itself ignored, such as build/env, was still asked for by name.
    return () if root != top and _is_ignored(root, rules) else rules


def _rules_in(folder: Path, file: Path) -> _Rules:
    if not file.is_file():
        return ()
    lines = file.read_text("utf-8-sig", errors="surrogateescape").split("\n")
    return ((folder, GitIgnoreSpec.from_lines(filter(_is_a_pattern, lines))),)


def _is_a_pattern(line: str) -> bool:
    """Git passes over a line that it cannot read, such as a lone backslash."""
    try:
        GitIgnoreSpec.from_lines([line])
    except Exception:  # The exception's type depends on the line, and on pathspec's version.
        return False
    return True


def _too_large(folder: Path, limit: str, sizes: dict[str, int]) -> ValueError:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
    listed = ", ".join(f"{name} ({sizes[name] / 2**20:.1f} MiB)" for name in largest)
    return ValueError(
        f"the folder {folder} is over the limit of {limit}; its largest files are {listed}. "
        "Name them in .gitignore, or build them into an image and pass that with --image"
    )
