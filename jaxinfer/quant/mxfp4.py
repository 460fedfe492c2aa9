"""The encoding that MXFP4 becomes, whichever file format holds it."""

import numpy as np

from jaxinfer.quant.encoding import Encoding

MXFP4 = Encoding("table", "bfloat16", bits=4, group_size=32, codebook="mxfp4")


def scales_of_exponents(exponents: np.ndarray) -> np.ndarray:
    """The bits of `2 ** (exponent - 128)` as a bfloat16, in which the two smallest are subnormal.

    That is half of what an exponent stands for, since the codebook's values are doubled to make them whole numbers.
    """
    wide = exponents.astype(np.uint16)
    return np.where(wide < 2, 0x20 << wide, (wide - 1) << 7)
