"""Compiling LLVM's text to machine code, once for each kind of processor, and loading it."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import xxhash

from rlframe.config.digests import cache_folder

log = logging.getLogger(__name__)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
TRIPLE, _PROCESSOR = llvm.get_process_triple(), llvm.get_host_cpu_name()
_FEATURES = llvm.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES.split(",") else 8 if "+avx" in _FEATURES.split(",") else 4
REGISTERS = 32 if LANES == 16 or TRIPLE.startswith(("aarch64", "arm64")) else 16

_CHECKSUM_BYTES = 16
_addresses: dict[Hashable, int] = {}
_lock = threading.Lock()


def address_of(description: Hashable, write: Callable[[str], str]) -> int:
    """The address of the function that `description` stands for. `write(name)` returns its text."""
    key = (type(description), description)
    with _lock:
        if key not in _addresses:
            name = "k" + xxhash.xxh3_128_hexdigest(repr(description).encode())
            code = _read(kernel_folder() / name) or _compile(write(name), kernel_folder() / name)
            _loader().add_object_file(llvm.ObjectFileRef.from_data(code))
            _loader().finalize_object()
            _addresses[key] = _loader().get_function_address(name)
        return _addresses[key]


@cache
def kernel_folder() -> Path:
    """Each processor and each version of the engine has its own, so a cluster's nodes can share the cache."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    key = repr((TRIPLE, _PROCESSOR, _FEATURES, llvmlite.__version__, sources))
    return cache_folder() / f"{_PROCESSOR}-{xxhash.xxh3_64_hexdigest(key.encode())}"


def _read(file: Path) -> bytes | None:
    """A damaged file counts as missing, since loading it would crash the process."""
    with suppress(OSError):
        content = file.read_bytes()
        if content[:_CHECKSUM_BYTES] == xxhash.xxh3_128_digest(content[_CHECKSUM_BYTES:]):
            return content[_CHECKSUM_BYTES:]
    return None


def _compile(text: str, file: Path) -> bytes:
    _announce()
    machine, module = _machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    code = machine.emit_object(module)
    # Many jobs may write the same file at once. Where none can be written, each run compiles for itself.
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=file.parent, suffix=".tmp")
        with os.fdopen(descriptor, "wb") as opened:
            opened.write(xxhash.xxh3_128_digest(code) + code)
        Path(temporary).replace(file)
    return code


@cache
def _announce() -> None:
    if not kernel_folder().exists():
        log.info(f"Compiling for this processor. Later runs load the code from {kernel_folder()}.")


def _new_machine() -> Any:
    return llvm.Target.from_triple(TRIPLE).create_target_machine(_PROCESSOR, _FEATURES, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _loader() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())
