"""Words the outcome of a request for its caller: the result, the error and the denials."""
