"""Compiles kernels with LLVM, and registers them with XLA. Importing this imports llvmlite."""

import ctypes
import functools
import hashlib
import threading
from importlib import resources
from typing import Any

import jax
import llvmlite.binding as llvm

_ENTRY = """
declare ptr @divax_handle(ptr, ptr)
define ptr @{name}(ptr %frame) {{
  %error = call ptr @divax_handle(ptr %frame, ptr @work)
  ret ptr %error
}}
"""
_lock = threading.Lock()


def is_arm() -> bool:
    """Whether this is a 64-bit Arm processor."""
    return bool(llvm.get_process_triple().startswith(("aarch64", "arm64")))


@functools.cache
def host_features() -> Any:
    """The processor's instruction sets, as a mapping from LLVM's names to booleans."""
    features = llvm.get_host_cpu_features()
    if is_arm():  # A processor's name may imply SVE, which a virtual machine can hide.
        features.setdefault("sve", False)
    return features


@functools.cache
def _engine() -> Any:
    """The compiler, with the shared handler in it. It owns all machine code until Python exits."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=host_features().flatten(), jit=True
    )
    handler = (resources.files(__package__) / "handler.ll").read_text(encoding="utf-8")
    engine = llvm.create_mcjit_compiler(_parsed(handler), machine)
    engine.finalize_object()
    return engine


def _parsed(text: str) -> Any:
    module = llvm.parse_assembly(text)
    module.verify()
    return module


def register(kernel: str) -> str:
    """Compiles the IR of a `work` function, once, and returns the name of its FFI target.

    The name depends on the text alone, so a program from JAX's persistent cache finds its kernel.
    """
    with _lock:
        return _registered(kernel)


@functools.cache
def _registered(kernel: str) -> str:
    name = f"divax_rows_{hashlib.sha256(kernel.encode()).hexdigest()[:24]}"
    engine = _engine()
    module = _parsed(kernel + _ENTRY.format(name=name))
    engine.add_module(module)
    engine.finalize_object()
    engine.remove_module(module)
    entry = ctypes.CFUNCTYPE(None)(engine.get_function_address(name))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
    return name
