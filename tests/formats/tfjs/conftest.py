import json
import shutil
import subprocess

import pytest

import tensorio
from tests.formats.tfjs.support import KEYS, TENSORS
from tests.support import ROOT, missing


@pytest.fixture
def saved(tmp_path):
    tensorio.save(tmp_path / "model.json", TENSORS, KEYS, shard_size=100)
    return tmp_path / "model.json"


@pytest.fixture(scope="session")
def node():
    """Runs jobs of tfjs_oracle.js."""
    probe = (
        "for (const name of ['core', 'backend-cpu', 'layers', 'converter']) require.resolve('@tensorflow/tfjs-' + name)"
    )
    if not shutil.which("node") or subprocess.run(["node", "-e", probe], capture_output=True).returncode:
        missing("node, with @tensorflow/tfjs-core, -backend-cpu, -layers and -converter on NODE_PATH")

    def run(*jobs):
        command = ["node", ROOT / "tests/support/tfjs_oracle.js"]
        done = subprocess.run(command, input=json.dumps(jobs, default=str).encode(), capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-2000:]
        return json.loads(done.stdout)

    return run
