"""What a run is given: datasets, split files, a person's folders, tables and images."""
