"""Runs a command, and ends its whole process group once the parent is gone, even by SIGKILL. Run as a script."""

import os
import shutil
import signal
import subprocess
import sys
import time

if __name__ == "__main__":
    parent, scratch, *command = sys.argv[1:]
    try:
        child = subprocess.Popen(command)
        while child.poll() is None and os.getppid() == int(parent):
            time.sleep(0.2)
        if child.returncode is None:
            shutil.rmtree(scratch, ignore_errors=True)
        else:
            print(f"It ended with status {child.returncode}.", flush=True)
    except OSError as error:
        print(error, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)
