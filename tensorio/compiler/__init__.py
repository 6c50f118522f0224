"""Turn any construct schema into straight-line Python that parses and builds it.

construct's interpreter defines the behaviour. Generated code only notices that something is wrong; the interpreter then
runs to say what and where. A construct with no rule here is handed to the interpreter, for that field alone.
"""

from tensorio.compiler.compiled import Compiled, compile, top_context

__all__ = ["Compiled", "compile", "top_context"]
