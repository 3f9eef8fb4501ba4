"""Triton's launcher: it checks a launch as a card's would, and hands the kernel to the interpreter."""

import dataclasses

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

from simulated_card.card import checking, thread, unchecked
from simulated_card.places import HOST, is_card, place_of, tensors_in

MOST_BLOCKS = 65535
"""Along a grid's second and third axes."""


def install(patch):
    interpret = InterpretedFunction.run

    def run_quietly(kernel, *arguments, **options):
        with np.errstate(all="ignore"):  # Lanes that are masked off compute with anything.
            interpret(kernel, *arguments, **options)

    def launch(kernel, *arguments, **options):
        card = checking()
        if card is None:
            return interpret(kernel, *arguments, **options)
        name, values = kernel.fn.__name__, (*arguments, *options.values())
        _check(card, name, values, options["grid"])
        card.launch(name)
        if thread.graph:
            thread.graph.protect(tensors_in(values))
            thread.graph.record(run_quietly, (kernel, *arguments), options, ())
        with unchecked():
            return run_quietly(kernel, *arguments, **options)

    patch.setattr(InterpretedFunction, "run", launch)
    _hasten(patch)


def _hasten(patch):
    """Drops two costs of the interpreter that change no result: sums that it checks for overflow and never reports,
    and setting up Triton's language again at each call from one kernel to another.
    """
    builder, set_up, ready = interpreter.interpreter_builder, interpreter._patch_lang, set()
    run = interpreter.GridExecutor.__call__

    def run_afresh(executor, *arguments, **options):
        ready.clear()
        return run(executor, *arguments, **options)

    def call(function, *arguments, **options):
        if function.fn.__module__ not in ready:
            ready.add(function.fn.__module__)
            set_up(function.fn)
        return function.rewrite()(*arguments, **options)

    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter.GridExecutor, "__call__", run_afresh)
    patch.setattr(InterpretedFunction, "__call__", call)


def _check(card, name, values, grid):
    in_backward = torch._C._current_graph_task_id() != -1  # There, autograd makes the tensors' card the current one.
    for tensor in tensors_in(values):
        place = place_of(tensor)
        if place == HOST and tensor.numel():
            card.fault(f"{name}: Pointer argument cannot be accessed from Triton (cpu tensor?)", ValueError)
        if is_card(place) and place != thread.device and not in_backward:
            card.fault(f"{name} is launched on cuda:{thread.device} for a tensor on cuda:{place}")
    for value in values:
        if isinstance(value, np.generic | np.ndarray) and not isinstance(value, float):
            card.fault(f"{name}: Triton's launcher refuses a {type(value)}", TypeError)
    if not callable(grid) and any(blocks > MOST_BLOCKS for blocks in grid[1:]):
        card.fault(f"{name}: the grid {grid} is too large")
