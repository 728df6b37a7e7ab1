# For an agent that edits, builds and tests code. There is still no network, secret files such as .env
# stay hidden, and what the host would later run, such as .git/hooks, stays read-only.
extends: strict

filesystem:
  workspaces: [.] # a call may name the current folder, or one beneath it, as its workspace

subprocesses: true
toolchains: auto # rustup, nvm, pyenv and the others that the host has, without their logins

limits:
  timeout: 10m
  cpu: 40m # builds run in parallel
  memory: 4GiB
  processes: 512
  threads: 4096
  disk: 4GiB
  output: 8MiB
  message: 64MiB
