"""Translates PTX into C++ for the simulated GPU, one statement for each instruction."""

from ptx_to_cpp.parser import TranslationError
from ptx_to_cpp.writer import translate

__all__ = ["TranslationError", "translate"]
