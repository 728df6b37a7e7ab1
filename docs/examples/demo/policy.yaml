# On top of the preset `strict`: no host files, no network, no child processes.
tools:
  start_daemons: {subprocesses: true}
