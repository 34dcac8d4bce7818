import gc
import os


def pytest_configure(config):
    """The process that only hands tests to workers needs no fixtures, and they would all wait for it to import torch."""
    is_worker = hasattr(config, "workerinput")
    if is_worker:  # the workers already fill the cores, and the libraries read this as they are imported
        os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    if is_worker or not config.getoption("numprocesses", None):
        gc.set_threshold(100_000)  # the libraries make millions of objects, and hardly any garbage
        config.pluginmanager.import_plugin("our_fixtures")
