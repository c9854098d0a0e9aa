"""Installs and removes the stand-in. Its files only import from this package, so an upgrade needs no new install."""

import importlib.metadata
import shutil
import sys
import tempfile
from pathlib import Path

SUFFIX = "+ferroflash"
_HEADER = '"""A stand-in that runs on Ferroflash. `python -m ferroflash stand-in remove` removes it."""\n'
# Callers look for these names in the metadata, and compare the versions.
_VERSIONS = {"flash_attn": f"2.8.3{SUFFIX}", "flash_attn_3": f"3.0.0{SUFFIX}"}
# The files of each, and the module that each file stands for.
_FILES = {
    "flash_attn": {
        "flash_attn/__init__.py": "fa2",
        "flash_attn/flash_attn_interface.py": "fa2",
        "flash_attn/bert_padding.py": "padding",
        "flash_attn/layers/__init__.py": None,
        "flash_attn/layers/rotary.py": "rotary",
    },
    "flash_attn_3": {"flash_attn_3/__init__.py": None, "flash_attn_interface.py": "fa3"},
}


def _contents() -> dict[str, str]:
    """By path."""
    contents: dict[str, str] = {}
    for name, version in _VERSIONS.items():
        files = {
            path: _HEADER + (f"from ferroflash.stand_in.{module} import *\n" if module else "")
            for path, module in _FILES[name].items()
        }
        files[f"{name}/__init__.py"] += f'__version__ = "{version}"\n'
        about = f"Name: {name.replace('_', '-')}\nVersion: {version}\nSummary: A stand-in that runs on Ferroflash\n"
        folder = f"{name}-{version}.dist-info"
        files[f"{folder}/METADATA"] = f"Metadata-Version: 2.1\n{about}Requires-Dist: ferroflash\n"
        files[f"{folder}/top_level.txt"] = "".join(f"{top.removesuffix('.py')}\n" for top in _tops(_FILES[name]))
        files[f"{folder}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{folder}/RECORD"])
        contents |= files
    return contents


def _tops(paths: dict[str, str] | dict[str, str | None]) -> list[str]:
    return list(dict.fromkeys(path.partition("/")[0] for path in paths))


def _is_ours(path: Path) -> bool:
    source = path / "__init__.py" if path.is_dir() else path
    return SUFFIX in path.name or (source.is_file() and source.read_bytes().startswith(_HEADER.encode()))


def _delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def install(target: Path) -> str:
    if not target.is_dir():
        raise ValueError(f"--target {target} is no folder; expected a folder of packages")
    for name in _VERSIONS:
        for found in importlib.metadata.distributions(name=name, path=[str(target), *sys.path]):
            if not found.version.endswith(SUFFIX):
                raise ValueError(f"the real {name} {found.version} is installed; uninstall it first")
    contents = _contents()
    for path in (target / top for top in _tops(contents)):
        if path.exists() and not _is_ours(path):
            raise ValueError(f"{path} exists and is not the stand-in; expected no such package")
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        for name, text in contents.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_text(text, encoding="utf-8")
        remove(target)
        for top in _tops(contents):
            Path(scratch, top).rename(target / top)
    return f"Installed the stand-in for flash_attn and flash_attn_interface in {target}"


def remove(target: Path) -> str:
    """Leaves whatever is not the stand-in's."""
    paths = [path for top in _tops(_contents()) if (path := target / top).exists() and _is_ours(path)]
    for path in reversed(paths):
        _delete(path)
    return f"Removed the stand-in from {target}" if paths else f"There is no stand-in in {target}"
