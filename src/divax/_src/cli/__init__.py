"""The `divax` command: parse, call, print."""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, TextIO

import jax

import divax
from divax._src.backends.backend import describe_implementations

# 1 is a verdict, such as a broken bound. Python gives it to a crash too, so `main` catches those.
ERROR = 2
# What a shell reports for SIGINT and SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments") and " -" not in message:
            message = f"{message[:200]}. If a pattern named these files, put it in quotes"
        self.exit(ERROR, f"{self.prog}: {message} (see {self.prog} --help)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        jax.config.update("jax_platforms", "cpu")  # Trying the kernel must not claim a GPU or TPU.
        print(f"divax {divax.__version__}, jax {jax.__version__}")
        print(f"implementations: {describe_implementations()}")
        parser.exit()


def _parser() -> _Parser:
    from divax._src.cli import compare, converge  # Here, a failed import is caught too.

    parser = _Parser(
        prog="divax",
        description="Accurate, fast divergences for JAX.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the versions, and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (converge, compare):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _describe(error: BaseException) -> str:
    """Bad input explains itself. Anything else gets its kind and its place, for a bug report."""
    if isinstance(error, ValueError | OSError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())
    return (
        f"stopped by {type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {text}"
    )


def _drain(stream: TextIO) -> None:
    """Drops what cannot be written. Python would try again as it exits, and change the status."""
    with contextlib.suppress(AttributeError, ValueError):  # It is closed, or is no file.
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    name = "divax"
    try:
        try:
            options = _parser().parse_args(arguments)
            name = f"divax {options.command}"
            return int(options.run(options))
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except BrokenPipeError:
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except SystemExit:  # From argparse.
        raise
    except BaseException as error:  # A panic in safetensors' Rust is no `Exception`.
        with contextlib.suppress(OSError):
            print(f"{name}: {_describe(error)}", file=sys.stderr)
        return ERROR
    finally:
        _drain(sys.stdout)
        _drain(sys.stderr)
