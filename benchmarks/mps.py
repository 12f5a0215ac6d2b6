"""Reading MPS files, through HiGHS."""

import numpy as np
import scipy.sparse


def quiet_highs():
    import highspy

    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    return highs


def from_ranges(A, low, high):
    """The arguments that say `low <= Ax <= high`."""
    equal, above, below = low == high, (low != high) & (high < 1e20), (low != high) & (low > -1e20)
    return {
        "A_eq": A[equal],
        "b_eq": low[equal],
        "A_ub": np.r_[A[above], -A[below]],
        "b_ub": np.r_[high[above], -low[below]],
    }


def read_mps(path):
    """The arguments of `linprog`."""
    highs = quiet_highs()
    highs.readModel(str(path))
    lp = highs.getLp()
    stored = lp.a_matrix_
    A = scipy.sparse.csc_array((stored.value_, stored.index_, stored.start_), (lp.num_row_, lp.num_col_)).toarray()
    problem = {"c": np.array(lp.col_cost_), "bounds": (np.array(lp.col_lower_), np.array(lp.col_upper_))}
    if lp.integrality_:
        problem["integrality"] = np.array([int(kind) for kind in lp.integrality_])
    return problem | from_ranges(A, np.array(lp.row_lower_), np.array(lp.row_upper_))
