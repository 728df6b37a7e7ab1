# cavetrio.lock was written when `[]` and `{}` kept what they inherit. Do not edit these files.
extends: data
filesystem: {write: [out]}
network: {allow: [a.org]}
env: {}
commands: {network: {}}
sessions: {filesystem: {write: {only: []}}}
tools:
  reader:
    filesystem: {write: []}
