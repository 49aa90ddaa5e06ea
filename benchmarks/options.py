"""The command line of a GPU benchmark that has several rows."""

import argparse
from collections.abc import Collection
from pathlib import Path


def absolute(path: str) -> Path:
    return Path(path).resolve()


def rows_parser(description: str | None, shapes: Collection[str], rows: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scratch", help="a folder on the disk to be measured")
    parser.add_argument("--shape", choices=shapes, default="qwen3-8b")
    parser.add_argument("--only", nargs="*", choices=rows, default=list(rows))
    return parser
