from cluster import *  # noqa: F403
