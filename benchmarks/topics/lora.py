"""Merging a LoRA adapter into GPT-2, each in a new process.

The adapter has the rank 16 on all 48 matrices of the blocks. The peer loads the model with transformers, calls PEFT's
`merge_and_unload`, and saves. Each figure is the best of three runs, and memory is the peak resident size.
"""

import subprocess
import sys
import time
from pathlib import Path

import tensorio
from benchmarks.harness import duration, print_row
from benchmarks.topics.onnx import downloaded

MODEL = "openai-community/gpt2"
START = "import sys, peft, transformers; base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]); "
TRAIN = """
config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["c_attn", "c_proj", "c_fc"], init_lora_weights=False)
peft.get_peft_model(base, config).save_pretrained(sys.argv[2])
"""
MERGE = "peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])"


def cost_of(*words):
    """Python's seconds, CPU seconds and bytes. Linux counts a parent's memory in, so a small one starts it."""
    parent = (
        "import os, subprocess, sys; _, status, used = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0); "
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss); sys.exit(status != 0)"
    )
    start, command = time.perf_counter(), [sys.executable, "-c", parent, sys.executable, *map(str, words)]
    *_, cpu, kilobytes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return time.perf_counter() - start, float(cpu), 1024 * int(kilobytes)


def report(folder, only):
    if not (only in "GPT-2" and downloaded(MODEL, "config.json") and (base := downloaded(MODEL, "model.safetensors"))):
        return
    home, adapter, ours, theirs = Path(base).parent, folder / "adapter", folder / "ours.safetensors", folder / "peft"
    cost_of("-c", START + TRAIN, home, adapter)
    jobs = {
        "tensorio": ("-m", "tensorio", "convert", base, ours, "--lora", adapter, "--force"),
        "PEFT": ("-c", START + MERGE, home, adapter, theirs),
    }
    runs = [{name: cost_of(*words) for name, words in jobs.items()} for _ in range(3)]
    # The published file has no prefix, and holds attention masks that transformers no longer saves.
    assert tensorio.diff(ours, theirs, rename={"*": "transformer.*"}, subset=True, atol=1e-6).same
    print_row(["GPT-2, 548 MB", "Time", "CPU time", "Memory", "Goal"], heading=True)
    for name in jobs:
        seconds, cpu, peak = min(run[name] for run in runs)
        goal = "8x as fast, in under 400 MB" * (name == "tensorio")
        print_row([name, duration(seconds), duration(cpu), f"{peak / 1e6:.0f} MB", goal])
