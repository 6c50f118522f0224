import os
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tensorio.cli import main

_LENIENT = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=50, **_LENIENT)
settings.register_profile("brief", derandomize=True, max_examples=8, **_LENIENT)
settings.register_profile("long", max_examples=int(os.environ.get("TENSORIO_EXAMPLES", 5000)), **_LENIENT)
settings.load_profile("long" if "TENSORIO_EXAMPLES" in os.environ else "quick")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process: `cli("inspect", path)` has `.code`, `.out` and `.err`."""
    monkeypatch.setenv("COLUMNS", "120")

    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
