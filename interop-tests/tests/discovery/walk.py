"""Prints where each device is, and the state of its port."""
import glob
import os
import pathlib
import subprocess

for device in glob.glob("/sys/*/infiniband/*"):
    for directory, _, files, fd in os.fwalk(device + "/"):
        if "state" in files:
            state = os.read(os.open("state", os.O_RDONLY, dir_fd=fd), 99).decode()
            assert state == pathlib.Path(directory, "state").read_text()
            assert state == subprocess.check_output(["cat", "state"], cwd=directory, text=True)
            print(os.path.realpath(device), state, end="")
