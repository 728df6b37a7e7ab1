extends: parent.yaml
tools:
  reader:
    filesystem: {write: [], deny: []}
  writer:
    filesystem: {write: [drafts]}
  fetcher:
    network: {allow: []}
    sources: {preload: []}
commands:
  network: {allow: []}
sessions:
  filesystem: {read: []}
