from operators import *  # noqa: F403, TID251
