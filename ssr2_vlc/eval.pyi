from eval import *  # noqa: F403
