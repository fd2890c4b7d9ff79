"""Derivatives by central differences: f′(x) ≈ (f(x + ε) − f(x − ε)) / 2ε."""

import numpy as np


def numeric_gradients(function, arrays, eps=1e-6):
    """The gradient of the number `function(*arrays)` by each of the float64 `arrays`."""
    arrays = [np.array(array, np.float64) for array in arrays]
    gradients = [np.zeros_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients):
        for index in np.ndindex(array.shape):
            centre = array[index]
            array[index] = centre + eps
            above = function(*arrays)
            array[index] = centre - eps
            below = function(*arrays)
            array[index] = centre
            gradient[index] = (above - below) / (2 * eps)
    return gradients
