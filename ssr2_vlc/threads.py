"""A command imports this before torch, whose OpenMP reads the setting once, as it is loaded.

An idle OpenMP thread spins for some milliseconds before it sleeps. Two runs on the same cores then spend their time waiting for
each other's spinning threads. With no spinning at all, a run that is alone is slowed by waking its threads.
"""

import os

if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "4000")
