"""Keeping Python's cycle collector out of the way."""

import gc
import threading


class Paused:
    """For code that makes many containers and no cycles. The collector would walk them again and again in vain.

    The switch is the whole process's, so it is touched only while no other thread could notice, or set it too.
    """

    def __enter__(self) -> None:
        self._paused = gc.isenabled() and threading.active_count() == 1
        if self._paused:
            gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._paused:
            gc.enable()
