"""A run's life: starting or going on, recording, scoring and finishing; its folder; and loading one."""
