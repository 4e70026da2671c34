"""The public names, their signatures and the command's flags, as plain data."""

import argparse
import inspect
from unittest import mock

import pyro_chaos as pc
from pyro_chaos.cli.main import main


def signature(function):
    """``[name, kind, default]`` for each parameter."""

    def shown(default):
        if default is inspect.Parameter.empty:
            return None
        return default.__name__ if inspect.isfunction(default) else repr(default)

    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, shown(each.default)] for each in parameters]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("pyro_chaos")


def names():
    """Each function's and method's signature, and None for any other attribute."""
    found = {}
    for name in pc.__all__:
        thing = getattr(pc, name)
        if inspect.ismodule(thing):
            members = [
                key
                for key, each in vars(thing).items()
                if getattr(each, "__module__", None) == thing.__name__
            ]
        elif inspect.isclass(thing):
            members = [key for base in thing.__mro__ if is_ours(base) for key in vars(base)]
        else:
            found[name], members = signature(thing), []
        for key in members:
            if key in ("__init__", "__call__") or not key.startswith("_"):
                each = getattr(thing, key)
                called = inspect.isroutine(each) and callable(each)  # A cached property is not.
                found[f"{name}.{key}"] = signature(each) if called else None
        found.setdefault(name, None)
    return found


def flags():
    """``[nargs, required, choices, default]`` by command and flag."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            main([])
        except SystemExit:
            return dict(_flags("pyro-chaos", parse.call_args.args[0]))


def _flags(command, parser):
    positionals = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, each in action.choices.items():
                yield from _flags(name, each)
            continue
        positionals += not action.option_strings
        for flag in action.option_strings or [f"argument {positionals}"]:
            choices = action.choices and list(action.choices)
            yield f"{command} {flag}", [action.nargs, action.required, choices, str(action.default)]
