"""The methods that the papers compare with. A file here is `--method` of its own name, for either script."""

VARIANTS = {"kmeans": "frozen", "sskmeans": "frozen", "ward": "frozen"}  # methods that share a file, and that file
