"""Compile enough of vLLM's CPU kernels for the tests: build_kernels.py SOURCE.tar.gz LIBRARY.so

vLLM's wheel has no CPU kernels, and its own build clones oneDNN and makes three libraries. This makes one, for
AVX2 and the head sizes below, with no oneDNN (vLLM then uses torch's linear) and no fp8 cache.
"""

import importlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils import cpp_extension

HEAD_SIZES = [32, 64, 128]
COMPILER = os.environ.get("CXX", "g++")
FLAGS = [
    *("-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mfma", "-mf16c"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DTORCH_EXTENSION_NAME=_C"),
    *(f"-I{folder}" for folder in ("csrc", sysconfig.get_path("include"), *cpp_extension.include_paths())),
]


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def write_attention_dispatch() -> None:
    """Each head size and cache type is a template instance, and these are most of the compile time."""
    sys.path.insert(0, os.path.abspath("csrc/cpu"))
    generator = importlib.import_module("generate_cpu_attn_dispatch")
    cases = generator.generate_cases_for_isa_group
    vars(generator).update(
        HEAD_DIMS_32=HEAD_SIZES, HEAD_DIMS_16=[], generate_cases_for_isa_group=lambda isas, include_fp8: cases(isas)
    )
    generator.main()


def unbind_onednn() -> None:
    bindings = Path("csrc/cpu/torch_bindings.cpp")
    text, count = re.subn(r"(// Quantization\n)#if (?:.*\\\n)*.*(?=\n.*oneDNN)", r"\1#if 0", bindings.read_text())
    if count != 1:
        sys.exit("This release of vLLM registers its oneDNN operators in another way.")
    bindings.write_text(text)


def sources() -> list[str]:
    listing = Path("cmake/cpu_extension.cmake").read_text().partition("set(VLLM_EXT_SRC_AVX2")[2].partition(")")[0]
    return [name for name in re.findall(r'"(.+?)"', listing) if "dnnl" not in name]


def compile_source(name: str) -> str:
    run(COMPILER, *FLAGS, "-include", "shared.h", "-c", name, "-o", f"{name}.o")
    return f"{name}.o"


def main(archive: Path, library: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        root = archive.name.removesuffix(".tar.gz")
        run("tar", "--extract", "--file", archive, "--strip-components=1", f"{root}/csrc", f"{root}/cmake")
        write_attention_dispatch()
        unbind_onednn()
        Path("shared.h").write_text("#include <torch/all.h>\n")  # parsed once, not for every source
        run(COMPILER, *FLAGS, "-x", "c++-header", "shared.h")
        with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
            objects = list(pool.map(compile_source, sources()))
        links = [*(f"-L{path}" for path in cpp_extension.library_paths()), "-ltorch", "-ltorch_cpu", "-lc10"]
        unfinished = library.with_suffix(f".{os.getpid()}")
        run(COMPILER, "-shared", "-s", "-fopenmp", *objects, *links, "-o", unfinished)
        unfinished.replace(library)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
