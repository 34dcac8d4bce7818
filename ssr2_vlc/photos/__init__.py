"""All that only a person's own photos need. Nothing below the top layer imports it, and a researcher can ignore it."""
