"""The script that `verify` starts in a temporary folder. It needs only numpy, and Python 3.7.

It reads `job.json` and `inputs-N.npz`, and writes `outputs-N.npz`. `report.json` always says how far it has come.
"""

from __future__ import annotations

import json
import os
import runpy


def main() -> None:
    with open("job.json") as file:
        job = json.load(file)
    report: dict[str, str] = {}

    def tell(**facts: str) -> None:
        report.update(facts)
        with open("report.json", "w") as file:
            json.dump(report, file)

    try:
        tell(stage="start")
        import numpy as np

        driver = runpy.run_path(job["driver"])
        tell(stage="load", version=driver["start"]())
        run = driver["load"](job["paths"], job["settings"])
        tell(stage="run")
        for number in range(job["runs"]):
            with np.load(f"inputs-{number}.npz") as inputs:
                outputs = run([inputs[f"arr_{index}"] for index in range(len(inputs.files))])
            np.savez(f"outputs-{number}.npz", *[item.astype(str) if item.dtype == object else item for item in outputs])
            tell(finished=str(number + 1))
        tell(stage="done")
    except Exception as error:
        tell(error=str(error) or repr(error))
    os._exit(0)  # unloading a runtime takes time, and some crash in it


if __name__ == "__main__":
    main()
