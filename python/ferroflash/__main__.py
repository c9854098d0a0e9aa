"""`python -m ferroflash`."""

import argparse
import sys
import sysconfig
from pathlib import Path

from . import _self_test
from .stand_in import _install


def main() -> int:
    summary = "Without a command, it describes the GPU, checks the kernels, and times them beside PyTorch."
    parser = argparse.ArgumentParser(prog="python -m ferroflash", description=summary)
    commands = parser.add_subparsers(dest="command")
    stand_in = commands.add_parser("stand-in", help="install or remove a stand-in for the flash_attn package")
    stand_in.add_argument("action", choices=["install", "remove"])
    where = "the folder of packages (default: this environment's)"
    stand_in.add_argument("--target", type=Path, default=Path(sysconfig.get_path("purelib")), help=where)
    args = parser.parse_args()
    if args.command is None:
        return 0 if _self_test.run() else 1
    try:
        print((_install.install if args.action == "install" else _install.remove)(args.target))
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
