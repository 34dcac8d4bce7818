from losses import *  # noqa: F403
