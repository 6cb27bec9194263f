"""Keeps torch.compile out of gradwire's code, which talks to other processes and has nothing to compile."""

from __future__ import annotations

import contextlib
import inspect
from typing import TypeVar

import torch

T = TypeVar("T")


def untraced(target: T) -> T:
    """Has a function, or each method and property that a class defines, run as plain Python with all that it calls.

    torch.compiler.disable would do the same, but it imports Dynamo, which takes seconds, and wraps every call.
    This sets the marks that Dynamo reads, and returns its argument.
    """
    if inspect.isclass(target):
        for member in vars(target).values():
            for function in (member.fget, member.fset) if isinstance(member, property) else (member,):
                _mark(getattr(function, "__func__", function))
    else:
        _mark(target)
    return target


def _mark(function: object) -> None:
    if not inspect.isfunction(function):
        return
    # The first mark stops a compiled caller from inlining it, and the second stops its own frame from being compiled.
    vars(function)["_torchdynamo_disable"] = True
    # These names are private. A torch that lacks them must still be able to import gradwire, and train uncompiled.
    with contextlib.suppress(AttributeError):
        eval_frame = torch._C._dynamo.eval_frame
        skip_with_callees = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
        # A decorator's wrapper shares its code with other people's functions.
        eval_frame.set_code_exec_strategy(inspect.unwrap(function).__code__, skip_with_callees)
