"""Where this installation keeps its headers and library, and the flags that build a program against them."""

from pathlib import Path

from gradwire import errors
from gradwire._binding import abi

_PACKAGE = Path(__file__).resolve().parent.parent


def include_folder() -> Path:
    # A wheel has the headers inside the package, and a checkout at its top.
    for folder in (_PACKAGE / "include", _PACKAGE.parent.parent / "include"):
        if (folder / "gradwire.h").is_file():
            return folder
    raise errors.ConfigError(f"gradwire.h is missing from {_PACKAGE / 'include'}; reinstall gradwire")


def library_folder() -> Path:
    if not abi.LIBRARY_PATH.is_file():
        raise errors.ConfigError(
            f"{abi.LIBRARY_PATH} is missing; reinstall gradwire, or run `make lib` in a source checkout"
        )
    return abi.LIBRARY_PATH.parent.resolve()


def compiler_flags() -> list[str]:
    return [f"-I{include_folder()}"]


def linker_flags() -> list[str]:
    folder = str(library_folder())
    if ":" in folder:
        raise errors.ConfigError(f"an rpath cannot hold the colon in {folder}; install gradwire in another folder")
    # -Wl splits at commas.
    rpath = ["-Xlinker", f"-rpath={folder}"] if "," in folder else [f"-Wl,-rpath,{folder}"]
    return [f"-L{folder}", *rpath, "-lgradwire", "-pthread"]
