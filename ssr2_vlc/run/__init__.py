"""A run's life: starting or going on, recording, scoring and finishing; its folder; older runs; and loading one."""
