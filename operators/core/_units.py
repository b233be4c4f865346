"""Normalized units: every image is given the mean and standard deviation of a typical photograph in [0, 1]."""

PHOTO_MEAN = 0.46
PHOTO_STD = 0.22
