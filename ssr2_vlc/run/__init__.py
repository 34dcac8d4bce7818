"""A run: starting or resuming, logging, scoring and finishing; its folder; and loading a finished one."""
