# For numpy, pandas, matplotlib and the like, on files passed with the call or granted on top of this.
# The libraries that a tool imports are loaded ahead of its calls, so none is named here.
extends: strict

subprocesses: true # for n_jobs=, process pools, and a step's `!` and `%pip`; all are confined alike

env:
  MPLBACKEND: Agg # there is no display

limits:
  timeout: 5m
  cpu: 20m # numerical libraries use every core
  memory: 4GiB
  disk: 2GiB
  output: 4MiB
  message: 128MiB # tables and figures travel in requests and results
