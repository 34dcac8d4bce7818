import gc
import os

# The workers already fill the cores, and with huge pages they need a sixth less time. Both are read as a process starts.
FOR_WORKERS = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def pytest_configure(config):
    """The process that only hands tests to workers needs no fixtures, and they would all wait for it to import torch."""
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        os.environ.update(FOR_WORKERS)
    else:
        gc.set_threshold(100_000)  # the libraries make millions of objects, and hardly any garbage
        config.pluginmanager.import_plugin("our_fixtures")
