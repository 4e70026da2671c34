"""The entry point of ``pyro-chaos``."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from ..runtime.spelling import spelled
from .console import Console
from .options import as_flag, parser
from .output import FILES, Output


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    inputs = [*getattr(options, "files", ())]
    others = ("saved", "checkpoint", "future_input")
    inputs += [path for name in others if (path := getattr(options, name, None))]
    console = Console()
    with warnings.catch_warnings(), spelled(as_flag):
        warnings.showwarning = lambda message, *where, **more: console.warn(str(message))
        try:
            output = Output(
                options.out,
                FILES[options.command],
                overwrite=options.overwrite,
                inputs=inputs,
                resuming=os.path.isfile(getattr(options, "checkpoint", None) or ""),
            )
            # Each command is the module of its name, and takes seconds to import.
            command = importlib.import_module(f".{options.command}", __package__)
            command.run(options, console, output)
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            console.fail(error)
            return 1
        except KeyboardInterrupt:
            print("\npyro-chaos: interrupted.", file=sys.stderr)
            return 130
    return 0
