"""What a run is given: datasets, split files, tables and images."""
