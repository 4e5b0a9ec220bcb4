"""Names a job without importing its module."""

from importlib import import_module


def call(name, *args):
    return getattr(import_module("titan_jobs"), name)(*args)
