"""Where pickle finds OpenCV's own functions once they are patched, for a dataset that took hold of one before."""

import inspect

import cv2

imread, imdecode, resize = (inspect.unwrap(one) for one in (cv2.imread, cv2.imdecode, cv2.resize))
