"""The commands and their flags. This imports nothing slow, so that ``--help`` is quick."""

import argparse
import math
import os
import re
import shlex
from collections.abc import Callable
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

GUIDES = ("laplace", "ensemble", "swag")
SYSTEMS = (
    *(f"chain{links}" for links in range(1, 6)),
    *("arms", "spring", "coupled", "magnetic", "gyroscope", "rotor", "henon-heiles"),
)
EXPERIMENTS = ("forecasts", "segments", "noise")
ACTUATOR_FORMS = "torque:JOINT, force:POINT:DIRECTION or pivot:DIRECTION"
_DIRECTIONS = ("right", "left", "up", "down", "forward", "back")
_DEVICE: dict[str, Any] = {"default": "cpu", "metavar": "NAME", "help": "cpu (the default) or cuda"}


def _positive(text: str) -> float:
    if not 0 < (value := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return value


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number. Use a decimal point, put spaces between values, and name "
            "the files before the flags"
        ) from None


def _whole(least: int, most: int) -> Callable[[str], int]:
    def whole(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return whole


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _coordinate(text: str) -> str | float:
    return text if text == "first" else _number(text)


class ActuatorFlag(NamedTuple):
    text: str
    kind: str
    #: Of its joint or point.
    number: int
    direction: str | None


def _actuator(text: str) -> ActuatorFlag:
    way = f":(?P<way>{'|'.join(_DIRECTIONS)})"
    for form in (rf"torque:(?P<n>\d+)({way})?", rf"force:(?P<n>\d+){way}", f"pivot{way}"):
        if match := re.fullmatch(form, text):
            number = int(match.groupdict().get("n", 0))
            return ActuatorFlag(text, text.partition(":")[0], number, match["way"])
    raise argparse.ArgumentTypeError(
        f"{text!r} is not {ACTUATOR_FORMS}, as in torque:0, force:1:right or pivot:up"
    )


def _columns(help: str) -> dict[str, Any]:
    return {"nargs": "+", "type": _column, "metavar": "COLUMN", "help": help}


#: The keywords of ``read_trajectories``, each of which is a flag.
READING: dict[str, dict[str, Any]] = {
    "time": {
        "type": _column,
        "metavar": "COLUMN",
        "help": "the column of times, or with --rate of frame numbers",
    },
    "rate": {"type": _positive, "metavar": "HZ", "help": "frames a second"},
    "positions": _columns("the columns of coordinates, point by point from the pivot out"),
    "angles": _columns("in place of positions, the columns of angles, counter-clockwise"),
    "velocities": _columns("the columns of measured rates, one for each position or angle"),
    "input": _columns("the columns of torques, forces or accelerations, one for each actuator"),
    "axes": {
        "nargs": "+",
        "choices": _DIRECTIONS,
        "metavar": "DIRECTION",
        "help": "where each coordinate increases (default: right up; an image has: right down)",
    },
    "pivot": {
        "nargs": "+",
        "type": _coordinate,
        "metavar": "X",
        "help": "the pivot's coordinates in the file's units, or 'first' if it is the first point",
    },
    "scale": {"type": _positive, "metavar": "METRES", "help": "metres per unit of the file"},
    "lengths": {
        "nargs": "+",
        "type": _positive,
        "metavar": "METRES",
        "help": "the rods from the pivot out (default: measured). Angles need them all; for "
        "positions the first is enough, and they set each file's scale",
    },
    "angle_unit": {"choices": ("rad", "deg"), "help": "if the header does not say"},
    "angle_zero": {
        "choices": ("down", "up", "right", "left"),
        "help": "where a rod points at angle zero (default: down)",
    },
    "relative_angles": {
        "action": "store_true",
        "help": "each angle after the first is measured from the rod before",
    },
    "min_likelihood": {
        "type": _number,
        "metavar": "P",
        "help": "points with a lower DeepLabCut likelihood count as missing",
    },
    "decimal": {
        "choices": (".", ","),
        "metavar": "MARK",
        "help": "'.' or ',', where the numbers leave it open",
    },
    "encoding": {"metavar": "NAME", "help": "of text files, such as cp1252 (default: UTF-8)"},
}


def as_flag(keyword: str, value: Any = None) -> str:
    """A keyword of the library, and its value, as they are typed in a shell."""
    if keyword == "friction":
        return "without --no-friction" if value else "--no-friction"
    values = [] if value is None or value is True else value
    values = values if isinstance(values, list | tuple) else [values]
    # argparse would take -1e-05 for a flag.
    words = [v if isinstance(v, str) else f"{Decimal(str(v)).normalize():f}" for v in values]
    return shlex.join(["--" + keyword.replace("_", "-"), *words])


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pyro-chaos: error: {message}. See '{self.prog} --help'.\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="pyro-chaos",
        description="Learn a pendulum from its recorded motion, and forecast it with error bars.",
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {version('pyro-chaos')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    about = "simulate a chaotic three-link pendulum, learn it and score its forecasts"
    _add_common(commands.add_parser("demo", help=about, description=about), "demo-output")

    about = "learn a chain of rods from your recordings, and score it on a held-back fifth"
    usage = "%(prog)s FILE [FILE ...] [options]"
    fit = commands.add_parser("fit", help=about, description=about, usage=usage)
    _add_common(fit, "fit-output")
    _add_files(fit)
    _add_mechanism(fit)
    _add_fitting(fit)

    about = "forecast the motion that follows your recordings, with a saved posterior"
    usage = "%(prog)s SAVED FILE [FILE ...] [options]"
    forecast = commands.add_parser("forecast", help=about, description=about, usage=usage)
    forecast.add_argument(
        "saved", type=Path, metavar="SAVED", help="a posterior, such as fit-output/posterior.nc"
    )
    _add_common(forecast, "forecast-output")
    _add_forecasting(forecast)
    reading = _add_files(forecast, " Flags that the fit had need not be given again.")
    reading.add_argument("--forget-flags", action="store_true", help="take none from the fit")

    about = "rerun the experiments of Gruver et al. (2021), and give a verdict on each claim"
    reproduce = commands.add_parser("reproduce", help=about, description=about)
    _add_common(reproduce, "reproduce-output")
    _add_reproducing(reproduce)
    return top


def _add_files(command: argparse.ArgumentParser, more: str = "") -> Any:
    command.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="CSV, TSV, text or xlsx; one run each"
    )
    reading = command.add_argument_group(
        "reading", f"A column is a name, or a number from 0.{more}"
    )
    for keyword, settings in READING.items():
        reading.add_argument(as_flag(keyword), default=None, **settings)
    return reading


def _add_common(command: argparse.ArgumentParser, out: str) -> None:
    add = command.add_argument
    add("--out", type=Path, default=out, metavar="DIR", help=f"for the results (default: {out})")
    add("--overwrite", action="store_true", help="replace earlier results in that folder")
    add("--seed", type=_whole(0, 2**32 - 1), default=0, metavar="N", help="(default: 0)")


def _add_mechanism(command: argparse.ArgumentParser) -> None:
    about = f"Joints and points count from 0. A direction is one of {', '.join(_DIRECTIONS)}."
    add = command.add_argument_group("mechanism", about).add_argument
    add(
        "--slider",
        choices=_DIRECTIONS,
        metavar="DIRECTION",
        help="the first point slides on a rail along this, as a cart does, and has no pivot",
    )
    add(
        "--actuators",
        nargs="+",
        type=_actuator,
        default=[],
        metavar="ACTUATOR",
        help=f"what each column of --input drives: {ACTUATOR_FORMS}",
    )
    add("--learn-delay", action="store_true", help="actuators may act later than their inputs")


def _add_fitting(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("fitting").add_argument
    add("--no-friction", action="store_true", help="the motion keeps its energy")
    add("--guide", choices=GUIDES, help="the form of the posterior (default: laplace)")
    add(
        "--members",
        type=_whole(1, 100),
        metavar="N",
        help="networks to train (default: 10 for an ensemble, otherwise 1)",
    )
    add(
        "--time-budget",
        type=_positive,
        metavar="SECONDS",
        help="about the longest to fit for; reading the files and scoring come on top",
    )
    add(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="keep the fit's progress here; the same command goes on from it",
    )
    add("--device", **_DEVICE)
    _add_reach(command.add_argument_group("scoring").add_argument)


def _add_forecasting(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("forecasting").add_argument
    add(
        "--start",
        type=_number,
        metavar="SECONDS",
        help="forecast from this time on the files' clock (default: from their last frames)",
    )
    add(
        "--future-input",
        type=Path,
        metavar="FILE",
        help="for a driven model, a table of seconds from the start and the inputs (default: "
        "those recorded after --start)",
    )
    _add_reach(add)
    add("--draws", type=_whole(20, 100_000), default=200, metavar="N", help="(default: 200)")
    add("--observation-noise", action="store_true", help="predict measurements, not states")
    add("--device", **_DEVICE)


def _add_reproducing(command: argparse.ArgumentParser) -> None:
    command.epilog = "The same command goes on from where it was stopped."
    add = command.add_argument
    add("--quick", action="store_true", help="shrink it from hours to under ten minutes")
    add(
        "--system",
        choices=SYSTEMS,
        default="chain3",
        metavar="NAME",
        help=f"one of {', '.join(SYSTEMS)} (default: chain3, the paper's)",
    )
    add(
        "--experiments",
        nargs="+",
        choices=EXPERIMENTS,
        default=EXPERIMENTS,
        metavar="NAME",
        help=f"some of {', '.join(EXPERIMENTS)} (default: all)",
    )
    add(
        "--workers",
        type=_whole(1, 61),
        default=min(os.cpu_count() or 1, 4),
        metavar="N",
        help="processes to fit in; the numbers are the same (default: one a core, up to 4)",
    )


def _add_reach(add: Callable[..., Any]) -> None:
    add(
        "--horizon",
        type=_positive,
        metavar="SECONDS",
        help="how far to forecast (default: about three swings)",
    )
    add(
        "--tolerance",
        type=_positive,
        metavar="METRES",
        help="the tip's error that ends a valid or trust time (default: a tenth of the chain, "
        "or less for a small swing)",
    )
