"""Loads, calls, times and blames users' code.

Code that is named by a file runs in a worker process, which is replaced if it crashes or stands still. An object that
is given from Python may share state with its caller, so it runs in this process, on threads.

A worker imports little, so that it starts quickly. Nothing here may import torch.
"""
