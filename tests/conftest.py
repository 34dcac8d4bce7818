def pytest_configure(config):
    """The process that only hands tests to workers needs no fixtures, and they would all wait for it to import torch."""
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("our_fixtures")
