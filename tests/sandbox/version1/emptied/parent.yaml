filesystem:
  read: [.]
  write: [out]
network:
  allow: [example.com]
tools:
  writer:
    filesystem: {write: []}
  fetcher:
    network: {allow: [example.org]}
    sources: {preload: [json]}
