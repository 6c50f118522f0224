"""Keeping Python's cycle collector out of the way."""

import gc


class Paused:
    """For code that makes many containers and no cycles. The collector would walk them again and again in vain."""

    def __enter__(self) -> None:
        self._enabled = gc.isenabled()
        if self._enabled:  # else another thread's pause may have just ended, and nobody would end this one
            gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._enabled:
            gc.enable()
