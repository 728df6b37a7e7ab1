# An agent that works in a repository beneath this folder, and may install Python packages.
extends: [coding, base.yaml]

filesystem:
  workspaces: {only: [.]} # the preset's is the host's current folder
  read_only: ["**/.github/workflows"]

commands:
  network:
    allow: [packages.example.com]
