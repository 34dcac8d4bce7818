from rta import *  # noqa: F403
