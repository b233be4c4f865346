from samplers import *  # noqa: F403, TID251
