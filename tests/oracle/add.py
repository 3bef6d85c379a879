import numpy as np
import torch

from .common import convert, to_numpy, to_torch


@np.errstate(all="ignore")
def add(left, right):
    dtype = torch.result_type(left, right)
    left, right = (to_numpy(convert(each.cpu(), dtype)) for each in (left, right))
    return to_torch(left + right, dtype)


EXPECTED = {"add": add}
