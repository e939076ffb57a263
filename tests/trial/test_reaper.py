import subprocess
import sys

import pytest

# Copying the page tables makes each fork slow, so that it is nearly always in one.
FORKING = """
import mmap, os, time
memory = mmap.mmap(-1, 400 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
print(flush=True)
for _ in range(25):
    if not os.fork():
        break
time.sleep(60)
"""
REAPING = """
import psutil, subprocess, sys
from autotune.search.launch import reaper
reaper._adopt_descendants()
for _ in range(3):
    subprocess.Popen([sys.executable, "-c", sys.argv[1]], stdout=subprocess.PIPE).stdout.readline()
    reaper._kill_descendants()
    print(len([child.kill() for child in psutil.Process().children(recursive=True)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
def test_a_worker_that_is_being_forked_as_the_launch_ends_goes_with_it():
    done = subprocess.run([sys.executable, "-c", REAPING, FORKING], capture_output=True, text=True)
    assert done.stdout.split() == ["0"] * 3, done.stderr


OVERLOOKING = """
import psutil, subprocess
from autotune.search.launch import reaper
child, children, looks = subprocess.Popen(["sleep", "60"]), psutil.Process.children, iter([False])
psutil.Process.children = lambda *given, **options: children(*given, **options) if next(looks, True) else []
reaper._kill_descendants()
print(len([child.kill() for child in children(psutil.Process())]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
def test_a_process_that_one_look_misses_still_ends_with_the_launch():
    done = subprocess.run([sys.executable, "-c", OVERLOOKING], capture_output=True, text=True)
    assert done.stdout == "0\n", done.stderr
