"""The number of devices is fixed when JAX starts, so these run in other processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "sharded"


def start(*args, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env = inherited | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(FOLDER.parents[1]), "XLA_FLAGS": ""} | variables
    return subprocess.Popen(
        [sys.executable, *args], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def assert_all_pass(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=120)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


def test_on_eight_devices():
    assert_all_pass(start("-m", "pytest", "-q", "-p", "no:cacheprovider", FOLDER / "cases.py", JAX_NUM_CPU_DEVICES="8"))


@pytest.mark.slow
def test_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert_all_pass(*(start(FOLDER / "process.py", str(port), str(number)) for number in range(2)))
