"""The units that a header may state, and how it states them."""

import math
import re
import unicodedata

_POUND = 4.4482216152605
#: For each kind of quantity, the size of each unit in SI.
UNITS = {
    "time": {
        **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
        **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
        **dict.fromkeys(("us", "μs", "micros", "microseconds"), 1e-6),
        **dict.fromkeys(("min", "minutes"), 60.0),
    },
    "length": {
        **dict.fromkeys(("m", "metres", "meters"), 1.0),
        "cm": 1e-2,
        "mm": 1e-3,
        "in": 0.0254,
        "inches": 0.0254,
        "ft": 0.3048,
    },
    "angle": {
        **dict.fromkeys(("rad", "radian", "radians"), 1.0),
        **dict.fromkeys(("deg", "degree", "degrees", "°"), math.pi / 180),
    },
    "acceleration": {"g": 9.80665, "m/s2": 1.0, "cm/s2": 1e-2, "gal": 1e-2, "in/s2": 0.0254},
    "torque": {
        "nm": 1.0,
        "ncm": 1e-2,
        **dict.fromkeys(("mnm", "nmm"), 1e-3),
        **dict.fromkeys(("kgfcm", "kgcm"), 9.80665e-2),
        **dict.fromkeys(("lbfin", "lbin", "inlb"), _POUND * 0.0254),
        **dict.fromkeys(("lbfft", "lbft", "ftlb"), _POUND * 0.3048),
        "ozin": _POUND / 16 * 0.0254,
    },
    "force": {"n": 1.0, "mn": 1e-3, "kn": 1e3, "kgf": 9.80665, "lbf": _POUND},
    "electrical": {"v": 1.0, "mv": 1e-3, "a": 1.0, "ma": 1e-3},
}
PIXELS = ("px", "pixel", "pixels")
_KNOWN = {*PIXELS, *(unit for units in UNITS.values() for unit in units)}
# At the end of a name, as in x_a, these tell points apart.
_LABELS = {"n", "v", "a", "ma"}


def unit_key(text: str) -> str:
    """Spell a unit as ``UNITS`` does."""
    text = re.sub(r"[\s^*]|(?<=[a-z])[·⋅.-](?=[a-z])", "", text.casefold()).replace("²", "2")
    return text.replace("sec/sec", "s2").replace("s/s", "s2").replace("sec2", "s2")


def is_unit(text: str) -> bool:
    return unit_key(text.strip("()[]")).removesuffix("/s") in _KNOWN


def is_rate(unit: str | None) -> bool:
    """Whether it is the unit of a velocity or an acceleration, linear or angular."""
    return re.fullmatch(r".+(/s|/sec|/s2|s-[12])|dps|rpm", unit or "") is not None


def split_unit(label: str) -> tuple[str, str | None]:
    """Split "x (mm)", "x [mm]", "x/mm", "x_mm" or "x in mm" into a name and a unit."""
    label = unicodedata.normalize("NFKC", label).casefold()
    if match := re.fullmatch(r"(.+?)\s*[(\[](.+)[)\]]", label):
        return match[1], unit_key(match[2])
    for gap in re.finditer(r"(?<=.)(?: in |[\s_/,]+)", label):
        if is_unit(unit := label[gap.end() :]) and unit.removesuffix("/s") not in _LABELS:
            return label[: gap.start()], unit_key(unit)
    return label, None
