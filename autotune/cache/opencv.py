"""Where pickle finds OpenCV's own decoders once they are patched, for a dataset that took hold of one before."""

import inspect

import cv2

imread, imdecode = inspect.unwrap(cv2.imread), inspect.unwrap(cv2.imdecode)
