"""The methods that the papers compare with. Each file is shaped like the two scripts, and runs when copied."""
