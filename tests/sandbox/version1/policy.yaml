filesystem:
  read: [.]
  deny: ["**/*.pem", "private/*"]
network:
  allow: [example.com]
tools:
  count:
    limits: {memory: 256MiB}
