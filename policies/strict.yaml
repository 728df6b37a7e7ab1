# Nothing beyond the baseline.
